"""BaRT's swirl group: a rotation that fades with the distance from its centre."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.ndimage import map_coordinates

from jaxdef.defenses.bart.dice import Dice
from jaxdef.defenses.bart.planes import scaled


def swirl(image: Array, strength: Array, radius: Array, row: Array, column: Array) -> Array:
    """Rotate about (`row`, `column`) by `strength` radians, fading to nothing at about `radius`."""
    down = jnp.arange(image.shape[1], dtype=jnp.float32)[:, None] - row
    across = jnp.arange(image.shape[2], dtype=jnp.float32) - column
    angle = strength * jnp.exp(-5 * jnp.sqrt(down**2 + across**2) / (radius * math.log(2)))
    # Round the sine and cosine to a grid on which float32 holds every position exactly. XLA
    # computes a position more than once, and copies that round differently would pick other pixels.
    grid = 2.0 ** (23 - max(image.shape[1:]).bit_length())
    cos, sin = (jnp.round(x * grid) / grid for x in (jnp.cos(angle), jnp.sin(angle)))
    # Without the barrier, XLA repeats the trigonometry for each corner that it interpolates.
    cos, sin = jax.lax.optimization_barrier((cos, sin))
    source = [row + down * cos + across * sin, column + across * cos - down * sin]
    return jax.vmap(lambda plane: map_coordinates(plane, source, order=1, mode="mirror"))(image)


def random_swirl(dice: Dice, image: Array) -> Array:
    height, width = image.shape[1:]
    smallest, largest = scaled(min(height, width), 10, 200)
    centre = dice.integer(0, height - 1), dice.integer(0, width - 1)
    return swirl(image, dice.uniform(0.01, 2), dice.integer(smallest, largest), *centre)
