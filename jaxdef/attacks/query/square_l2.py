"""The Square attack's start and moves in L2.

A window's side and place are traced, so it cannot be sliced out. Each pattern is instead computed
over the whole image, from the rows and columns counted from the window's corner.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.attack import Task
from jaxdef.core.threats import clip_pixels, unit

# The start has this many tiles along the image's shorter side.
_TILES = 5
# A nudge's length, as a multiple of that of an average step so far.
_NUDGE = 3.0


def _peak(rows: Array, columns: Array, height: Array, width: Array) -> Array:
    """Nested rectangles about a centre, of which the k-th adds 1/k². Zero outside the sides."""

    def profile(places: Array, length: Array) -> Array:
        rings = np.arange(places.size)
        last = jnp.maximum(height, width) // 2
        covers = (jnp.abs(places - length // 2)[..., None] <= rings) & (rings <= last)
        heights = jnp.sum(covers / (rings + 1.0) ** 2, -1)
        return jnp.where((places >= 0) & (places < length), heights, 0)

    return unit(jnp.minimum(profile(rows, height)[:, None], profile(columns, width)))


def two_peaks(rows: Array, columns: Array, side: Array) -> Array:
    """The paper's η: a peak above a trough, of length 1. Places count from the window's corner."""
    half = side // 2
    return unit(_peak(rows, columns, half, side) - _peak(rows - half, columns, side - half, side))


def _either_way(upright: Array, rows: Array, columns: Array, side: Array) -> Array:
    """η, or its transpose if not `upright`."""
    return jnp.where(upright, two_peaks(rows, columns, side), two_peaks(columns, rows, side).T)


def _lengths(change: Array) -> Array:
    """The L2 length of each channel."""
    return jnp.sqrt(jnp.sum(change**2, (0, 1)))


def _unit_channels(change: Array) -> Array:
    return jax.vmap(unit, 2, 2)(change)


def tiled_start(key: Array, task: Task) -> Array:
    """A grid of η, each with its own direction and signs."""
    height, width, channels = task.image.shape
    side = max(min(height, width) // _TILES, 1)
    down, across = height // side, width // side
    turn_key, sign_key = jax.random.split(key)
    tile = two_peaks(jnp.arange(side), jnp.arange(side), jnp.array(side))
    upright = jax.random.bernoulli(turn_key, shape=(down, 1, across, 1))
    signs = jax.random.rademacher(sign_key, (down, 1, across, 1, channels), jnp.float32)
    grid = jnp.where(upright, tile[:, None], tile.T[:, None])[..., None] * signs
    spare = height % side, width % side, 0
    change = jnp.pad(
        grid.reshape(down * side, across * side, channels), [(x // 2, x - x // 2) for x in spare]
    )
    return clip_pixels(task.image + task.threat.eps * unit(change))


def next_candidate(
    key: Array, task: Task, point: Array, area: Array, made: Array, nudges: float
) -> Array:
    """The next candidate, after `made` queries. `nudges` is the chance of a nudge.

    The paper's move empties one window, and spends its length, and any that is unused, on η in
    another. A nudge adds a little of η, and scales the whole change back to the radius.
    """
    height, width, channels = task.image.shape
    draws = jax.random.uniform(key, (7 + channels,))
    places, (way, kind, smaller), signs = jnp.split(draws, [4, 7])
    nudged, eps = kind < nudges, task.threat.eps

    # Two windows of one odd side, and η with a random sign for each channel in the first.
    side = jnp.sqrt(area * height * width) ** jnp.where(nudged, 1 - smaller / 2, 1)
    side = jnp.maximum(jnp.round(side).astype(jnp.int32), jnp.where(nudged, 1, 3))
    side = jnp.minimum(side | 1, min(height, width))
    corners = (places.reshape(2, 2) * (jnp.array([height, width]) - side + 1)).astype(jnp.int32)
    rows, columns = jnp.arange(height) - corners[:, :1], jnp.arange(width) - corners[:, 1:]
    in_rows, in_columns = ((x >= 0) & (x < side) for x in (rows, columns))
    filled, emptied = (in_rows[:, :, None] & in_columns[:, None])[..., None]
    pattern = _either_way(way < 0.5, rows[0], columns[0], side)
    eta = pattern[..., None] * jnp.where(signs < 0.5, -1, 1)

    # The paper's move.
    change = point - task.image
    direction = _unit_channels(eta + _unit_channels(filled * change))
    unused = jnp.maximum(eps**2 - jnp.sum(change**2), 0) / channels
    lengths = jnp.sqrt(_lengths((filled | emptied) * change) ** 2 + unused)
    shifted = jnp.where(filled | emptied, lengths * direction, change)

    # The nudge. A change of length ε made of n orthogonal steps has steps of length ε / √n.
    added = clip_pixels(point + _NUDGE * eps / jnp.sqrt((made + 1.0) * channels) * eta) - task.image
    return task.project(task.image + jnp.where(nudged, eps * unit(added), shifted))
