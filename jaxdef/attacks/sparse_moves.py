"""The random draws and linear estimates that the attacks in `L0` and `Patch` share."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdef.attacks.draws import Draws
from jaxdef.core.attack import Task
from jaxdef.core.sparse_threats import fitting_starts, largest, place_of_largest, square_sums
from jaxdef.core.threats import TINY

# A black value is drawn as white this much more often than half of the time, and the reverse.
_TOWARD_FAR = 0.35


def free_pixels(task: Task) -> Array:
    """As (height, width), the pixels that may change."""
    return jnp.ones(task.image.shape[:2], bool) if task.region is None else task.region[..., 0]


def free_places(task: Task, share: ArrayLike = 0) -> Array:
    """The corners at which a patch covers over this share of the most free pixels that it can."""
    if task.region is None:  # The patch then covers as many wherever it fits.
        rows, columns = (fitting_starts(size, task.threat.eps) for size in task.image.shape[:2])
        return rows[:, None] & columns
    covered = square_sums(free_pixels(task), task.threat.eps)
    return covered > share * covered.max()


def squared_distances(place: Array, shape: tuple[int, ...]) -> Array:
    """Of every pixel from the one at this row and column."""
    return (jnp.arange(shape[0])[:, None] - place[0]) ** 2 + (jnp.arange(shape[1]) - place[1]) ** 2


def nearest(place: Array, allowed: Array) -> Array:
    """The row and column of the allowed pixel that is nearest to `place`."""
    return place_of_largest(jnp.where(allowed, -squared_distances(place, allowed.shape), -jnp.inf))


def scaled(values: Array) -> Array:
    """Divided by their largest size."""
    return values / jnp.maximum(jnp.abs(values).max(), TINY)


def linear_gain(image: Array, gradient: Array) -> Array:
    """For each value, the most that changing it would add to a linear loss."""
    return jnp.maximum(gradient * (1 - image), -gradient * image)


def log_uniform(draw: Array, most: ArrayLike) -> Array:
    """A whole number from 1 to `most`, for a `draw` in [0, 1). Each scale is as likely."""
    return jnp.floor((jnp.floor(jnp.maximum(most, 1)) + 1) ** draw)


def pick(draws: Draws, among: Array, count: ArrayLike) -> Array:
    """Mark `count` of the pixels `among`, at random."""
    # The largest of these odds lie far apart, so `largest` soon tells them from the rest.
    chances = draws.uniform(*among.shape)
    return largest(among * chances / (1 - chances), count)


def any_place(draws: Draws, among: Array) -> Array:
    """The row and column of one of the pixels `among`, at random."""
    return place_of_largest(among * draws.uniform(*among.shape))


def far_corners(draws: Draws, image: Array) -> Array:
    """A corner of the colour cube for each pixel. Those far from its own colour are likelier."""
    white = 0.5 + _TOWARD_FAR * (1 - 2 * image)
    return (draws.uniform(*image.shape) < white).astype(jnp.float32)


def coloured_blocks(draws: Draws, shape: tuple[int, ...], side: Array) -> Array:
    """An image of squares of this side, each in a random corner of the colour cube."""
    height, width, channels = shape
    rows, columns = (jnp.floor((jnp.arange(x) + 0.5) / side).astype(int) for x in (height, width))
    blocks = rows[:, None, None] * width + columns[:, None]
    return (draws.uniform_at(blocks * channels + jnp.arange(channels)) < 0.5).astype(jnp.float32)
