"""The figures that the two papers report, and their intervals."""

import math
from statistics import NormalDist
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
    count, n = int(np.sum(hits)), int(np.size(hits))
    if n == 0:
        return Estimate(float("nan"), 0.0, 1.0, 0)
    # Written out because importing SciPy's statistics takes a second of every command.
    z = NormalDist().inv_cdf(0.975)
    centre, reach = count + z**2 / 2, z * math.sqrt(count * (n - count) / n + z**2 / 4)
    low, high = ((centre + x) / (n + z**2) for x in (-reach, reach))
    return Estimate(count / n, low if count else 0.0, high if count < n else 1.0, n)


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


def _weighted_areas(normal: np.ndarray, adversarial: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """An AUC for each row of `weights`, which weigh the normal scores and then the adversarial."""
    order = np.argsort(normal)
    below = np.pad(weights[:, order].cumsum(1, dtype=float), ((0, 0), (1, 0)))
    under, up_to = (np.searchsorted(normal[order], adversarial, x) for x in ("left", "right"))
    positive = weights[:, len(normal) :]
    wins = (positive * (below[:, under] + below[:, up_to])).sum(1) / 2
    with np.errstate(invalid="ignore"):
        return wins / (positive.sum(1) * below[:, -1])


def area_under_roc(normal: np.ndarray, adversarial: np.ndarray) -> float:
    """The chance that an adversarial score beats a normal one; a tie counts half."""
    weights = np.ones((1, normal.size + adversarial.size))
    return float(_weighted_areas(normal.ravel(), adversarial.ravel(), weights)[0])


def resample(sources: int, seed: int = 0) -> np.ndarray:
    """How often each source image is drawn: once in row 0, then in 300 bootstrap samples.

    Figures that share these draws can be averaged or subtracted, and keep a valid interval.
    """
    draws = np.random.default_rng(seed).multinomial(sources, np.full(sources, 1 / sources), 300)
    return np.vstack([np.ones(sources), draws]).astype(np.float32)


def resampled_auc(normal: np.ndarray, adversarial: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The pooled AUC under each draw. Row i of the scores takes column i of `weights`."""
    spread = [weights.repeat(x.size // len(x), 1) for x in (normal, adversarial)]
    return _weighted_areas(normal.ravel(), adversarial.ravel(), np.hstack(spread))


def from_draws(values: np.ndarray, n: int) -> Estimate:
    """A figure from its value under each row of `resample`."""
    low, high = np.nanquantile(values[1:], [0.025, 0.975])
    return Estimate(float(values[0]), float(low), float(high), n)


def auc(normal: np.ndarray, adversarial: np.ndarray) -> Estimate:
    """The pooled area under the ROC curve, with a bootstrap interval.

    Row i of both arrays holds the scores of images made from source image i. They are not
    independent, so the bootstrap resamples whole rows, and `n` counts rows.
    """
    return from_draws(resampled_auc(normal, adversarial, resample(len(normal), 0)), len(normal))
