"""FAB's projection: the least move from a point to a hyperplane, within the pixel range.

Below, `slopes` are the absolute values of the plane's normal, `room` is how far each value can move
toward the plane, and `gap` is what the sum of the slopes times the moves must reach.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.core.threats import TINY
from jaxdef.core.thresholds import cut_to_budget

# Newton's method ends once a step adds less than this share, or after this many steps.
_CLOSE_ENOUGH, _MOST_STEPS = 1e-4, 30


def _at_speeds(speeds: Array | float, slopes: Array, room: Array, gap: Array) -> Array:
    """Move all values at these speeds, each until it runs out of room, and stop at the plane.

    The part of the gap that has been closed is a concave, piecewise linear function of the time, so
    Newton's method approaches the answer from below and reaches it in a few steps.
    """

    def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        time, _, steps = carry
        left = gap - jnp.sum(slopes * jnp.minimum(time * speeds, room))
        rate = jnp.sum(jnp.where(time * speeds < room, slopes * speeds, 0))
        more = jnp.where(rate > TINY, left / rate, 0)
        return time + more, more > _CLOSE_ENOUGH * time, steps + 1

    start = gap / jnp.maximum(jnp.sum(slopes * speeds), TINY)
    time, _, _ = jax.lax.while_loop(
        lambda carry: carry[1] & (carry[2] < _MOST_STEPS), improve, (start, gap > 0, jnp.array(0))
    )
    return jnp.minimum(time * speeds, room)


def to_plane(norm: str, point: Array, normal: Array, rise: Array) -> Array:
    """The least move d in `linf`, `l2` or `l1` with ⟨normal, d⟩ = `rise` that stays within [0, 1].

    If there is none, it is the move to the corner that comes nearest.
    """
    largest = jnp.maximum(jnp.abs(normal).max(), TINY)
    slopes = jnp.abs(normal).ravel() / largest
    gap = jnp.minimum(jnp.abs(rise) / largest, point.size)  # No move could close more.
    signs = jnp.sign(rise) * jnp.sign(normal).ravel()
    room = jnp.where(signs > 0, 1 - point.ravel(), point.ravel())
    if norm == "l1":  # The steepest values go all the way.
        sizes = cut_to_budget(lambda x: jnp.where(slopes > x, room, 0), slopes.max(), gap, slopes)
    else:
        sizes = _at_speeds(1.0 if norm == "linf" else slopes, slopes, room, gap)
    return (signs * sizes).reshape(point.shape)
