"""FMN's projection: onto the part of a norm's ball that lies within the pixel range.

`L2.project` shrinks the change and then clips it, which wastes radius on pixels that are
already at 0 or 1. Below, `sizes` are the absolute changes, and `room` is how far each pixel can
move in its direction.
"""

import jax.numpy as jnp
from jax import Array

from jaxdef.core.threats import L1, TINY, clip_pixels

_NEWTON_STEPS = 4


def _in_l2(sizes: Array, room: Array, radius: Array) -> Array:
    """Scale the sizes down. Pixels that run out of room stay there, and the rest share the radius.

    The scale is approached from below, so the result never leaves the ball.
    """
    scale = jnp.zeros_like(radius)
    for _ in range(_NEWTON_STEPS):
        full = scale * sizes >= room
        left = jnp.maximum(radius**2 - jnp.sum(room**2, where=full), 0)
        needed = jnp.sqrt(left / jnp.maximum(jnp.sum(sizes**2, where=~full), TINY))
        scale = jnp.clip(needed, scale, 1)
    return jnp.minimum(scale * sizes, room)


def onto_ball(norm: str, image: Array, change: Array, radius: Array) -> Array:
    """Project `image + change` onto the images within `radius`, in `linf`, `l2` or `l1`."""
    if norm == "linf":
        return clip_pixels(image + jnp.clip(change, -radius, radius))
    if norm == "l1":
        return L1(radius).project(image, image + change)
    room = jnp.where(change > 0, 1 - image, image)
    sizes = _in_l2(jnp.abs(change), room, radius)
    return clip_pixels(image + jnp.sign(change) * sizes)
