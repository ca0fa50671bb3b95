"""Array operations on (channels, height, width) images that several transforms share."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

# Differences below this are float32 rounding error, which must not be stretched into a picture.
FLAT = 1e-6


def per_channel(values: ArrayLike) -> Array:
    """One value, or one a channel, shaped to broadcast over an image."""
    return jnp.reshape(values, (-1, 1, 1))


def mix(matrix: ArrayLike, image: Array) -> Array:
    """Multiply each pixel's colour by a 3×3 matrix."""
    columns = jnp.asarray(matrix, jnp.float32).T
    return sum((per_channel(columns[c]) * image[c] for c in range(3)), jnp.float32(0))


def separable(down: ArrayLike, image: Array, across: ArrayLike) -> Array:
    """Apply one matrix to the columns and another to the rows."""
    return jnp.asarray(down, jnp.float32) @ image @ jnp.asarray(across, jnp.float32).T


def pad(image: Array, reach: int, mode: str, **options: int) -> Array:
    """Extend the last two axes by `reach` on every side."""
    return jnp.pad(image, [(0, 0)] * (image.ndim - 2) + [(reach, reach)] * 2, mode, **options)


def slide(array: Array, reach: int, axis: int) -> Array:
    """Stack, on a new first axis, the 2·reach + 1 shifts of an array padded along `axis`."""
    size = array.shape[axis] - 2 * reach
    starts = jnp.arange(2 * reach + 1)
    return jax.vmap(lambda start: lax.dynamic_slice_in_dim(array, start, size, axis))(starts)


def total(stack: Array) -> Array:
    """Sum over the first axis, as a product, which a CPU does faster than a strided reduction."""
    rows = stack.reshape(len(stack), -1).astype(jnp.float32)
    return (jnp.ones(len(rows), jnp.float32) @ rows).reshape(stack.shape[1:])


def sort_nonnegative(values: Array) -> Array:
    """Sort the magnitudes along the last axis, by their bits, since integers sort faster."""
    bits = lax.bitcast_convert_type(jnp.abs(values).astype(jnp.float32), jnp.int32)
    return lax.bitcast_convert_type(lax.sort(bits, is_stable=False), jnp.float32)


def quantile(ordered: Array, fraction: ArrayLike, skip: ArrayLike = 0) -> Array:
    """The interpolated quantile of a sorted vector, without its first `skip` entries."""
    last = len(ordered) - 1
    position = jnp.minimum(skip + fraction * (last - jnp.asarray(skip)), last)
    below = position.astype(jnp.int32)
    low, high = ordered[below], ordered[jnp.minimum(below + 1, last)]
    return low + (position - below) * (high - low)


def rescale(image: Array, low: Array, high: Array) -> Array:
    """Map [low, high] to [0, 1], or change nothing if that range is empty."""
    span = high - low
    return jnp.where(span > FLAT, jnp.clip((image - low) / jnp.maximum(span, FLAT), 0, 1), image)


def scaled(side: int, *lengths: int) -> list[int]:
    """Convert lengths given for a side of 256 pixels."""
    return [max(1, round(length * side / 256)) for length in lengths]
