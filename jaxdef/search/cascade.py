"""Carrying out a cascade.

The rule: the attacks take turns. Each gets only the images whose goal is not yet met, and has
random draws of its own. An attack that gives up never replaces an earlier one's example.

There are two ways to follow it. `run` and `evaluate` judge every example, and keep the one that is
worst for the defense: that is `CascadeRun`, which a user's list and `Auto`'s plan both add passes
to. `craft` and `perturb` give no verdicts, and keep the latest example: that is `craft_in_turn`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxdef.adapters.hosted import hosted_parts
from jaxdef.attacks.cascade import member_items
from jaxdef.core.attack import Attack, GradientAttack, QueryAttack
from jaxdef.core.defense import Verdict
from jaxdef.core.diagnostic import Diagnostic, allowing
from jaxdef.core.output.progress import say
from jaxdef.core.output.run_progress import expect, now_running, set_unbroken
from jaxdef.core.output.warnings import announce
from jaxdef.core.threat_models import strongest
from jaxdef.search.best_examples import BestExamples
from jaxdef.search.compatibility import check_geometry
from jaxdef.search.geometry import distances
from jaxdef.search.gradients import check_gradient
from jaxdef.search.judge import BROKEN
from jaxdef.search.outcome import Outcome
from jaxdef.search.predict import Stream
from jaxdef.search.problem import Problem
from jaxdef.search.warning_signs import check_failed_queries, check_nan_gates, check_query_gain

Rows = TypeVar("Rows", np.ndarray, jax.Array)


def craft_in_turn(
    turns: int,
    settled: Rows,
    search: Callable[[int, Rows], tuple[Rows, Rows]],
    settle: Callable[[int, Rows, Rows], Rows],
    where: Callable[[Rows, Rows, Rows], Rows],
) -> Rows:
    """Each image's first example that fools the model, or else its last. It can be traced.

    Args:
        turns: the number of attacks.
        settled: for each image, whether it is to be left out from the start.
        search: `search(turn, settled)` runs an attack. For every image it returns a point, and
            whether that differs from the image. An attack that gives up returns the image.
        settle: `settle(turn, examples, settled)` also marks the examples that fool the model.
        where: `np.where` on the host, and `jnp.where` in a trace.
    """
    examples, _ = search(0, settled)
    for turn in range(1, turns):
        settled = settle(turn, examples, settled)
        found, moved = search(turn, settled)
        examples = where((moved & ~settled)[:, None, None, None], found, examples)
    return examples


class CascadeRun:
    """A judged cascade under way: the best examples so far, and a record of each pass."""

    first: Outcome
    """The first pass's own outcome."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.best = BestExamples(problem)
        self.attacks: list[Attack] = []
        self.passes: list[tuple[str, int, int]] = []
        """Each pass's name, the images that it was given, and those that it broke."""
        self.diagnostics: list[Diagnostic] = []
        self.query_gain = 0
        """The images that query attacks broke after gradient attacks had failed."""
        self.gradient_steps = 0
        """Over all images and passes."""
        self._no_start = np.ones(len(problem.images), bool)

    def can_skip(self, numbers: np.ndarray) -> bool:
        """Whether a pass has nothing to do. The first always runs, so that there is an outcome."""
        return bool(self.attacks) and not len(numbers)

    def run_pass(
        self,
        name: str,
        attack: Attack,
        numbers: np.ndarray,
        turn: int,
        continues: bool = False,
        **changes: Any,
    ) -> Outcome:
        """Attack the images `numbers`, keep the better examples, and return the pass's outcome.

        If it `continues` the pass before on further images, the two share one record. `changes`
        replace fields of the problem for this pass.
        """
        now_running(name)
        best = self.best
        unbroken_before, severity_before = len(best.unbroken()), best.severity.copy()
        # An attack like the first reuses its compiled program, and so keeps its number of lanes.
        # Any other must be compiled anyway, and gets only as many lanes as it has images.
        leader = self.attacks[0] if self.attacks else attack
        narrow = jax.tree.structure(attack) != jax.tree.structure(leader)  # type: ignore[operator]
        outcome = best.attack(attack, numbers, best.radius, narrow=narrow, turn=turn, **changes)

        if not self.attacks:
            self.first = outcome
        after_gradients = any(isinstance(x, GradientAttack) for x in self.attacks)
        if isinstance(attack, QueryAttack) and after_gradients:
            # Under a random defense, a small rise in severity may be chance, and is not counted.
            gained = (best.severity == BROKEN) & (severity_before <= BROKEN / 2)
            self.query_gain += int(gained.sum())
        if isinstance(attack, GradientAttack):
            self.gradient_steps += int(outcome.queries.sum())
        broken = unbroken_before - len(best.unbroken())
        self.attacks.append(attack)
        given_before, broken_before = 0, 0
        if continues:
            _, given_before, broken_before = self.passes.pop()
        self.passes.append((name, given_before + len(numbers), broken_before + broken))
        set_unbroken(len(best.unbroken()))
        self._no_start &= outcome.no_start
        say(f"  {name}: of {len(numbers)} {'more ' if continues else ''}images, it broke {broken}")
        return outcome

    def note(self, diagnostics: list[Diagnostic]) -> None:
        """Tell the user of these now, and list them in the outcome."""
        self.diagnostics += diagnostics
        announce(diagnostics)

    def _final_verdict(self) -> Verdict:
        """The answers for the best examples. A costly module has given them once already."""
        judge, is_hosted = self.problem.judge, hosted_parts(self.problem.search_copy.defense)
        if is_hosted and not (judge.is_random or judge.clean.margins.size) and judge.is_costly:
            return judge.clean._replace(label=self.best.prediction.copy())  # type: ignore[arg-type]
        return judge.verdicts(self.best.x_adv, Stream.JUDGE)

    def outcome(self, more: Sequence[Diagnostic] = ()) -> Outcome:
        """Judge the best examples, and sum up all passes. `more` are the caller's diagnostics."""
        problem, best = self.problem, self.best
        verdict = self._final_verdict()
        prediction = np.asarray(verdict.label)
        success = np.asarray(problem.goals.achieved(prediction))
        no_start, stalled = self._no_start & ~success, best.stalled() & ~success

        diagnostics = [
            *self.diagnostics,
            *check_query_gain(self.query_gain),
            *check_geometry(self.attacks, problem.threat),
            *more,
        ]
        if not any(x.kind == "nan-gate" for x in diagnostics):
            diagnostics += check_nan_gates(verdict)
        diagnostics += check_failed_queries(no_start, stalled)
        outcome = self.first.replace(
            x_adv=best.x_adv,
            prediction=prediction,
            success=success,
            distance=distances(problem.threat, problem.images, best.x_adv),
            queries=best.queries,
            no_start=no_start,
            curve_queries=np.zeros(0, np.int32),
            curve=np.zeros((len(success), 0), np.float32),
            passes=tuple(self.passes),
            threat_model=strongest(x.threat_model for x in self.attacks),
            vanished=best.vanished & ~success,
            abstained_queries=best.abstained_queries,
            stalled=stalled,
        )
        return outcome._diagnosed(diagnostics)


