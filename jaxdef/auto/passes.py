"""Runs `Auto`'s passes in order, by itself or within a user's cascade, and records what it did.

1. For a PyTorch module that hinders attacks, the passes on its surrogates. If it does not compile,
   these replace steps 2 and 3. If it does, only its inner network is attacked here.
2. The planned gradient passes, on the search copy.
3. The passes on a compiled module's other surrogates, or on a JAX defense's.
4. The planned query passes.
"""

from collections.abc import Callable, Iterator

import numpy as np

from jaxdef.adapters.pytorch import Surrogate
from jaxdef.attacks.auto import Auto
from jaxdef.attacks.gradient.adaptive import WithBPDA
from jaxdef.auto import honest_scores
from jaxdef.auto.allowance import (
    EVERY_IMAGE,
    clean_margins,
    clearly_nearer,
    first_count,
    margins_left,
    ranked,
    slices,
)
from jaxdef.auto.candidates import INNER, is_compiled, module_surrogates, wrapper_surrogates
from jaxdef.auto.costs import within_budget
from jaxdef.auto.draws import draws_needed
from jaxdef.auto.lane_counts import LaneCounts
from jaxdef.auto.plan import Pass, gradient_passes, query_passes, repertoire_for
from jaxdef.auto.probe import Findings, check_query_only, probe_answers, probe_gradients
from jaxdef.auto.surrogate_passes import SurrogatePass, attack_surrogates
from jaxdef.auto.work import call_flops, search_flops, unit_flops
from jaxdef.compiler import has_bfloat16_kernels
from jaxdef.core.output.progress import say
from jaxdef.core.output.run_progress import expect
from jaxdef.diagnostics.corrections import reattach
from jaxdef.search.cascade import CascadeRun
from jaxdef.search.judge import BROKEN
from jaxdef.search.outcome import Outcome
from jaxdef.search.problem import step_flops
from jaxdef.search.reduced_precision import in_precision

# Even with sound gradients, a query attack comes nearer to a few goals, and has a lucky break. If
# it does either on more than these shares of its images, the gradients count as masked on all.
_NEARER_BY_CHANCE, _BROKEN_BY_CHANCE = 0.2, 0.05
# Images with under this share of their margin left would be searched again after bfloat16, so a
# pass that gets only those begins in float32.
_NEAR_MISS = 0.1
# Each pass on chosen images or on a surrogate gets its own turn, and so new random draws, or it
# would retrace the one before. These turns lie further apart than the places in a user's cascade.
_TURN_SPACING = 1 << 16
# If a costly model's budget pays for fewer queries than this, their short runs could show nothing.
_FEWEST_QUERIES = 500


