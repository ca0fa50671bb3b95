"""BaRT's denoising group: the median and means of the 8-bit levels in a disk around each pixel."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdef.defenses.bart.dice import Dice
from jaxdef.defenses.bart.planes import pad, per_channel, slide, total

MEDIAN_REACH, MEAN_REACH, BILATERAL_REACH = 5, 3, 20
# The level given to pixels outside the image. It is so high that no statistic counts them.
OUTSIDE = 1000


def _levels(image: Array) -> Array:
    # Earlier transforms leave pixels exactly between two levels; always round those up.
    return jnp.floor(image * 255 + 0.501)


def median(image: Array, radius: Array) -> Array:
    """The upper median in each disk, found bit by bit, which is much faster than sorting."""
    padded = pad(_levels(image), MEDIAN_REACH, "constant", constant_values=OUTSIDE)
    squares = slide(slide(padded, MEDIAN_REACH, -1), MEDIAN_REACH, -2).reshape(-1, *image.shape)
    offsets = np.arange(-MEDIAN_REACH, MEDIAN_REACH + 1)
    distance = (offsets[:, None] ** 2 + offsets**2).reshape(-1, 1, 1, 1)
    disks = jnp.where(distance <= per_channel(radius) ** 2, squares, OUTSIDE)

    def count_below(level: Array | int) -> Array:
        return total(disks < level)

    half = count_below(OUTSIDE) / 2

    def settle(bit: Array, level: Array) -> Array:
        trial = level + (128 >> bit)
        return jnp.where(count_below(trial) <= half, trial, level)

    return lax.fori_loop(0, 8, settle, jnp.zeros_like(image)) / 255


def _window_mean(image: Array, radius: Array, darker: Array, lighter: Array, reach: int) -> Array:
    """The mean of the levels in each disk that are within `darker` and `lighter` of its centre.

    `reach` is the largest radius, which fixes the arrays' shapes.
    """
    levels = _levels(image)
    shifts = slide(pad(levels, reach, "constant", constant_values=OUTSIDE), reach, -1)
    across = jnp.arange(-reach, reach + 1).reshape(-1, 1, 1, 1)
    low, high = levels - per_channel(darker), levels + per_channel(lighter)

    def add_row(down: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        others = lax.dynamic_slice_in_dim(shifts, reach + down, image.shape[1], axis=2)
        counted = (
            (down**2 + across**2 <= per_channel(radius) ** 2) & (low < others) & (others < high)
        )
        return sums[0] + total(jnp.where(counted, others, 0)), sums[1] + total(counted)

    zeros = jnp.zeros_like(image)
    sums, counts = lax.fori_loop(-radius.max(), radius.max() + 1, add_row, (zeros, zeros))
    return jnp.floor((sums + 0.5) / counts) / 255


def mean(image: Array, radius: Array) -> Array:
    return _window_mean(image, radius, jnp.array(256), jnp.array(256), MEAN_REACH)


def bilateral(image: Array, radius: Array, darker: Array, lighter: Array) -> Array:
    """The mean of the neighbours less than so many levels darker or lighter than the pixel."""
    return _window_mean(image, radius, darker, lighter, BILATERAL_REACH)


def random_median(dice: Dice, image: Array) -> Array:
    return median(image, dice.maybe_shared(dice.integer(2, MEDIAN_REACH, (len(image),))))


def random_mean(dice: Dice, image: Array) -> Array:
    return mean(image, dice.maybe_shared(dice.integer(2, MEAN_REACH, (len(image),))))


def random_bilateral(dice: Dice, image: Array) -> Array:
    darker, lighter = dice.integer(5, 20, (2, len(image)))
    return bilateral(image, dice.integer(2, BILATERAL_REACH, (len(image),)), darker, lighter)
