"""The figures that jaxdef reports, with their 95% intervals.

Shares get Wilson's interval. AUCs and means get a bootstrap over source images, in which a *draw*
is a vector that says how often each image is taken.
"""

import math
from collections.abc import Callable, Iterator
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxdef.core.errors import InputError

_Z = NormalDist().inv_cdf(0.975)
_DRAWS = 300


class Estimate(NamedTuple):
    """A figure with its 95% interval.

    Args:
        value: The figure.
        low: The interval's lower end.
        high: Its upper end.
        n: The number of images behind it.

    Example:
        >>> jaxdef.Estimate(0.7, 0.4, 0.9, 10)
        Estimate(0.700, 95% interval 0.400 to 0.900, n=10)
    """

    value: float
    low: float
    high: float
    n: int

    def __repr__(self) -> str:
        return "Estimate({:z.3f}, 95% interval {:z.3f} to {:z.3f}, n={})".format(*self)


def delta(vanilla_accuracy: float, clean_accuracy: float, defense_accuracy: float) -> float:
    """BUZZ's δ = p − p_d·β: the accuracy lost to the defense and to the attack together.

    Args:
        vanilla_accuracy: p, the undefended network's clean accuracy.
        clean_accuracy: p_d, the defense's clean accuracy.
        defense_accuracy: β, the share of the defense's correctly classified images on which the
            attack fails.

    Returns:
        δ. Lower is better.

    Example:
        >>> jaxdef.delta(1.0, 0.75, 0.5)
        0.625

    Reference:
        Mahmood et al., the supplement to BUZZ.
    """
    return vanilla_accuracy - clean_accuracy * defense_accuracy


def _wilson(share: float, n: int) -> Estimate:
    """Wilson's score interval for a share of `n`."""
    # Written out because importing SciPy's statistics takes a second of every command.
    centre, reach = n * share + _Z**2 / 2, _Z * math.sqrt(n * share * (1 - share) + _Z**2 / 4)
    low, high = ((centre + x) / (n + _Z**2) for x in (-reach, reach))
    return Estimate(share, low if share else 0.0, high if share < 1 else 1.0, n)


def proportion(hits: ArrayLike) -> Estimate:
    """The share of true entries, with Wilson's interval.

    Args:
        hits: Booleans, one for each independent image.

    Returns:
        The estimate. A share of no images is NaN, with the interval from 0 to 1.

    Example:
        >>> jaxdef.proportion(np.arange(10) < 7)
        Estimate(0.700, 95% interval 0.397 to 0.892, n=10)
    """
    array = np.asarray(hits)
    if array.size == 0:
        return Estimate(float("nan"), 0.0, 1.0, 0)
    others = array[~np.isin(array, (0, 1))]
    if others.size:
        raise InputError(f"hits hold {others[0]}; pass booleans, such as prediction == label")
    return _wilson(int(np.count_nonzero(array)) / array.size, array.size)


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


def _area_function(normal: np.ndarray, adversarial: np.ndarray) -> Callable[..., np.ndarray]:
    """A function that gives the AUC of these scores, with each score weighted.

    It takes the weights of the normal and of the adversarial scores, on the last axis. The scores
    are sorted only once, so each bootstrap draw costs one cumulative sum.
    """
    order = np.argsort(normal)
    under, up_to = (np.searchsorted(normal[order], adversarial, x) for x in ("left", "right"))

    def areas(negative: np.ndarray, positive: np.ndarray) -> np.ndarray:
        below = np.insert(negative[..., order].cumsum(-1, dtype=float), 0, 0, -1)
        wins = (positive * (below[..., under] + below[..., up_to])).sum(-1) / 2
        with np.errstate(invalid="ignore"):
            return wins / (positive.sum(-1) * below[..., -1])

    return areas


def area_under_roc(normal: np.ndarray, adversarial: np.ndarray) -> float:
    """The chance that an adversarial score beats a normal one; a tie counts half."""
    areas = _area_function(normal.ravel(), adversarial.ravel())
    return float(areas(np.ones(normal.size), np.ones(adversarial.size)))


def _draws(sources: int, seed: int) -> Iterator[np.ndarray]:
    """The sample itself, as all ones, and then the bootstrap's draws."""
    generator, chances = np.random.default_rng(seed), np.full(sources, 1 / sources)
    yield np.ones(sources)
    for _ in range(_DRAWS):
        yield generator.multinomial(sources, chances)


def resample(sources: int, seed: int = 0) -> np.ndarray:
    """How often each source image is drawn: once in row 0, then in 300 bootstrap samples.

    Figures that share these draws can be averaged or subtracted, and keep a valid interval.
    """
    return np.array([*_draws(sources, seed)], np.float32)


