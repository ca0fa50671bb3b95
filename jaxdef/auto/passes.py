"""Runs `Auto`'s passes in order, by itself or within a user's cascade, and records what it did.

1. For a PyTorch module that hinders attacks, the passes on its surrogates. If it does not compile,
   these replace steps 2 and 3. If it does, only its inner network is attacked here.
2. The planned gradient passes, on the search copy.
3. The passes on a compiled module's other surrogates, or on a JAX defense's.
4. The planned query passes.
"""

import numpy as np

from jaxdef.adapters.pytorch import Surrogate
from jaxdef.attacks.auto import Auto
from jaxdef.attacks.gradient.adaptive import WithBPDA
from jaxdef.auto.candidates import INNER, is_compiled, module_surrogates, wrapper_surrogates
from jaxdef.auto.costs import within_budget
from jaxdef.auto.draws import draws_needed
from jaxdef.auto.near_misses import NearMisses, choose_near_misses, margins_left
from jaxdef.auto.plan import Pass, gradient_passes, query_passes
from jaxdef.auto.probe import Findings, check_query_only, probe_answers, probe_gradients
from jaxdef.auto.surrogate_passes import SurrogatePass, attack_surrogates
from jaxdef.core.output.progress import say
from jaxdef.diagnostics.corrections import reattach
from jaxdef.search.cascade import CascadeRun
from jaxdef.search.judge import BROKEN
from jaxdef.search.outcome import Outcome

# Even with sound gradients, a query attack comes nearer to a few goals. If it does so on more than
# this share of the unbroken images, the gradients count as masked on all of them.
_NEARER_BY_CHANCE = 0.2
# Margins that differ by less than this are tied.
_TIE = 1e-3
# Each pass on near misses or on a surrogate gets its own turn, and so new random draws, or it would
# retrace the one before. These turns lie further apart than the places in any user's cascade.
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
        self.surrogate_cost = 0.0
        """What those passes cost, in the unit of `costs`."""
        self.began_on_surrogate = False
        self._unbuilt: list[str] = []
        """A clause for each surrogate that could not be built."""
        self._least_margins = np.full(len(self.problem.images), np.inf)
        """For each image, the least margin that a gradient attack has left."""

    def is_gradient_cut(self) -> bool:
        """Whether the search copy's own gradient is missing, or leaves out a part of the model."""
        findings, is_detached = self.findings, self.problem.search_copy.has_detached_part
        return findings.hard_steps or is_detached or not findings.gradients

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
        outcome = cascade.run_pass(name, step.attack, numbers, turn, **step.changes)
        self.remedies[name] = step.sentence
        self.on_surrogates.append((step, cascade.passes[-1][2]))
        self.surrogate_cost += step.cost_per_step * outcome.queries.sum()
        self.surrogate_cost += len(numbers) * self.problem.judge.inspection.forward_cost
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

    def _run_planned(self, place: int, planned: Pass) -> None:
        numbers, turn = self._unbroken(), self._turn
        if isinstance(planned.images, NearMisses):
            best, margins = self.cascade.best, self._least_margins
            numbers = choose_near_misses(planned.images, best, margins, planned.attack)
            turn += place * _TURN_SPACING
        if self.cascade.can_skip(numbers):
            return
        name, search_copy = self._prefix + planned.name, self.problem.search_copy
        outcome = self.cascade.run_pass(
            name, planned.attack, numbers, turn, search_copy=search_copy
        )
        if planned.remedy:
            self.remedies[name] = planned.remedy
        self._note_margins(outcome, numbers)

    def _run_planned_gradients(self) -> None:
        auto, problem = self._affordable(), self.problem
        first, *others = gradient_passes(auto, self.findings)
        self._run_planned(0, first)
        if self.findings.random and auto.effort != "quick" and len(self._unbroken()):
            defense = problem.search_copy.defense
            defense = WithBPDA(defense) if self.findings.hard_steps else defense
            draws = draws_needed(problem, defense, auto.draws)
            _, *others = gradient_passes(auto, self.findings._replace(draws=draws))
        for place, planned in enumerate(others, 1):
            self._run_planned(place, planned)

    def run_gradients(self) -> None:
        """Run the gradient passes, if `Auto.access` allows them."""
        if self.auto.access != "all":
            return
        of_modules = module_surrogates(self.problem)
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

    def run_queries(self) -> None:
        """Run the query passes: short ones on all unbroken images, and long ones where needed."""
        cascade, findings, auto = self.cascade, self.findings, self._affordable()
        if not self.on_surrogates:
            cascade.note(check_query_only(findings))
        if auto.queries < min(self.auto.queries, _FEWEST_QUERIES) and len(self._unbroken()):
            say("  Query attacks would be slow on this model; ask with --set auto.queries=N")
            return
        masked = np.zeros(len(self.problem.images), bool)
        for name, attack, images, _ in query_passes(auto, findings, self.problem.threat):
            unbroken = self._unbroken()
            numbers = unbroken[masked[unbroken]] if images == "masked" else unbroken
            if self.on_surrogates:  # Queries would not improve an example that fools most draws.
                numbers = numbers[cascade.best.severity[numbers] <= BROKEN / 2]
            if cascade.can_skip(numbers):
                continue
            search_copy = self.problem.search_copy
            outcome = cascade.run_pass(
                self._prefix + name, attack, numbers, self._turn, search_copy=search_copy
            )
            if findings.differentiable:
                margins = margins_left(self.problem.judge, outcome.x_adv, numbers)
                masked |= margins < self._least_margins - _TIE
                if cascade.query_gain or masked.sum() > _NEARER_BY_CHANCE * len(unbroken):
                    masked[:] = True
