"""One attack on some of a problem's images: search, judge, and retry what the judge rejected.

The search copy rounds differently from the model as given, so a success that lies on the decision
boundary may vanish when it is judged. Dropping it would flatter the model, so it is tried again.
After a search in bfloat16 or TF32, so are the images that it nearly broke.
"""

import dataclasses

import numpy as np

from jaxdef.adapters.access import counts_queries
from jaxdef.core.attack import GradientAttack
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.images import to_float
from jaxdef.core.output.run_progress import add_breaks
from jaxdef.search.geometry import allowed, contained, distances
from jaxdef.search.outcome import Outcome
from jaxdef.search.predict import Stream
from jaxdef.search.problem import Problem
from jaxdef.search.reduced_precision import (
    CHECKED_IMAGES,
    SeenScores,
    first_precision,
    in_precision,
)
from jaxdef.search.search_copy import SearchCopy
from jaxdef.search.warning_signs import check_failed_queries, check_flat_search, check_nan_gates

# A vanished success is lengthened by these shares in turn, to carry it over the boundary.
_NUDGES = 1e-4, 1e-3
# A search has stalled if the defense refused over this share of its queries, and their later half
# gained less than this share of the distance. A walk along a zone of abstention has half refused.
_STALLED_ABSTENTIONS, _LEAST_PROGRESS = 1 / 3, 0.05


def attempt(problem: Problem, numbers: np.ndarray) -> Outcome:
    """Attack the images `numbers`. The others keep their clean image and verdict."""
    results, judge = _Results(problem), problem.judge
    precision = first_precision(problem, len(numbers))
    seen = None if precision == "float32" else SeenScores(problem, CHECKED_IMAGES)
    results.search_and_judge(in_precision(problem, precision) if seen else problem, numbers, seen)

    if problem.search_copy.is_surrogate:
        # What fools a surrogate narrowly may not fool the model, so such images get every step.
        if problem.settings.stop_early:
            results.search_and_judge(_with_every_step(problem), results.to_retry())
        return results.outcome()

    if seen:
        # With the same keys, these images get the very search that float32 would have given them.
        problem, again = in_precision(problem, "float32"), SeenScores(problem)
        vanished = results.to_retry()
        for near in seen.near_misses(~results.success(), again):
            results.search_and_judge(problem, np.union1d(near, vanished), again)
            vanished = vanished[:0]
        results.search_and_judge(problem, vanished)
    if not counts_queries(judge.defense):  # There, the user may pay for each further query.
        if not problem.settings.eight_bit:
            for share in _NUDGES:
                results.nudge_and_judge(results.to_retry(), share)
        if len(vanished := results.to_retry()):
            as_given = SearchCopy.as_given(judge.defense, judge.images)
            if problem.settings.survive:  # Pillow may have been built with another JPEG library.
                problem = _with_every_step(problem)
            results.search_and_judge(problem.replace(search_copy=as_given, narrow=True), vanished)
    return results.outcome()


def _with_every_step(problem: Problem) -> Problem:
    return problem.replace(settings=dataclasses.replace(problem.settings, stop_early=False))