def check_later_gradients(problem: Problem, attacks: Sequence[Attack]) -> None:
    """Refuse now what would fail only after earlier attacks had spent their queries."""
    if any(attack.traits().needs_gradient for attack in attacks[1:]):
        check_gradient(problem.search_copy.defense, problem.images.shape[1:])


def run_cascade(problem: Problem, run_plan: Callable[[Any, CascadeRun, str, int], Any]) -> Outcome:
    """Run and judge a user's list of attacks.

    A member that chooses its own attacks goes to `run_plan(member, cascade, prefix, turn)`, which
    comes from `jaxdef.auto`, a package above this one.
    """
    cascade, items = CascadeRun(problem), member_items(problem.attack)
    check_later_gradients(problem, [attack for _, attack in items])
    without_gradient = 0
    for turn, (name, attack) in enumerate(items):
        numbers = cascade.best.unbroken()
        if cascade.can_skip(numbers):
            break
        if attack._chooses_attacks:
            run_plan(attack, cascade, f"{name}/", turn)
            continue
        steps = [len(numbers) * x.estimate_steps() for _, x in items[turn:]]
        expect(steps[0], sum(steps[1:]))
        found = cascade.run_pass(name, attack, numbers, turn).diagnostics
        # A query attack's missing starts and stalls matter only over the whole cascade.
        if isinstance(attack, GradientAttack):
            # A zero gradient is only a warning here. It is refused below, if all attacks had one.
            cascade.note([x._within(name) for x in allowing(found, ["zero-gradient"])])
            if any(x.kind == "zero-gradient" for x in found):
                without_gradient += 1
    if without_gradient == len(items):
        cascade.diagnostics.append(Diagnostic("zero-gradient"))
    outcome = cascade.outcome()
    if any(attack._chooses_attacks for _, attack in items):
        return outcome.replace(broken_at=cascade.best.broken_at)
    return outcome
