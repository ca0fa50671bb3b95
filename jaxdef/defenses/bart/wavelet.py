"""BaRT's denoising group: Haar shrinkage by BayesShrink, and the noise estimate behind it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.defenses.bart.colour import YCBCR
from jaxdef.defenses.bart.dice import Dice
from jaxdef.defenses.bart.planes import FLAT, mix, quantile, separable, sort_nonnegative

MEDIAN_OF_ABS_NORMAL = 0.6744897502
_ROOT = math.sqrt(3)
DB2_DETAIL = np.array([1 - _ROOT, _ROOT - 3, 3 + _ROOT, -1 - _ROOT]) / math.sqrt(32)
HAAR = np.array([[1, 1], [1, -1]]) / math.sqrt(2)


def _analysis(size: int, taps: np.ndarray) -> np.ndarray:
    """The matrix that filters a symmetrically extended axis and keeps every other output."""
    index = np.pad(np.arange(size), (len(taps) - 2, len(taps) - 1), "symmetric")
    windows = np.lib.stride_tricks.sliding_window_view(index, len(taps))[::2]
    return taps @ np.eye(size)[windows]


def _deviation(detail: Array) -> Array:
    """Estimate the noise's deviation from the median size of some detail coefficients.

    Flat regions say nothing about the noise, so coefficients below `FLAT` are left out.
    scikit-image leaves out only exact zeros.
    """
    ordered = sort_nonnegative(detail.ravel())
    return quantile(ordered, 0.5, skip=(ordered < FLAT).sum()) / MEDIAN_OF_ABS_NORMAL


def estimate_noise(image: Array) -> Array:
    """Each channel's noise deviation, from its finest diagonal Daubechies-2 coefficients."""
    down, across = (_analysis(size, DB2_DETAIL) for size in image.shape[1:])
    return jax.vmap(_deviation)(separable(down, image, across))


def _shrink_plane(plane: Array, soft: Array, levels: int, variance: Array | None = None) -> Array:
    """Threshold one channel's Haar details, recursing into the coarse band for `levels` levels."""
    height, width = plane.shape
    down, across = (np.vstack([_analysis(size, taps) for taps in HAAR]) for size in plane.shape)
    bands = separable(down, plane, across).reshape(2, len(down) // 2, 2, -1)
    if variance is None:
        variance = _deviation(bands[1, :, 1]) ** 2
    signal = (bands**2).mean((1, 3), keepdims=True) - variance
    threshold = variance / jnp.sqrt(jnp.maximum(signal, jnp.finfo(jnp.float32).eps))
    coarse = bands[0, :, 0]
    if levels > 1:
        coarse = _shrink_plane(coarse, soft, levels - 1, variance)
    bands = jnp.where(jnp.abs(bands) < threshold, 0, bands - soft * jnp.sign(bands) * threshold)
    bands = bands.at[0, :, 0].set(coarse).reshape(len(down), len(across))
    up, back = (np.vstack([_analysis(size, taps) for taps in HAAR]).T for size in bands.shape)
    return separable(up[:height], bands, back[:width])


def shrink(image: Array, soft: Array, spin: Array, ycbcr: Array) -> Array:
    """Denoise by shrinking Haar coefficients, with a `soft` or hard threshold, in YCbCr or RGB.

    If `spin`, average over shifts of 0 and 1 pixel on each axis, which hides the blocks.
    """
    levels = max(int(math.log2(min(image.shape[1:]))) - 3, 1)
    colour = len(image) == 3
    if colour:
        image = jnp.where(ycbcr, mix(YCBCR, image), image)
    shifts = np.array([(0, 0), (0, 1), (1, 0), (1, 1)])
    planes = jnp.concatenate([jnp.roll(image, shift, (1, 2)) for shift in shifts])
    planes = jax.vmap(lambda plane: _shrink_plane(plane, soft, levels))(planes)
    spun = planes.reshape(len(shifts), *image.shape)
    restored = [jnp.roll(one, -shift, (1, 2)) for one, shift in zip(spun, shifts, strict=True)]
    result = jnp.where(spin, sum(restored) / len(shifts), restored[0])
    return jnp.where(ycbcr, mix(np.linalg.inv(YCBCR), result), result) if colour else result


def random_shrink(dice: Dice, image: Array) -> Array:
    return shrink(image, soft=dice.coin(), spin=dice.coin(), ycbcr=dice.coin())