class _Results:
    """Each image's latest example and verdict, and what its search saw on the way."""

    def __init__(self, problem: Problem) -> None:
        count = len(problem.images)
        self.problem, self.judge = problem, problem.judge
        self.x_adv = np.array(to_float(problem.images))
        self.prediction = np.array(self.judge.clean.label)
        self.searched = np.zeros(count, bool)
        self.queries = np.zeros(count, np.int32)
        self.abstained_queries = np.zeros(count, np.int32)
        self.closest_distance = np.zeros(count, np.float32)
        self.curve = np.zeros((count, len(problem.curve_queries)), np.float32)
        self.had_gradient = np.ones(count, bool)
        self.diagnostics: list[Diagnostic] = []

    def success(self) -> np.ndarray:
        return np.asarray(self.judge.goals.achieved(self.prediction))

    def _ask_judge(self, numbers: np.ndarray) -> None:
        if len(numbers):
            narrow = self.problem.search_copy.is_surrogate
            verdict = self.judge.verdicts(self.x_adv, Stream.JUDGE, numbers, narrow=narrow)
            self.prediction[numbers] = verdict.label
            self.diagnostics += check_nan_gates(verdict)

    def search_and_judge(
        self, problem: Problem, numbers: np.ndarray, seen: SeenScores | None = None
    ) -> None:
        """Judge each search's result. If it fails, judge the closest success on its way instead.

        Under a random defense such a success may be a chance draw. So there the search does not
        stop early, its result is stretched to the radius, and there is no second verdict. Nor is
        there one after a search on a surrogate, whose closest success seldom transfers.
        """
        random, fallbacks = self.judge.is_random, {}
        has_fallbacks = not (random or problem.search_copy.is_surrogate)
        stop_early = problem.settings.stop_early and not random
        for done, found in problem.search(numbers, stop_early, stretch=random):
            is_retry = self.searched[done].any()
            self.searched[done] = True
            self.x_adv[done] = found.point
            self.queries[done] = found.steps
            self.abstained_queries[done] = found.abstained_queries
            self.closest_distance[done] = found.closest_distance
            self.curve[done] = found.curve
            self.had_gradient[done] = found.had_gradient
            succeeded = has_fallbacks & self._saw_success()[done]
            if not is_retry:
                add_breaks(int(succeeded.sum()))
            if seen:
                seen.add(done, found)
            for row in np.flatnonzero(succeeded):
                if not np.array_equal(found.point[row], found.fallback[row]):
                    fallbacks[done[row]] = found.fallback[row]
        self._ask_judge(numbers)

        success = self.success()
        failed = np.array(sorted(number for number in fallbacks if not success[number]), int)
        for number in failed:
            self.x_adv[number] = fallbacks[number]
        self._ask_judge(failed)

    def nudge_and_judge(self, numbers: np.ndarray, share: float) -> None:
        """Lengthen these images' changes by `share`, where the radius allows, and judge again."""
        if not len(numbers):
            return
        clean, examples = to_float(self.problem.images[numbers]), self.x_adv[numbers]
        longer = np.clip(examples + share * (examples - clean), 0, 1)
        inside = contained(self.problem.threat, clean, longer)
        self.x_adv[numbers[inside]] = longer[inside]
        self._ask_judge(numbers[inside])

    def _saw_success(self) -> np.ndarray:
        """Where the search saw a success within the radius."""
        return self.searched & allowed(self.problem.threat, self.closest_distance)

    def _vanished(self) -> np.ndarray:
        """Where the judge did not confirm such a success."""
        return self._saw_success() & ~self.success()

    def to_retry(self) -> np.ndarray:
        """The images whose success was lost to rounding. A random defense loses them by chance."""
        return np.zeros(0, int) if self.judge.is_random else np.flatnonzero(self._vanished())

    def _stalled(self) -> np.ndarray:
        """Where many queries were refused, and their later half found no much closer success."""
        curve, points = self.curve, self.problem.curve_queries
        if not len(points):
            return np.zeros(len(curve), bool)
        halfway = np.maximum(np.searchsorted(points, self.queries // 2, "right") - 1, 0)
        gained = curve[:, -1] < (1 - _LEAST_PROGRESS) * curve[np.arange(len(curve)), halfway]
        return (self.abstained_queries > _STALLED_ABSTENTIONS * self.queries) & ~gained

    def outcome(self) -> Outcome:
        problem, attack, success = self.problem, self.problem.attack, self.success()
        no_start = attack.traits().needs_start & np.isinf(self.closest_distance) & ~success
        stalled = self._stalled() & ~no_start & ~success
        diagnostics = check_failed_queries(no_start, stalled) + self.diagnostics
        if isinstance(attack, GradientAttack):
            flat = ~self.had_gradient & ~success
            diagnostics += check_flat_search(flat, self.had_gradient[self.searched])
        outcome = Outcome(
            x_adv=self.x_adv,
            label=np.asarray(problem.goals.label),
            clean_prediction=np.asarray(self.judge.clean.label),
            uncompressed_prediction=self.judge.uncompressed_labels,
            prediction=self.prediction,
            success=success,
            distance=distances(problem.threat, problem.images, self.x_adv),
            queries=self.queries,
            no_start=no_start,
            curve_queries=problem.curve_queries,
            curve=self.curve,
            vanished=self._vanished(),
            threat_model=attack.threat_model,
            abstained_queries=self.abstained_queries,
            stalled=stalled,
        )
        return outcome._diagnosed(diagnostics)
