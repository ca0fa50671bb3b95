"""`Auto`'s figures for attackers who have less than the model offers: only labels, or scores.

The cascade gives its query attacks only what the gradients left, so it cannot tell what queries
alone would break. That takes attacks of their own, which are slow, and so run on a sample of the
images. These figures take no part in the worst case.
"""

import dataclasses

import jax
import numpy as np

from jaxdef.adapters.access import counts_queries
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.attacks.auto import Auto
from jaxdef.auto.costs import SideBudget
from jaxdef.auto.plan import weaker_attacker_queries, weaker_attacks
from jaxdef.auto.probe import Findings
from jaxdef.core.output.progress import say
from jaxdef.search.attempt import attempt
from jaxdef.search.judge import Judge
from jaxdef.search.outcome import Outcome, weaker_attacker_name
from jaxdef.search.problem import Problem
from jaxdef.search.warning_signs import check_failed_queries

# By effort: images, and the operations that their queries may take if none stops early.
_SAMPLES = {"quick": (16, 1e12), "standard": (32, 6e12), "thorough": (100, 6e13)}
_FEWEST_IMAGES = 8
# A ResNet's, for a model that runs outside JAX and cannot be counted.
_FLOPS_A_PIXEL_VALUE = 25_000


def _sample_size(problem: Problem, auto: Auto, attackers: int, side: SideBudget | None) -> int:
    """The user's choice, or else what the effort can afford; 0 if there is to be no sample."""
    if auto.apart_images is not None:
        return int(auto.apart_images)
    if counts_queries(problem.judge.defense):  # The user may pay for each query.
        return 0
    wanted, budget = _SAMPLES[auto.effort]
    flops = problem.search_copy.flops
    if hosted_parts(problem.search_copy.defense):
        flops = max(flops, _FLOPS_A_PIXEL_VALUE * problem.images[0].size)
    affordable = int(budget / max(flops * attackers * weaker_attacker_queries(auto.queries), 1))
    if side:
        queries = attackers * weaker_attacker_queries(auto.queries)
        cost = queries * problem.judge.inspection.forward_cost
        affordable = side.take(cost, min(wanted, affordable), _FEWEST_IMAGES)
    if affordable < _FEWEST_IMAGES:
        say("  Weaker attackers would be slow to measure; ask with --set auto.apart_images=N")
        return 0
    return min(wanted, affordable)


def _sample(judge: Judge, size: int) -> np.ndarray:
    """This chunk's rows of a random sample of all the data, which may be sorted by class."""
    count = len(judge.images)
    chosen = np.random.default_rng(judge.settings.seed).permutation(judge.total or count)[:size]
    return np.flatnonzero(np.isin(judge.first + np.arange(count), chosen))


def _restricted(outcome: Outcome, rows: np.ndarray) -> Outcome:
    """The outcome of these images alone, without its curve."""
    by_image = outcome.replace(curve_queries=None, curve=outcome.curve[:, :0])
    sample = jax.tree.map(lambda x: x[rows], by_image)
    sample = sample.replace(curve_queries=outcome.curve_queries[:0])
    # These diagnostics count images, and must count those of the sample.
    others = [x for x in outcome.diagnostics if x.kind not in ("no-start", "stalled")]
    return sample._diagnosed(check_failed_queries(sample.no_start, sample.stalled) + others)


def _combined(by_labels: Outcome, by_scores: Outcome) -> Outcome:
    """The better of both attacks, since an attacker with scores can run the label-only one too."""
    labels_win = by_labels.success | (by_scores.correct & ~by_labels.correct)
    columns = {}
    for name in "x_adv", "prediction", "success", "distance":
        columns[name] = getattr(by_scores, name).copy()
        columns[name][labels_win] = getattr(by_labels, name)[labels_win]
    for name in "queries", "abstained_queries":
        columns[name] = getattr(by_labels, name) + getattr(by_scores, name)
    return by_scores.replace(**columns)


def with_weaker_attackers(
    auto: Auto, findings: Findings, problem: Problem, outcome: Outcome, side: SideBudget | None
) -> Outcome:
    """The cascade's `outcome`, with the results of the attackers who have less than it used."""
    if outcome.threat_model == "boundary":
        return outcome
    attacks = weaker_attacks(auto, findings, problem.threat)
    attacks.pop(outcome.threat_model, None)
    size = _sample_size(problem, auto, len(attacks), side)
    if not size:
        return outcome
    rows = _sample(problem.judge, size)
    # An image that the whole cascade left correct is beyond a few queries, and is not attacked
    # again. Under a random defense it may be correct by chance, and so it is.
    numbers = np.intersect1d(rows[~outcome.correct[rows] | findings.random], problem.judge.open)
    settings = dataclasses.replace(problem.settings, stop_early=True)
    found: dict[str, Outcome] = {}
    for name, attack in attacks.items():
        whole = attempt(problem.replace(attack=attack, settings=settings, narrow=True), numbers)
        sample = _restricted(whole, rows)
        # Under a random defense, combining two attacks would add up their chance successes.
        if not findings.random:
            numbers = numbers[~whole.success[numbers]]
            if name != "boundary":
                sample = _combined(found["boundary"], sample)
        found[name] = sample
        attacker, correct = weaker_attacker_name(name), sample.correct.sum()
        say(f"  {attacker}, on a sample of {len(rows)} images: {correct} stay correct")
    return outcome.replace(by_threat_model=found, apart_rows=rows)
