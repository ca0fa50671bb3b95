"""BaRT's contrast group: contrast-limited adaptive histogram equalisation."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.defenses.bart.dice import Dice
from jaxdef.defenses.bart.planes import FLAT, rescale

# As in scikit-image, 14-bit levels fall into bins 65 wide.
LEVELS, BIN_WIDTH, BINS = 2**14, 65, 256


def tile_range(side: int) -> tuple[int, int]:
    """The smallest and largest tile for an image's side. At least 2, or there is no histogram."""
    return max(2, round(side / 10)), max(2, round(side / 6))


def _accumulate(counts: Array) -> Array:
    """Sum cumulatively over the bins, as two small products: `cumsum` is slow on a CPU."""
    runs = counts.reshape(-1, 16, BINS // 16)
    within = runs @ np.triu(np.ones((BINS // 16,) * 2, np.float32))
    earlier = within[..., -1] @ np.triu(np.ones((16, 16), np.float32), 1)
    return (within + earlier[..., None]).reshape(counts.shape)


def _tile_maps(bins: Array, tall: Array, wide: Array, limit: Array) -> Array:
    """Each tile's clipped cumulative histogram, with shape (tile rows, tile columns, BINS)."""
    height, width = bins.shape
    (least_tall, most_tall), (least_wide, most_wide) = tile_range(height), tile_range(width)
    # Reflection fills the last tiles. Tiles beyond those are dropped or never read.
    padded = jnp.pad(bins, ((0, most_tall), (0, most_wide)), "reflect")
    rows, columns = jnp.arange(padded.shape[0]) // tall, jnp.arange(padded.shape[1]) // wide
    shape = math.ceil(height / least_tall), math.ceil(width / least_wide), BINS
    counts = jnp.zeros(shape, jnp.float32).at[rows[:, None], columns, padded].add(1, mode="drop")
    area = tall * wide
    kept = _accumulate(jnp.minimum(counts, jnp.maximum(jnp.floor(limit * area), 1)))
    return (kept + (area - kept[..., -1:]) * jnp.arange(1, BINS + 1) / BINS) / area


def _neighbours(side: int, tile: Array) -> tuple[Array, Array]:
    """For each pixel of an axis, the two tiles whose centres surround it, and their weights."""
    after, offset = jnp.divmod(jnp.arange(side) + tile // 2, tile)
    tiles = jnp.clip(jnp.stack([after - 1, after]), 0, (side - 1) // tile)
    return tiles, jnp.stack([1 - offset / tile, offset / tile])


def _equalise_plane(plane: Array, tall: Array, wide: Array, limit: Array) -> Array:
    """Map each pixel through the histograms of the four nearest tiles, and interpolate."""
    low, high = plane.min(), plane.max()
    bins = jnp.round(rescale(plane, low, high) * (LEVELS - 1)).astype(jnp.int32) // BIN_WIDTH
    maps = _tile_maps(bins, tall, wide, limit)
    rows, down = _neighbours(plane.shape[0], tall)
    columns, across = _neighbours(plane.shape[1], wide)
    corners = maps[rows[:, None, :, None], columns[None, :, None, :], bins]
    result = (corners * down[:, None, :, None] * across[None, :, None, :]).sum((0, 1))
    return jnp.where(high - low > FLAT, rescale(result, result.min(), result.max()), plane)


def clahe(image: Array, tall: Array, wide: Array, limit: Array, shared: Array) -> Array:
    """Equalise each channel with its own tile size (within `tile_range`) and clip limit.

    If `shared`, equalise the HSV value instead, with the first channel's parameters. Clipped counts
    are spread evenly over the bins, where scikit-image deals them out whole. A channel with no
    range is left unchanged.
    """
    value = image.max(0)
    planes = jax.vmap(_equalise_plane)(jnp.where(shared, value, image), tall, wide, limit)
    tint = jnp.where(value > FLAT, image / jnp.maximum(value, FLAT), 1)
    return jnp.where(shared, tint * planes[0], planes)


def random_clahe(dice: Dice, image: Array) -> Array:
    each = (len(image),)
    tall, wide = (dice.integer(*tile_range(side), each) for side in image.shape[1:])
    return clahe(image, tall, wide, dice.uniform(0.01, 0.04, each), dice.coin())
