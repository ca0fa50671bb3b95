"""The figures that the two papers report, and their intervals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Estimate(NamedTuple):
    """A figure, its 95% interval, and the number of images behind it."""

    value: float
    low: float
    high: float
    n: int


def delta(vanilla_accuracy: float, clean_accuracy: float, defense_accuracy: float) -> float:
    """BUZZ's δ = p − p_d·β: the accuracy lost to the defense and to the attack together.

    p is the undefended network's clean accuracy, p_d the defense's, and β the share of the
    defense's correctly classified images on which the attack fails. Lower is better.
    """
    return vanilla_accuracy - clean_accuracy * defense_accuracy


def proportion(hits: ArrayLike) -> Estimate:
    """The share of true entries, with Wilson's interval."""
    from scipy.stats import binomtest

    count, n = int(np.sum(hits)), int(np.size(hits))
    if n == 0:
        return Estimate(float("nan"), 0.0, 1.0, 0)
    low, high = binomtest(count, n).proportion_ci(method="wilson")
    return Estimate(count / n, float(low), float(high), n)


def delta_estimate(vanilla: Estimate, clean: Estimate, defended: Estimate) -> Estimate:
    """δ, with the three intervals combined in quadrature as if they were independent."""
    value = delta(vanilla.value, clean.value, defended.value)
    if defended.n == 0:  # The defense gets nothing right, so p_d·β is 0 whatever β is.
        return vanilla._replace(n=0)

    def reach(p: float, p_d: float, beta: float) -> float:
        shifts = (
            p - vanilla.value,
            (p_d - clean.value) * defended.value,
            (beta - defended.value) * clean.value,
        )
        return float(np.linalg.norm(shifts))

    low = value - reach(vanilla.low, clean.high, defended.high)
    return Estimate(value, low, value + reach(vanilla.high, clean.low, defended.low), defended.n)


def auc(normal: np.ndarray, adversarial: np.ndarray, seed: int = 0) -> Estimate:
    """The pooled area under the ROC curve, with a bootstrap interval.

    Row i of both arrays holds the scores of images made from source image i. They are not
    independent, so the bootstrap resamples whole rows, and `n` counts rows.
    """
    from scipy.stats import mannwhitneyu

    def area(rows: np.ndarray) -> float:
        positive, negative = adversarial[rows].ravel(), normal[rows].ravel()
        return float(mannwhitneyu(positive, negative).statistic / (positive.size * negative.size))

    n = len(normal)
    resampled = [area(rows) for rows in np.random.default_rng(seed).integers(n, size=(300, n))]
    low, high = np.quantile(resampled, [0.025, 0.975])
    return Estimate(area(np.arange(n)), float(low), float(high), n)
