"""One attack on some of a problem's images, judged."""

import dataclasses
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxdef.adapters.access import counts_queries
from jaxdef.core.attack import Attack, QueryAttack
from jaxdef.core.defense import Verdict
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.images import to_float
from jaxdef.core.pytree import as_arrays
from jaxdef.core.threats import Threat
from jaxdef.search.evaluator import Evaluator
from jaxdef.search.geometry import contained, distances
from jaxdef.search.outcome import Outcome
from jaxdef.search.predict import Stream
from jaxdef.search.problem import Problem
from jaxdef.search.search_model import Searched
from jaxdef.search.warning_signs import check_failed_queries, check_flat_search, check_nan_gates

_NUDGES = 1e-4, 1e-3
# A walk along the edge of a zone of abstention has half of its queries refused.
_STALLED_ABSTENTIONS, _LEAST_PROGRESS = 1 / 3, 0.05
_allows = jax.jit(lambda threat, distance: threat.allows(distance))


class Baseline(NamedTuple):
    """How the defense answers the clean images."""

    clean: Verdict
    random: bool
    open: np.ndarray
    """The images to attack. Under a random defense, a clean mistake may be a lucky draw."""

    @classmethod
    def of(cls, problem: Evaluator) -> Self:
        clean = problem.verdicts(problem.images, Stream.CLEAN)
        random = problem.is_random(clean)
        met = np.asarray(problem.goals.achieved(clean.label))
        return cls(clean, random, np.flatnonzero(random | ~met))


def _within(threat: Threat, distance: np.ndarray) -> np.ndarray:
    return np.asarray(_allows(as_arrays(threat), distance))


def _nudge(problem: Problem, x_adv: np.ndarray, numbers: np.ndarray, share: float) -> np.ndarray:
    """Lengthen these changes a little, where the radius allows. Return the images that moved."""
    clean = to_float(problem.images[numbers])
    longer = np.clip(x_adv[numbers] + share * (x_adv[numbers] - clean), 0, 1)
    allowed = contained(problem.threat, clean, longer)
    x_adv[numbers[allowed]] = longer[allowed]
    return numbers[allowed]


def needs_start(attack: Attack) -> bool:
    """Whether it can do nothing until some query has met the goal."""
    return isinstance(attack, QueryAttack) and (attack.minimal or hasattr(attack, "_needs_start"))


def _stalled(
    problem: Problem, curve: np.ndarray, queries: np.ndarray, abstained: np.ndarray
) -> np.ndarray:
    """Many queries were refused, and the later half of them found no much closer success."""
    if not curve.shape[1]:
        return np.zeros(len(curve), bool)
    halfway = np.maximum(np.searchsorted(problem.curve_queries, queries // 2, "right") - 1, 0)
    gained = curve[:, -1] < (1 - _LEAST_PROGRESS) * curve[np.arange(len(curve)), halfway]
    return (abstained > _STALLED_ABSTENTIONS * queries) & ~gained


def attempt(problem: Problem, baseline: Baseline, numbers: np.ndarray, stop_early: bool) -> Outcome:
    """Attack the images `numbers`. The others keep their clean image and verdict."""
    images, goals, random = problem.images, problem.goals, baseline.random
    count, prediction = len(images), np.array(baseline.clean.label)
    x_adv, closest = np.array(to_float(images)), np.zeros(count, np.float32)
    queries, had_gradient = np.zeros(count, np.int32), np.ones(count, bool)
    curve = np.zeros((count, len(problem.curve_queries)), np.float32)
    abstained = np.zeros(count, np.int32)

    diagnostics: list[Diagnostic] = []

    def judge(chosen: np.ndarray) -> np.ndarray:
        if len(chosen):
            verdict = problem.verdicts(x_adv, Stream.JUDGE, chosen)
            prediction[chosen] = verdict.label
            diagnostics.extend(check_nan_gates(verdict))
        return np.asarray(goals.achieved(prediction))

    def search(problem: Problem, chosen: np.ndarray) -> np.ndarray:
        fallbacks = {}
        for done, found in problem.search(chosen, stop_early and not random, stretch=random):
            x_adv[done], queries[done], curve[done] = found.point, found.steps, found.curve
            closest[done], had_gradient[done] = found.closest_distance, found.had_gradient
            abstained[done] = found.abstained_queries
            for number, point, fallback in zip(done, found.point, found.fallback, strict=True):
                if not random and not np.array_equal(point, fallback):
                    fallbacks[number] = fallback
        success = judge(chosen)
        retried = np.array(sorted(number for number in fallbacks if not success[number]), int)
        for number in retried:
            x_adv[number] = fallbacks[number]
        return judge(retried)

    def undone(success: np.ndarray) -> np.ndarray:
        """Successes that the search saw and the judge did not: they lay within rounding error."""
        seen = _within(problem.threat, closest) & (not random)
        return numbers[(seen & ~success)[numbers]]

    success = search(problem, numbers)
    if problem.precision != "float32":
        problem = dataclasses.replace(problem, precision="float32")
        success = search(problem, undone(success))
    if not counts_queries(problem.defense):
        for share in () if problem.eight_bit else _NUDGES:
            if len(left := undone(success)):
                success = judge(_nudge(problem, x_adv, left, share))
        if len(left := undone(success)):
            as_given = Searched.as_given(problem.defense, images)
            success = search(dataclasses.replace(problem, searched=as_given, narrow=True), left)

    asks = isinstance(problem.attack, QueryAttack)
    vanished = np.isin(np.arange(count), numbers) & _within(problem.threat, closest) & ~success
    no_start = needs_start(problem.attack) & np.isinf(closest) & ~success
    stalled = _stalled(problem, curve, queries, abstained) & ~no_start & ~success
    if not asks:
        diagnostics += check_flat_search(~had_gradient & ~success, had_gradient[numbers])
    outcome = Outcome(
        x_adv=x_adv,
        label=np.asarray(goals.label),
        clean_prediction=np.asarray(baseline.clean.label),
        prediction=prediction,
        success=success,
        distance=distances(problem.threat, images, x_adv),
        queries=queries,
        no_start=no_start,
        curve_queries=problem.curve_queries,
        curve=curve,
        vanished=vanished,
        threat_model=problem.attack.threat_model,
        abstained_queries=abstained,
        stalled=stalled,
    )
    return outcome._diagnosed(check_failed_queries(no_start, stalled) + diagnostics)