class Passes:
    """One run of `Auto`'s passes, which it adds to `cascade`.

    Within a user's cascade, `prefix` goes before each pass's name, and `turn` is `Auto`'s place.
    """

    def __init__(self, auto: Auto, cascade: CascadeRun, prefix: str = "", turn: int = 0) -> None:
        self.auto, self.cascade, self._prefix, self._turn = auto, cascade, prefix, turn
        self.problem = cascade.problem
        """With the search copy that the planned passes run on."""
        self.findings: Findings = probe_answers(self.problem, auto.access)
        self.remedies: dict[str, str] = {}
        """What each adapted pass did, by its name."""
        self.on_surrogates: list[tuple[SurrogatePass, int]] = []
        """Each pass that ran on a surrogate, with the number of images that it broke."""
        self.work = 0.0
        """The operations that all the passes have taken."""
        self.breakable = cascade.best.unbroken()
        """The images that were unbroken before the first pass."""
        self.lanes = LaneCounts()
        self.began_on_surrogate = False
        self.before_first_pass: Callable[[Pass], None] = lambda _: None
        """Is called with the first planned gradient pass, once the model has been probed."""
        self._queries_follow = False
        self._unbuilt: list[str] = []
        """A clause for each surrogate that could not be built."""
        self._least_margins = np.full(len(self.problem.images), np.inf)
        """For each image, the least margin that a gradient attack has left."""
        self._first_examples: np.ndarray | None = None
        """Those of the first planned gradient pass, which has every image."""
        self._checked, self._nearer = np.zeros((2, len(self.problem.images)), bool)
        """The images that a short query attack has had, and those where it left clearly less."""

    def is_gradient_cut(self) -> bool:
        """Whether the search copy's own gradient is missing, or leaves out a part of the model."""
        findings, is_detached = self.findings, self.problem.search_copy.has_detached_part
        return findings.hard_steps or is_detached or not findings.gradients

    def is_in_doubt(self) -> bool:
        """Whether images have survived gradient attacks that something may have misled."""
        is_trusted = self.findings.honest_scores and not self.findings.hindered
        return bool(self.cascade.gradient_steps and len(self._unbroken())) and not is_trusted

    def shortfalls(self) -> list[str]:
        """For the report, where the images that are left got less than the usual attack."""
        if self.auto.access != "all" or (self.cascade.best.severity > BROKEN / 2).all():
            return []
        found, queries = list(self._unbuilt), self._affordable().queries
        if failure := self.problem.judge.inspection.failure:
            found.append(f"its gradient may have an unseen cut, as watching it failed ({failure})")
        if queries < self.auto.queries:
            given = "no" if queries < _FEWEST_QUERIES else "fewer"
            found.append(f"it is costly to call, so the images that are left got {given} queries")
        return found

    def _unbroken(self) -> np.ndarray:
        return self.cascade.best.unbroken()

    def _note_margins(self, outcome: Outcome, numbers: np.ndarray) -> None:
        left = np.intersect1d(numbers, self._unbroken())
        margins = margins_left(self.problem.judge, outcome.x_adv, left)
        self._least_margins = np.minimum(self._least_margins, margins)

    def _run_on_surrogate(self, step: SurrogatePass, numbers: np.ndarray) -> Outcome:
        cascade, name = self.cascade, self._prefix + step.name
        self.began_on_surrogate |= not cascade.attacks
        turn = self._turn + len(self.on_surrogates) * _TURN_SPACING
        unit = unit_flops(self.problem)
        expect(len(numbers) * step.attack.estimate_steps() * step.cost_per_step * unit, 0)
        outcome = cascade.run_pass(name, step.attack, numbers, turn, **step.changes)
        self.remedies[name] = step.sentence
        self.on_surrogates.append((step, cascade.passes[-1][2]))
        self.work += step.cost_per_step * outcome.queries.sum() * unit
        self.work += len(numbers) * call_flops(self.problem, self.auto.access)
        if step.includes_defense and self.problem.judge.inspection.findings:
            self.findings = self.findings._replace(surrogates=True)
        self._note_margins(outcome, numbers)
        return outcome

    def _attack_surrogates(self, surrogates: list[Surrogate], rounds: int) -> None:
        rounds = 1 if self.auto.effort == "quick" else rounds
        best, run = self.cascade.best, self._run_on_surrogate
        self._unbuilt += attack_surrogates(self.auto, best, surrogates, run, rounds)

    def _affordable(self) -> Auto:
        """The settings, cut down if the model is costly and has gradients."""
        if not (self.on_surrogates and self.findings.differentiable):
            return self.auto
        return within_budget(self.auto, self.problem.judge.inspection.forward_cost)

    def _probe_gradients(self) -> None:
        # `correct_search` has left this for later if the module has surrogates.
        if isinstance(self.problem.attack, Auto) and self.problem.judge.inspection.surrogates:
            self.problem, corrections = reattach(self.problem)
            self.cascade.note(corrections)
        self.findings, diagnostics = probe_gradients(self.problem, self.findings)
        self.cascade.note(diagnostics)

    def _first_count(self, planned: Pass) -> int:
        """The images that a pass would begin with now, unless fewer are near enough."""
        count = first_count(planned.images, self.cascade.best, planned.attack)
        if planned.follows_up:
            nearer = int(self._nearer[self._unbroken()].sum())
            count = max(count, nearer + planned.images.per_break * self.cascade.query_gain)
        return min(count, len(self._unbroken()))

    def _expected_work(self, passes: list[Pass]) -> float:
        """Of these passes' first slices, for the time that is left."""
        return sum(self._first_count(x) * search_flops(self.problem, x.attack) for x in passes)

    def _run_slices(
        self, planned: Pass, order: np.ndarray, turn: int, later: list[Pass]
    ) -> Iterator[tuple[np.ndarray, Outcome]]:
        """Run a pass on the first images of `order`, and on as many more as its breaks earn.

        Yield each slice's images and outcome. `later` are the passes that are likely to follow.
        """
        cascade, problem, attack = self.cascade, self.problem, planned.attack
        name = self._prefix + planned.name
        may_take_bfloat16 = problem.settings.precision == "auto" and has_bfloat16_kernels()
        if planned.images.margin <= _NEAR_MISS and may_take_bfloat16:
            problem = in_precision(problem, "float32")
        changes = {"search_copy": problem.search_copy, "settings": problem.settings}
        filled = problem.replace(attack=attack).with_idle_lanes
        in_turn = slices(planned.images, cascade.best, order, self._first_count(planned), filled)
        # The cascade needs one pass for its outcome, even if there is nothing to attack.
        for place, numbers in enumerate(in_turn if cascade.attacks or len(order) else [order]):
            expect(len(numbers) * search_flops(problem, attack), self._expected_work(later))
            lanes = self.lanes.choose(problem, attack, len(numbers))
            outcome = cascade.run_pass(
                name, attack, numbers, turn, place > 0, lanes=lanes, **changes
            )
            self.work += outcome.queries.sum() * step_flops(problem, attack)
            if planned.remedy:
                self.remedies[name] = planned.remedy
            yield numbers, outcome

    def _run_planned(self, place: int, planned: Pass, later: list[Pass]) -> None:
        best, turn = self.cascade.best, self._turn
        if planned.images != EVERY_IMAGE:
            turn += place * _TURN_SPACING
        order = ranked(planned.images, best, self._least_margins)
        later = later + query_passes(self._affordable(), self.findings, self.problem.threat)
        for numbers, outcome in self._run_slices(planned, order, turn, later):
            if not place:
                self._first_examples = outcome.x_adv
            self._note_margins(outcome, numbers)

    def _compile_query_pass(self) -> None:
        """Compile the first query pass during the last gradient pass, which leaves cores idle."""
        auto, problem = self._affordable(), self.problem
        if not self._queries_follow or auto.queries < min(self.auto.queries, _FEWEST_QUERIES):
            return
        for planned in query_passes(auto, self.findings, problem.threat)[:1]:
            count = first_count(planned.images, self.cascade.best, planned.attack)
            if count := min(count, len(self._unbroken())):
                lanes = self.lanes.choose(problem, planned.attack, count)
                problem.replace(attack=planned.attack, lanes=lanes).compile_ahead(count)

    def _run_planned_gradients(self) -> None:
        auto, problem = self._affordable(), self.problem
        first, *others = gradient_passes(auto, self.findings, problem.threat)
        self.before_first_pass(first)
        self._run_planned(0, first, others)
        if self.findings.random and auto.effort != "quick" and len(self._unbroken()):
            defense = problem.search_copy.defense
            defense = WithBPDA(defense) if self.findings.hard_steps else defense
            draws = draws_needed(problem, defense, auto.draws)
            _, *others = gradient_passes(auto, self.findings._replace(draws=draws), problem.threat)
        for place, planned in enumerate(others, 1):
            if place == len(others):
                self._compile_query_pass()
            self._run_planned(place, planned, others[place:])

    def run_gradients(self, queries_follow: bool = False) -> None:
        """Run the gradient passes, if `Auto.access` allows them."""
        self._queries_follow = queries_follow
        if self.auto.access != "all":
            return
        of_modules = module_surrogates(self.problem)
        inspection, search_copy = self.problem.judge.inspection, self.problem.search_copy
        obstructed = bool(
            inspection.findings or inspection.failure or search_copy.has_detached_part
        )
        self.findings = self.findings._replace(obstructed=obstructed)
        last: list[Surrogate] = []
        if is_compiled(self.problem):
            # Its own gradient is exact and about as cheap as any that includes the defense.
            last = [x for x in of_modules if x.name != INNER]
            self._attack_surrogates([x for x in of_modules if x.name == INNER], rounds=1)
        else:
            self._attack_surrogates(of_modules, rounds=3)
        if self.findings.surrogates or (self.on_surrogates and not len(self._unbroken())):
            return
        self._probe_gradients()
        if self.findings.own_gradients:
            self._run_planned_gradients()
        if len(self._unbroken()) and not of_modules:
            last = wrapper_surrogates(self.problem, self.findings)
        self._attack_surrogates(last, rounds=2)

    def _check_scores_by_labels(self) -> None:
        """If the labels bear out a plain model's gradients, no attack by labels need check them."""
        if self.findings.hindered or self._first_examples is None:
            return
        nearest = ranked(EVERY_IMAGE, self.cascade.best, self._least_margins)
        examples, numbers = self._first_examples, nearest[: honest_scores.IMAGES]
        problem = self.problem
        if len(numbers) and (wider := repertoire_for(problem.threat).radius_to_check_scores()):
            first = gradient_passes(self._affordable(), self.findings, problem.threat)[0].attack
            radius = problem.threat._nearest_radius(wider, problem.images.shape[1:])
            lanes = self.lanes.choose(problem, first, len(numbers))
            changes = {"search_copy": problem.search_copy, "lanes": lanes}
            examples = self.cascade.best.attack(first, np.sort(numbers), radius, **changes).x_adv
        is_honest = honest_scores.labels_follow_scores(self.problem.judge, examples, numbers)
        self.findings = self.findings._replace(honest_scores=is_honest)

    def _run_query_pass(self, planned: Pass, later: list[Pass]) -> None:
        best, judge = self.cascade.best, self.problem.judge
        order = ranked(planned.images, best, self._least_margins)
        if self.on_surrogates:  # Queries would not improve an example that fools most draws.
            order = order[best.severity[order] <= BROKEN / 2]
        if planned.follows_up:
            order = order[np.argsort(~self._nearer[order], kind="stable")]
        for numbers, outcome in self._run_slices(planned, order, self._turn, later):
            if self.findings.differentiable and not planned.follows_up:
                margins = margins_left(judge, outcome.x_adv, numbers)
                self._nearer |= clearly_nearer(margins, self._least_margins, clean_margins(judge))
                self._checked[numbers] = True
        # A `BlackBox` may abstain only under attack, so its clean answers cannot show this.
        if not planned.follows_up and best.abstained_queries.any():
            self.findings = self.findings._replace(refuses=True)

    def _weigh_queries_against_gradients(self) -> None:
        """Note whether the short query attacks have done better than the gradient attacks."""
        checked, gain = self._checked.sum(), self.cascade.query_gain
        lucky_breaks = 0 if self.findings.hindered else _BROKEN_BY_CHANCE * checked
        is_masked = self.findings.masked or gain > lucky_breaks
        is_masked |= self._nearer.sum() > _NEARER_BY_CHANCE * checked
        is_honest = self.findings.honest_scores and not (is_masked or gain)
        self.findings = self.findings._replace(masked=bool(is_masked), honest_scores=is_honest)

    def run_queries(self) -> None:
        """Run the query passes: short ones as a check, and full ones where they are needed."""
        auto = self._affordable()
        if not self.on_surrogates:
            self.cascade.note(check_query_only(self.findings))
        if auto.queries < min(self.auto.queries, _FEWEST_QUERIES) and len(self._unbroken()):
            say("  Query attacks would be slow on this model; ask with --set auto.queries=N")
            return
        self._check_scores_by_labels()
        done: list[str] = []
        while True:  # What each pass finds may change the plan for the rest.
            planned = query_passes(auto, self.findings, self.problem.threat)
            if not (to_do := [x for x in planned if x.name not in done]):
                return
            self._run_query_pass(to_do[0], to_do[1:])
            self._weigh_queries_against_gradients()
            done.append(to_do[0].name)