def resampled_auc(normal: np.ndarray, adversarial: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The pooled AUC under each draw. Row i of the scores takes column i of `weights`."""
    spread = [weights.repeat(x.size // len(x), 1) for x in (normal, adversarial)]
    return _area_function(normal.ravel(), adversarial.ravel())(*spread)


def from_draws(values: np.ndarray, n: int) -> Estimate:
    """An estimate from a figure's value under each row of `resample`."""
    low, high = np.nanquantile(values[1:], [0.025, 0.975])
    return Estimate(float(values[0]), float(low), float(high), n)


def mean_of(values: np.ndarray) -> Estimate:
    """The mean of one number for each source image, with a bootstrap interval."""
    return from_draws(resample(len(values)) @ values / len(values), len(values))


def unseen_share(n: int) -> float:
    """Wilson's upper bound on the share of a kind of image, if a sample of `n` has none."""
    return _Z**2 / (n + _Z**2)


def allowing_for_unseen(share: Estimate, n: int) -> Estimate:
    """Widen a bootstrap's interval for the kinds of image that its sample of `n` may have missed.

    At perfect separation a bootstrap's interval is a single point. This makes it equal Wilson's.
    """
    unseen = unseen_share(n)
    low, high = share.value * (1 - unseen), share.value + unseen * (1 - share.value)
    return share._replace(low=min(share.low, low), high=max(share.high, high))


def _check_scores(scores: ArrayLike, name: str) -> np.ndarray:
    """A detector's scores as floats, with a row for each source image."""
    array = np.asarray(scores)
    if array.ndim not in (1, 2) or not array.size or not np.can_cast(array.dtype, float):
        raise InputError(
            f"the {name} scores are {array.dtype} of shape {array.shape}; pass at least one "
            "number, in a vector or with a row for each source image"
        )
    array = array.astype(float)
    count = np.isnan(array).sum()
    if count:
        raise InputError(f"{count} of the {name} scores are NaN; repair the detector")
    # Make infinite scores finite, since a quantile would subtract them and give NaN.
    return np.clip(array, -1e300, 1e300).reshape(len(array), -1)


def auc(normal: ArrayLike, adversarial: ArrayLike) -> Estimate:
    """The area under the ROC curve: the chance that an adversarial score beats a normal one.

    A tie counts half. The interval is a bootstrap over rows, so scores of images that were made
    from one source belong in one row. If the arrays are equally long, row i of both is drawn
    together, which is right whether or not they are paired.

    Args:
        normal: A detector's scores for normal images: a vector, or a row for each source image.
        adversarial: The same for adversarial images, which should score higher.

    Returns:
        The estimate, whose `n` counts the rows of `adversarial`.

    Example:
        >>> jaxdef.auc([0.1, 0.2, 0.3, 0.6], [0.5, 0.9]).value
        0.875
    """
    negative, positive = _check_scores(normal, "normal"), _check_scores(adversarial, "adversarial")
    areas = _area_function(negative.ravel(), positive.ravel())
    paired = len(negative) == len(positive)
    draws = zip(_draws(len(negative), 0), _draws(len(positive), 0 if paired else 1), strict=True)
    values = [areas(x.repeat(negative.shape[1]), y.repeat(positive.shape[1])) for x, y in draws]
    fewest = min(len(negative), len(positive))
    return allowing_for_unseen(from_draws(np.array(values), len(positive)), fewest)


def detection_rate(
    normal: ArrayLike, adversarial: ArrayLike, false_alarms: float = 0.05
) -> Estimate:
    """The share of adversarial images caught, at the threshold that gives this many false alarms.

    The threshold is that of `Guard.calibrated`. The interval joins Wilson's with the threshold's
    own, which comes from order statistics and assumes nothing about the scores. So it errs on the
    wide side, and reaches down to 0 unless `normal` has 3.7 / `false_alarms` rows or more.

    Args:
        normal: A detector's scores for normal images: a vector, or a row for each source image.
        adversarial: The same for adversarial images, which should score higher.
        false_alarms: The share of normal images that may score above the threshold.

    Returns:
        The estimate, whose `n` counts the rows of `adversarial`.

    Example:
        >>> jaxdef.detection_rate(np.arange(200), np.arange(200) + 150).value
        0.8
    """
    from scipy.stats import binom

    negative, positive = _check_scores(normal, "normal"), _check_scores(adversarial, "adversarial")
    if not 0 <= false_alarms < 1:
        raise InputError(f"false_alarms is {false_alarms}; pass a share from 0 to below 1")
    rows, width = negative.shape
    level = 1 - false_alarms
    # The threshold's interval lies between two order statistics. If one falls beyond the sample,
    # the padding makes it infinite.
    ordered = np.pad(np.sort(negative, None), width, constant_values=(-np.inf, np.inf))
    first, last = binom.ppf([0.025, 0.975], rows, level).astype(int)
    thresholds = (
        np.quantile(negative, level),
        ordered[first * width],
        ordered[(last + 2) * width - 1],
    )
    rate, most, least = (float(np.mean(positive > x)) for x in thresholds)
    # Add the two uncertainties in quadrature: the rate's at a fixed threshold, and the threshold's.
    fixed = _wilson(rate, len(positive))
    low = rate - math.hypot(rate - fixed.low, rate - least)
    high = rate + math.hypot(fixed.high - rate, most - rate)
    return fixed._replace(low=max(low, 0.0), high=min(high, 1.0))
