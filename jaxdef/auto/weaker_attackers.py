"""`Auto`'s figures for attackers who have less than the model offers.

The cascade gives its query attacks only what the gradients left, so it cannot tell what queries
alone would break. That takes attacks of their own, which are slow, and so a sample of the images.
"""

import dataclasses

import jax
import numpy as np

from jaxdef.adapters.access import counts_queries
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.attacks.auto import Auto
from jaxdef.auto.probe import query_access
from jaxdef.auto.query_plan import apart_attacks, apart_queries
from jaxdef.core.progress import say
from jaxdef.search.attempt import Baseline, attempt
from jaxdef.search.outcome import Outcome
from jaxdef.search.problem import Problem
from jaxdef.search.warning_signs import check_failed_queries

# By effort: images, and the operations that their queries may take if none stops early.
_SAMPLES = {"quick": (16, 1e12), "standard": (32, 6e12), "thorough": (100, 6e13)}
_FEWEST_IMAGES = 8
# A ResNet's, for a model that runs outside JAX and cannot be counted.
_FLOPS_A_PIXEL_VALUE = 25_000


def _sample_size(problem: Problem, auto: Auto, attackers: int) -> int:
    if auto.apart_images is not None:
        return int(auto.apart_images)
    if counts_queries(problem.defense):  # The user may pay for each.
        return 0
    flops, (wanted, budget) = problem.searched.flops, _SAMPLES[auto.effort]
    if hosted_parts(problem.searched.defense):
        flops = max(flops, _FLOPS_A_PIXEL_VALUE * problem.images[0].size)
    affordable = int(budget / max(flops * attackers * apart_queries(auto.queries), 1))
    if affordable < _FEWEST_IMAGES:
        say("  Weaker attackers would be slow to measure apart; ask with --set auto.apart_images=N")
        return 0
    return min(wanted, affordable)


def _sample(problem: Problem, size: int) -> np.ndarray:
    """This chunk's rows of a sample of all the data, which may be sorted by class."""
    count = len(problem.images)
    chosen = np.random.default_rng(problem.seed).permutation(problem.total or count)[:size]
    return np.flatnonzero(np.isin(problem.first + np.arange(count), chosen))


def _of_rows(outcome: Outcome, rows: np.ndarray) -> Outcome:
    whole = outcome.replace(curve_queries=None, curve=outcome.curve[:, :0])
    sample = jax.tree.map(lambda x: x[rows], whole).replace(curve_queries=outcome.curve_queries[:0])
    # These diagnostics count images, and must count those of the sample.
    others = [x for x in outcome.diagnostics if x.kind not in ("no-start", "stalled")]
    return sample._diagnosed(check_failed_queries(sample.no_start, sample.stalled) + others)


def _building_on(weaker: Outcome, own: Outcome) -> Outcome:
    """An attacker with scores can first do all that one with labels did."""
    names = "x_adv", "prediction", "success", "distance"
    columns = {x: getattr(own, x).copy() for x in names}
    kept = weaker.success | (own.correct & ~weaker.correct)
    for name, column in columns.items():
        column[kept] = getattr(weaker, name)[kept]
    for name in "queries", "abstained_queries":
        columns[name] = getattr(weaker, name) + getattr(own, name)
    return own.replace(**columns)


def with_weaker_attackers(problem: Problem, baseline: Baseline, outcome: Outcome) -> Outcome:
    auto = problem.attack
    assert isinstance(auto, Auto)
    attacks = apart_attacks(
        query_access(problem, baseline, auto.access), problem.threat, auto.queries
    )
    attacks = {} if outcome.threat_model == "boundary" else attacks
    attacks.pop(outcome.threat_model, None)
    if not attacks or not (size := _sample_size(problem, auto, len(attacks))):
        return outcome
    rows = _sample(problem, size)
    # What the whole cascade left correct is beyond a few queries, unless that was luck.
    numbers = np.intersect1d(rows[~outcome.correct[rows] | baseline.random], baseline.open)
    found: dict[str, Outcome] = {}
    for name, attack in attacks.items():
        weaker = dataclasses.replace(problem, attack=attack, narrow=True)
        own = _of_rows(whole := attempt(weaker, baseline, numbers, stop_early=True), rows)
        # Under a random defense, a second example would be a second chance for luck.
        if not baseline.random:
            own = _building_on(found["boundary"], own) if found else own
            numbers = numbers[~whole.success[numbers]]
        found[name] = own
        say(f"  {name}, apart: of {len(rows)} images, {own.correct.sum()} stay correct")
    return outcome.replace(by_threat_model=found, apart_rows=rows)
