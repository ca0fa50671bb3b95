"""The Square attack's start and moves in L2 and L1, which add bumps to the image.

A window's side and place are traced, so it cannot be sliced out. Each pattern is instead computed
over the whole image, from the rows and columns counted from the window's corner. `order` is the
norm's: 2 or 1. A move uses whole arrays of indices, since a broadcast beside a short last axis is
slow.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.attack import Task
from jaxdef.core.threats import L1, clip_pixels

# The start has this many tiles along the image's shorter side.
_TILES = 5
# A nudge's length, as a multiple of that of an average step so far.
_NUDGE = 3.0
# A floor for lengths that are divided by.
_SHORTEST = 1e-12
# Up to this many channels are picked out by masks, which is quicker than a sum for each.
_FEW_CHANNELS = 4


def _order(task: Task) -> int:
    return 1 if isinstance(task.threat, L1) else 2


def _powers(values: Array, order: int) -> Array:
    return jnp.abs(values) if order == 1 else values**2


def _root(total: Array, order: int) -> Array:
    """The length whose `_powers` add up to `total`. It is never 0, so it can be divided by."""
    return jnp.maximum(total if order == 1 else jnp.sqrt(total), _SHORTEST)


def _unit(values: Array, order: int) -> Array:
    return values / _root(_powers(values, order).sum(), order)


def two_peaks(
    rows: Array, columns: Array, side: Array, upright: Array | bool = True, order: int = 2
) -> Array:
    """The paper's η: a peak above a trough, or else beside it, with length 1 if `side` exceeds 1.

    Each half is a sum of nested rectangles, of which the k-th adds 1/k², or 1/k⁴ in L1.
    """
    rings = np.arange(max(rows.size, columns.size) + 2) + 1.0
    # The sum of each rectangle's height and of all those around it.
    tails = jnp.asarray(np.cumsum(rings[::-1] ** (-4 / order))[::-1], jnp.float32)

    def profile(places: Array, is_halved: Array) -> tuple[Array, Array]:
        """Along one axis: the heights, and whether each place is in the trough."""
        is_second = is_halved & (places >= side // 2)
        centre = jnp.where(is_second, side // 2 + (side + 1) // 4, side // 4)
        ring = jnp.abs(places - jnp.where(is_halved, centre, side // 2))
        heights = tails.take(ring, mode="clip") - tails[side // 2 + 1]
        return jnp.where((places >= 0) & (places < side), heights, 0), is_second

    down, lower = profile(rows, jnp.asarray(upright))
    across, further = profile(columns, ~jnp.asarray(upright))
    heights, in_trough = jnp.minimum(down[:, None], across), lower[:, None] | further
    peak, trough = (
        _root(2 * jnp.where(half, _powers(heights, order), 0).sum(), order)
        for half in (~in_trough, in_trough)
    )
    return heights * jnp.where(in_trough, -1 / trough, 1 / peak)


def _onto_threat(task: Task, change: Array) -> Array:
    """In L2 the change is scaled to the radius and then clipped. In L1 it is projected."""
    if _order(task) == 1:
        return task.project(task.image + change)
    return clip_pixels(task.image + task.threat.eps * _unit(change, 2))


def tiled_start(key: Array, task: Task) -> Array:
    """A grid of η, each with its own direction and signs."""
    height, width, channels = task.image.shape
    side = max(min(height, width) // _TILES, 1)
    down, across = height // side, width // side
    turn_key, sign_key = jax.random.split(key)
    tile = two_peaks(jnp.arange(side), jnp.arange(side), jnp.array(side), order=_order(task))
    upright = jax.random.bernoulli(turn_key, shape=(down, 1, across, 1))
    signs = jax.random.rademacher(sign_key, (down, 1, across, 1, channels), jnp.float32)
    grid = jnp.where(upright, tile[:, None], tile.T[:, None])[..., None] * signs
    spare = height % side, width % side, 0
    change = jnp.pad(
        grid.reshape(down * side, across * side, channels), [(x // 2, x - x // 2) for x in spare]
    )
    return _onto_threat(task, change)


def _by_channel(value_of: Callable[[int], Array], shape: tuple[int, ...]) -> Array:
    """An image that has this one value throughout each channel. It is for few channels."""
    channel, result = np.indices(shape, np.int32)[-1], jnp.broadcast_to(value_of(0), shape)
    for number in range(1, shape[-1]):
        result = jnp.where(channel == number, value_of(number), result)
    return result


def _of_channel_sums(function: Callable[..., Array], *images: Array) -> Array:
    """An elementwise function of each channel's sum in the images, repeated over its pixels."""
    shape = images[0].shape
    if shape[-1] > _FEW_CHANNELS:
        return function(*(x.sum((0, 1)) for x in images))
    channel = np.indices(shape, np.int32)[-1]
    return _by_channel(
        lambda number: function(*(jnp.where(channel == number, x, 0).sum() for x in images)), shape
    )


def next_candidate(
    key: Array, task: Task, point: Array, area: Array, made: Array, nudges: float
) -> Array:
    """The next candidate, after `made` queries. `nudges` is the chance of a nudge.

    The paper's move empties one window, and spends its length, and any that is unused, on η in
    another. A nudge adds a little of η, and brings the whole change back to the radius.
    """
    height, width, channels = task.image.shape
    draws = jax.random.uniform(key, (7 + channels,))
    places, (way, kind, smaller), signs = jnp.split(draws, [4, 7])
    nudged, eps, order = kind < nudges, task.threat.eps, _order(task)

    # Two windows of one odd side, and η with a random sign for each channel in the first.
    side = jnp.sqrt(area * height * width) ** jnp.where(nudged, 1 - smaller / 2, 1)
    side = jnp.maximum(jnp.round(side).astype(jnp.int32), jnp.where(nudged, 1, 3))
    side = jnp.minimum(side | 1, min(height, width))
    corners = (places.reshape(2, 2) * (jnp.array([height, width]) - side + 1)).astype(jnp.int32)
    row, column, _ = np.indices(point.shape, np.int32)
    filled, emptied = (
        (row >= top) & (row < top + side) & (column >= left) & (column < left + side)
        for top, left in corners
    )
    rows, columns = jnp.arange(height), jnp.arange(width * channels) // channels
    pattern = two_peaks(rows - corners[0, 0], columns - corners[0, 1], side, way < 0.5, order)
    signs = jnp.where(signs < 0.5, -1, 1) * channels ** (1 / order)  # Each channel gets length 1.
    if channels <= _FEW_CHANNELS:
        signs = _by_channel(signs.__getitem__, point.shape)
    eta = pattern.reshape(point.shape) * signs

    # The paper's move.
    image, change = task.image, point - task.image
    unused = jnp.maximum(eps**order - _powers(change, order).sum(), 0) / channels
    # In L1 the authors overspend, so that the projection makes the change sparser.
    excess = channels if order == 1 else 1
    old, spent = jnp.where(filled, change, 0), jnp.where(filled | emptied, change, 0)
    bump = eta + old * _of_channel_sums(lambda x: 1 / _root(x, order), _powers(old, order))
    bump *= _of_channel_sums(
        lambda freed, own: excess * _root(freed + unused, order) / _root(own, order),
        _powers(spent, order),
        _powers(bump, order),
    )
    shifted = jnp.where(filled | emptied, bump, change)

    # The nudge. A change of length ε made of n orthogonal steps has steps of length ε / √n.
    size = _NUDGE * eps / jnp.sqrt((made + 1.0) * channels)
    added = jnp.clip(change + size * eta, -image, 1 - image)
    return _onto_threat(task, jnp.where(nudged, added, shifted))
