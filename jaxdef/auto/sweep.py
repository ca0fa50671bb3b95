"""`Auto`'s sweep: its first attack again at other radii, on the first few images.

This gives the report's plot of accuracy against the radius. It also checks the attack, which should
break no fewer images at a larger radius, and all of them when there is no bound. Only the first
attack is repeated, so the other radii may flatter the model.
"""

from functools import partial

import numpy as np

from jaxdef.auto.passes import Passes
from jaxdef.auto.surrogate_passes import SurrogatePass
from jaxdef.auto.work import call_flops, search_flops, unit_flops
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.masked import Masked
from jaxdef.search.cascade import CascadeRun
from jaxdef.search.geometry import widest_radius
from jaxdef.search.outcome import Outcome, worst_case
from jaxdef.search.predict import default_width
from jaxdef.search.problem import Problem
from jaxdef.search.warning_signs import check_radii, check_unbounded

IMAGES = 128
"""How many images the sweep gets, if the budget allows."""
_RADIUS_FACTORS = (0.25, 0.5, 2.0)
_UNBOUNDED_IMAGES = 8
# A sweep on fewer images than this would say too little.
_FEWEST_IMAGES = 8
# About how often a random defense is asked about each example, with its trial draws.
_RANDOM_VERDICTS = 16


def _leader(passes: Passes) -> SurrogatePass:
    """The pass on a surrogate that broke most."""
    return max(passes.on_surrogates, key=lambda entry: entry[1])[0]


def cost_of_sweep(passes: Passes) -> tuple[float, int]:
    """The operations that the sweep takes for each image, and the fewest images worth sweeping."""
    problem, radii = passes.problem, len(_RADIUS_FACTORS)
    verdicts = _RANDOM_VERDICTS if problem.judge.is_random else 1
    judging = verdicts * call_flops(problem, passes.auto.access)
    if not passes.began_on_surrogate:
        return radii * (search_flops(problem, passes.cascade.attacks[0]) + judging), _FEWEST_IMAGES
    leader = _leader(passes)
    search = leader.cost_per_step * leader.attack.estimate_steps() * unit_flops(problem)
    # Idle lanes cost as much as busy ones, so a sweep that cannot fill them does not fit.
    lanes = min(leader.changes["lanes"], default_width(problem.images, None))
    return radii * (search + judging), max(lanes, _FEWEST_IMAGES)


def _other_radii(cascade: CascadeRun) -> list[float]:
    problem, radius = cascade.problem, cascade.best.radius
    threat, shape = problem.threat, problem.images.shape[1:]
    widest = widest_radius(threat, shape)
    radii = {threat._nearest_radius(min(radius * x, widest), shape) for x in _RADIUS_FACTORS}
    return sorted(radii - {radius})


def _record_breaks(cascade: CascadeRun, given: int, unbroken_before: int) -> None:
    if broken := unbroken_before - len(cascade.best.unbroken()):
        cascade.passes.append(("smaller radii", given, broken))


def sweep(passes: Passes, count: int) -> tuple[dict[float, np.ndarray], list[Diagnostic]]:
    """Sweep the first `count` images. Return the predictions by radius, and diagnostics.

    A break at a smaller radius is a break of the problem too, and the cascade keeps it.
    """
    numbers = passes.breakable[passes.breakable < count]
    if not len(numbers):
        return {}, []
    if passes.began_on_surrogate:
        return _sweep_surrogate(passes.cascade, _leader(passes), numbers)
    return _sweep_search_copy(passes, numbers)


def _sweep_search_copy(
    passes: Passes, numbers: np.ndarray
) -> tuple[dict[float, np.ndarray], list[Diagnostic]]:
    """Repeat the cascade's first attack, and then try it with no bound on the radius."""
    cascade, first = passes.cascade, passes.cascade.attacks[0]
    best, problem = cascade.best, cascade.problem
    lanes = passes.lanes.choose(passes.problem, first, len(numbers))
    attack = partial(best.attack, first, search_copy=passes.problem.search_copy, lanes=lanes)
    random, unbroken_before = problem.judge.is_random, len(best.unbroken())
    widest = widest_radius(problem.threat, problem.images.shape[1:])
    predictions, successes = {}, {}
    for radius in sorted({best.radius, *_other_radii(cascade)}):
        found = cascade.first if radius == best.radius else attack(numbers, radius)
        predictions[radius] = found.prediction
        successes[radius] = found.success[numbers].sum()
    diagnostics = check_radii(successes, len(numbers), random)

    hardest = best.unbroken()[:_UNBOUNDED_IMAGES]
    # Only a change that may cover the whole image is certain to have an example.
    covers_image = problem.threat._nearest_radius(widest, problem.images.shape[1:]) == widest
    covers_image &= np.isfinite(widest) and not isinstance(problem.threat, Masked)
    if covers_image and len(hardest):
        unbounded = attack(hardest, widest)
        diagnostics += check_unbounded(unbounded.success[hardest], random)
    _record_breaks(cascade, len(numbers), unbroken_before)
    return predictions, diagnostics


def _sweep_surrogate(
    cascade: CascadeRun, leader: SurrogatePass, numbers: np.ndarray
) -> tuple[dict[float, np.ndarray], list[Diagnostic]]:
    """Repeat a pass on a surrogate.

    There is no run without a bound, since an example that is made on a surrogate may miss by chance
    at any radius.
    """
    best, judge, radii = cascade.best, cascade.problem.judge, _other_radii(cascade)
    unbroken_before = len(best.unbroken())
    found = {x: best.attack(leader.attack, numbers, x, **leader.changes) for x in radii}
    successes = {radius: outcome.success[numbers].sum() for radius, outcome in found.items()}
    _record_breaks(cascade, len(numbers), unbroken_before)
    predictions = {radius: outcome.prediction for radius, outcome in found.items()}
    return predictions, check_radii(successes, len(numbers), judge.is_random)


def accuracy_by_radius(
    problem: Problem, outcome: Outcome, predictions: dict[float, np.ndarray], count: int
) -> np.ndarray:
    """`Outcome.sweep`, for the first `count` images. The problem's own radius has the outcome's.

    An example within a smaller radius counts at the larger ones too, except under a random
    defense, where that would add up chance successes.
    """
    own_radius, labels = float(np.asarray(problem.threat.eps)), outcome.label[:count]
    by_radius = {0.0: outcome.clean_prediction, **predictions, own_radius: outcome.prediction}
    by_radius = dict(sorted(by_radius.items()))
    answers = np.array([prediction[:count] for prediction in by_radius.values()])
    rows = []
    for place, radius in enumerate(by_radius):
        start = place if problem.judge.is_random else 0
        shares = (x.mean() for x in worst_case(answers[start : place + 1], labels))
        rows.append([radius, *shares, len(labels)])
    return np.array(rows)
