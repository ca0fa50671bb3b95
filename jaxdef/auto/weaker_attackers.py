"""`Auto`'s figures for attackers who have less than the model offers: only labels, or scores.

The cascade gives its query attacks only what the gradients left, so it cannot tell what queries
alone would break. That takes attacks of their own, which are slow, and so run on a sample of the
images. These figures take no part in the worst case.
"""

import dataclasses

import jax
import numpy as np

from jaxdef.attacks.auto import Auto
from jaxdef.auto.plan import weaker_attacks
from jaxdef.auto.probe import Findings
from jaxdef.core.attack import QueryAttack
from jaxdef.core.output.progress import say
from jaxdef.search.attempt import attempt
from jaxdef.search.judge import Judge
from jaxdef.search.outcome import Outcome, weaker_attacker_name
from jaxdef.search.problem import Problem
from jaxdef.search.warning_signs import check_failed_queries

IMAGES = {"quick": 16, "standard": 32, "thorough": 100}
"""By effort, the size of the sample if the budget allows."""
FEWEST_IMAGES = 8


def attacks_with_less(
    auto: Auto, findings: Findings, problem: Problem, outcome: Outcome
) -> dict[str, QueryAttack]:
    """By threat model, the attacks of those who have less than the cascade of `outcome` used."""
    if outcome.threat_model == "boundary":
        return {}
    attacks = weaker_attacks(auto, findings, problem.threat)
    attacks.pop(outcome.threat_model, None)
    return attacks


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
    attacks: dict[str, QueryAttack], problem: Problem, outcome: Outcome, size: int
) -> Outcome:
    """The cascade's `outcome`, with the results of these attacks on a sample of `size` images."""
    is_random = problem.judge.is_random
    rows = _sample(problem.judge, size)
    # An image that the whole cascade left correct is beyond a few queries, and is not attacked
    # again. Under a random defense it may be correct by chance, and so it is.
    numbers = np.intersect1d(rows[~outcome.correct[rows] | is_random], problem.judge.open)
    settings = dataclasses.replace(problem.settings, stop_early=True)
    found: dict[str, Outcome] = {}
    for name, attack in attacks.items():
        whole = attempt(problem.replace(attack=attack, settings=settings, narrow=True), numbers)
        sample = _restricted(whole, rows)
        # Under a random defense, combining two attacks would add up their chance successes.
        if not is_random:
            numbers = numbers[~whole.success[numbers]]
            if name != "boundary":
                sample = _combined(found["boundary"], sample)
        found[name] = sample
        attacker, correct = weaker_attacker_name(name), sample.correct.sum()
        say(f"  {attacker}, on a sample of {len(rows)} images: {correct} stay correct")
    return outcome.replace(by_threat_model=found, apart_rows=rows)
