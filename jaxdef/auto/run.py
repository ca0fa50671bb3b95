"""`Auto`'s last step: running its plan as a cascade, by itself or within a user's."""

import numpy as np

from jaxdef.attacks.auto import Auto
from jaxdef.auto.near_misses import NearMisses, choose_near_misses, margins_left
from jaxdef.auto.plan import plan
from jaxdef.auto.probe import Findings, probe
from jaxdef.auto.sweep import accuracy_by_radius, images_to_sweep, sweep_radii
from jaxdef.auto.weaker_attackers import with_weaker_attackers
from jaxdef.core.attack import GradientAttack
from jaxdef.search.cascade import CascadeRun
from jaxdef.search.outcome import Outcome
from jaxdef.search.problem import Problem

# Even with sound gradients, a query attack comes nearer to a few goals. If it does so on more than
# this share of the unbroken images, the gradients count as masked on all of them.
_NEARER_BY_CHANCE = 0.2
# Margins that differ by less than this are tied.
_TIE = 1e-3
# Each pass on near misses gets its own turn, and so new random draws, or it would retrace the one
# before. These turns lie further from one another than the places in any user's cascade.
_TURN_SPACING = 1 << 16


def run_plan(auto: Auto, cascade: CascadeRun, prefix: str = "", turn: int = 0) -> Findings:
    """Probe the model, and add the planned passes to `cascade`. Return what the probe found.

    Within a user's cascade, `prefix` goes before each pass's name, and `turn` is `Auto`'s place.
    """
    best, problem = cascade.best, cascade.problem
    findings, diagnostics = probe(problem, auto.access)
    cascade.note(diagnostics)
    least_margins = np.full(len(problem.images), np.inf)  # That the gradient attacks have left.
    masked = np.zeros(len(problem.images), bool)
    for place, (name, attack, images) in enumerate(plan(auto, findings, problem.threat)):
        unbroken = best.unbroken()
        numbers, own_turn = unbroken, turn
        if isinstance(images, NearMisses):
            numbers = choose_near_misses(images, best, least_margins, attack)
            own_turn += place * _TURN_SPACING
        elif images == "masked":
            numbers = unbroken[masked[unbroken]]
        if cascade.can_skip(numbers):
            continue

        outcome = cascade.run_pass(prefix + name, attack, numbers, own_turn)
        if not findings.differentiable:
            continue
        margins = margins_left(problem.judge, outcome.x_adv, numbers)
        if isinstance(attack, GradientAttack):
            least_margins = np.minimum(least_margins, margins)
        else:
            masked |= margins < least_margins - _TIE
            if cascade.query_gain or masked.sum() > _NEARER_BY_CHANCE * len(unbroken):
                masked[:] = True
    return findings


def run_auto(auto: Auto, problem: Problem) -> Outcome:
    """The whole of `Auto`: its plan, the sweep over radii, and the weaker attackers."""
    cascade = CascadeRun(problem)
    swept = images_to_sweep(cascade, auto.sweep_images)
    findings = run_plan(auto, cascade)
    predictions, diagnostics = sweep_radii(cascade, swept)
    outcome = cascade.outcome(diagnostics)
    if predictions:
        table = accuracy_by_radius(problem, outcome, predictions, int(auto.sweep_images))
        outcome = outcome.replace(sweep=table)
    return with_weaker_attackers(auto, findings, problem, outcome)
