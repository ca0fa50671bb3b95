"""The random draws and linear estimates that the attacks in `L0` and `Patch` share."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdef.core.attack import Task
from jaxdef.core.sparse_threats import largest, place_of_largest, square_sums
from jaxdef.core.threats import TINY

# A black value is drawn as white this much more often than half of the time, and the reverse.
_TOWARD_FAR = 0.35


def free_pixels(task: Task) -> Array:
    """As (height, width), the pixels that may change."""
    return jnp.ones(task.image.shape[:2], bool) if task.region is None else task.region[..., 0]


def free_places(task: Task, share: ArrayLike = 0) -> Array:
    """The corners at which a patch covers over this share of the most free pixels that it can."""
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
    """For each pixel, the most that changing it would add to a linear loss."""
    return jnp.maximum(gradient * (1 - image), -gradient * image).sum(-1)


def log_uniform(draw: Array, most: ArrayLike) -> Array:
    """A whole number from 1 to `most`, for a `draw` in [0, 1). Each scale is as likely."""
    return jnp.floor((jnp.floor(jnp.maximum(most, 1)) + 1) ** draw)


def pick(key: Array, among: Array, count: ArrayLike) -> Array:
    """Mark `count` of the pixels `among`, at random."""
    return largest(among * jax.random.uniform(key, among.shape, minval=1e-6), count)


def far_corners(key: Array, image: Array) -> Array:
    """A corner of the colour cube for each pixel. Those far from its own colour are likelier."""
    white = 0.5 + _TOWARD_FAR * (1 - 2 * image)
    return (jax.random.uniform(key, image.shape) < white).astype(jnp.float32)


def coloured_blocks(key: Array, shape: tuple[int, ...], side: Array) -> Array:
    """An image of squares of this side, each in a random corner of the colour cube."""
    colours = jax.random.bernoulli(key, shape=shape).astype(jnp.float32)
    for axis in range(2):
        colours = colours.take(jnp.arange(shape[axis]) // side.astype(int), axis, mode="clip")
    return colours


def shifted(image: Array, shift: Array) -> Array:
    """Moved down and right by `shift`. What leaves one edge enters at the other."""
    for axis, size in enumerate(image.shape[:2]):
        image = image.take((jnp.arange(size) - shift[axis]) % size, axis, mode="clip")
    return image
