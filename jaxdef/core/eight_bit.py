"""Rounding an attacker's point to multiples of 1/255 (the *grid*) without losing its strength.

In L∞ each value is rounded. In L2 and L1 that would erase the change: at 224 pixels a side, an L2
radius of 0.5 is a third of a grey level for each value. So the change is scaled before it is
rounded, by the largest factor that leaves the result no further from the image than the point was.
This spends the point's length on its largest values. For a linear model it gives the best 8-bit
image of the result's length: it is the Lagrangian solution of maximising w·δ over whole levels.

The attack keeps its unrounded point, so that small steps add up; only the model sees the result.
`onto_grid` is the entry point.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.sparse_threats import is_sparse
from jaxdef.core.threats import Linf, Threat

# In grey levels: a value this near a whole level is on it, and a smaller change is float32 noise.
_ON_A_LEVEL, _NOISE = 1e-3, 5e-5
# The factor is found by bisection between these powers of two.
_LEAST_POWER, _MOST_POWER, _HALVINGS = -10.0, 14.0, 20
# Equal values would all pass to the next level at once, so their thresholds are spread this wide.
_TIE_SPREAD = 0.04


def rounded(point: Array) -> Array:
    """Each value at its nearest grey level."""
    return jnp.round(point * 255) / 255


def is_on_grid(point: Array) -> Array:
    """Whether every value is a whole grey level, give or take float32 rounding."""
    return (jnp.abs(point * 255 - jnp.round(point * 255)) <= _ON_A_LEVEL).all()


def scattered(shape: tuple[int, ...]) -> np.ndarray:
    """A fixed number in [0, 1) for each value, to break ties evenly over any region."""
    return (np.arange(np.prod(shape)).reshape(shape) * 0.6180339887 % 1).astype(np.float32)


def _largest_factor(fits: Callable[[Array], Array], like: Array) -> Array:
    """Bisect for the largest factor that `fits`, or 0. `like` is any scalar from the point."""

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        does_fit = fits(jnp.exp2(middle))
        return jnp.where(does_fit, middle, low), jnp.where(does_fit, high, middle)

    zero = jnp.zeros_like(like)  # Under `shard_map`, it varies over devices as the point does.
    low, _ = jax.lax.fori_loop(0, _HALVINGS, halve, (zero + _LEAST_POWER, zero + _MOST_POWER))
    return jnp.where(low > _LEAST_POWER, jnp.exp2(low), 0)


def _scaled_levels(image: Array, point: Array, factor: Array) -> Array:
    """The whole levels nearest to the image plus `factor` times the change."""
    change = (point - image) * 255
    change = jnp.where(jnp.abs(change) > _NOISE, factor * change, 0)
    tie_break = jnp.sign(change) * _TIE_SPREAD * (scattered(image.shape) - 0.5)
    return jnp.clip(jnp.round(image * 255 + change + tie_break), 0, 255)


def _pixels(image: Array, levels: Array) -> Array:
    """Convert grey levels to pixel values, keeping the image's own where the level is unchanged.

    Dividing by 255 could change a float's last digit, which an L1 or L0 distance would count.
    """
    return jnp.where(jnp.abs(levels - image * 255) <= _ON_A_LEVEL, image, levels / 255)


def _in_linf(threat: Threat, image: Array, point: Array) -> Array:
    """Each value is rounded, toward the image where the nearest level lies outside the radius."""
    # Round ties toward the image. A bisection lands on them, and noise would send them either way.
    levels = jnp.round(point * 255 - _ON_A_LEVEL * jnp.sign(point - image))
    leaves = ~threat.allows(jnp.abs(levels / 255 - image))
    leaves &= threat.allows(threat.distance(image, point))
    return _pixels(image, levels - jnp.where(leaves, jnp.sign(levels / 255 - image), 0))


def _allowed_distance(threat: Threat, image: Array, point: Array) -> Array:
    """The distance that the result may have: the point's own, and never across the radius.

    Both are given room for float32 rounding, the radius half of what `Threat.allows` gives it.
    """
    distance = threat.distance(image, point)
    own, radius = distance * (1 + 1e-4) + 1e-6, threat.eps * (1 + 5e-6) + 5e-8
    return jnp.where(threat.allows(distance), jnp.minimum(own, radius), own)


def _in_ball(threat: Threat, image: Array, point: Array) -> Array:
    """Scale the change and round it, in L2 or L1. A point already on the grid stays."""
    most = _allowed_distance(threat, image, point)

    def scaled(factor: Array) -> Array:
        return _pixels(image, _scaled_levels(image, point, factor))

    factor = _largest_factor(lambda x: threat.distance(image, scaled(x)) <= most, most)
    nearest = _pixels(image, jnp.round(point * 255))
    stays = threat.allows(threat.distance(image, nearest)) | ~threat.allows(most)
    return jnp.where(is_on_grid(point) & stays, nearest, scaled(factor))


def _in_own_threat(threat: Threat, image: Array, point: Array) -> Array:
    """For a user's threat, of unknown shape: each value goes to a level beside it."""
    below, above = jnp.floor(point * 255 + _ON_A_LEVEL), jnp.ceil(point * 255 - _ON_A_LEVEL)
    most = _allowed_distance(threat, image, point)
    # A distance such as L0 would let every value be rounded outward, so their sum is bounded too.
    most_in_sum = jnp.abs(point - image).sum() + 0.5 / 255

    def scaled(factor: Array) -> Array:
        return _pixels(image, jnp.clip(_scaled_levels(image, point, factor), below, above))

    def fits(factor: Array) -> Array:
        found = scaled(factor)
        is_near = jnp.abs(found - image).sum() <= most_in_sum
        return is_near & (threat.distance(image, found) <= most)

    # The threat's `project` may hold limits that its distance does not show, but is too slow to
    # call in the bisection. So check three candidates with it, and take the first that is inside.
    best = scaled(_largest_factor(fits, most_in_sum))
    choices = jnp.stack([best, _pixels(image, jnp.round(point * 255)), scaled(jnp.array(0.0))])
    inside = jax.vmap(threat._contains, (None, 0))(image, choices)
    return jnp.where(threat.allows(threat.distance(image, point)), choices[inside.argmax()], best)


def rounds_each_value(threat: Threat) -> bool:
    """Whether `onto_grid` rounds each value by itself, so that a second call changes nothing."""
    return is_sparse(threat) or (threat._is_norm_ball and isinstance(threat, Linf))


def reaches_grid(threat: Threat, image: Array) -> Array:
    """Whether the threat allows the 8-bit image that is nearest to `image`."""
    return is_on_grid(image) | threat._contains(image, rounded(image))


def onto_grid(threat: Threat, image: Array, point: Array) -> Array:
    """An 8-bit image for `point`, which is within the radius if `point` is.

    `image` need not be 8-bit, as long as the threat `reaches_grid` from it.
    """
    if is_sparse(threat):  # Its pixels may change by any amount, so rounding them costs nothing.
        return _pixels(image, jnp.round(point * 255))
    if rounds_each_value(threat):
        return _in_linf(threat, image, point)
    if threat._is_norm_ball:
        return _in_ball(threat, image, point)
    return _in_own_threat(threat, image, point)
