"""`Auto`'s sweep: its first attack again at other radii, on the first few images.

This gives the report's plot of accuracy against the radius. It also checks the attack, which should
break no fewer images at a larger radius, and all of them when there is no bound. Only the first
attack is repeated, so the other radii may flatter the model.
"""

import numpy as np

from jaxdef.core.diagnostic import Diagnostic
from jaxdef.search.cascade import CascadeRun
from jaxdef.search.geometry import widest_radius
from jaxdef.search.outcome import Outcome, worst_case
from jaxdef.search.problem import Problem
from jaxdef.search.warning_signs import check_radii, check_unbounded

_RADIUS_FACTORS = (0.25, 0.5, 2.0)
_UNBOUNDED_IMAGES = 8


def images_to_sweep(cascade: CascadeRun, count: int) -> np.ndarray:
    """Of the data's first `count` images, those that are unbroken. Ask before any attack runs."""
    numbers = cascade.best.unbroken()
    is_first_chunk = cascade.problem.judge.first == 0
    return numbers[numbers < count] if is_first_chunk else numbers[:0]


def sweep_radii(
    cascade: CascadeRun, numbers: np.ndarray
) -> tuple[dict[float, np.ndarray], list[Diagnostic]]:
    """Repeat the cascade's first attack. Return its predictions by radius, and diagnostics.

    A break at a smaller radius is a break of the problem too, and the cascade keeps it.
    """
    best, problem, attack = cascade.best, cascade.problem, cascade.attacks[0]
    if not len(numbers) or best.radius == 0:
        return {}, []
    random, unbroken_before = problem.judge.is_random, len(best.unbroken())
    widest = widest_radius(problem.threat, problem.images.shape[1:])
    other_radii = (min(best.radius * factor, widest) for factor in _RADIUS_FACTORS)
    predictions, successes = {}, {}
    for radius in sorted({best.radius, *other_radii}):
        found = cascade.first if radius == best.radius else best.attack(attack, numbers, radius)
        predictions[radius] = found.prediction
        successes[radius] = found.success[numbers].sum()
    diagnostics = check_radii(successes, len(numbers), random)

    hardest = best.unbroken()[:_UNBOUNDED_IMAGES]
    if np.isfinite(widest) and len(hardest):
        unbounded = best.attack(attack, hardest, widest)
        diagnostics += check_unbounded(unbounded.success[hardest], random)
    if broken := unbroken_before - len(best.unbroken()):
        cascade.passes.append(("smaller radii", len(numbers), broken))
    return predictions, diagnostics


def accuracy_by_radius(
    problem: Problem, outcome: Outcome, predictions: dict[float, np.ndarray], count: int
) -> np.ndarray:
    """`Outcome.sweep`, for the first `count` images. The problem's own radius has the outcome's.

    An example within a smaller radius counts at the larger ones too, except under a random
    defense, where that would add up chance successes.
    """
    own_radius, labels = float(np.asarray(problem.threat.eps)), outcome.label[:count]
    by_radius = {0.0: outcome.clean_prediction, **predictions, own_radius: outcome.prediction}
    answers = np.array([prediction[:count] for prediction in by_radius.values()])
    rows = []
    for place, radius in enumerate(by_radius):
        start = place if problem.judge.is_random else 0
        shares = (x.mean() for x in worst_case(answers[start : place + 1], labels))
        rows.append([radius, *shares, len(labels)])
    return np.array(rows)
