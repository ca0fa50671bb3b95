"""BaRT's zoom group: remove a border or seams, then enlarge what is left."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdef.defenses.bart.dice import Dice
from jaxdef.defenses.bart.planes import scaled, separable
from jaxdef.defenses.bart.seams import remove_seams


def _enlarging(size: int, before: Array | int, after: Array) -> Array:
    """The matrix that trims both ends of an axis and interpolates the rest back to `size`."""
    kept = size - before - after
    index = jnp.arange(size, dtype=jnp.float32)
    source = jnp.abs((index + 0.5) * kept / size - 0.5)
    source = before + jnp.minimum(source, 2 * (kept - 1) - source)  # Mirrored at both ends.
    return jnp.maximum(1 - jnp.abs(source[:, None] - index), 0)


def crop(image: Array, top: Array, bottom: Array, left: Array, right: Array) -> Array:
    """Trim this many pixels from each side, and enlarge the rest to the image's size."""
    height, width = image.shape[1:]
    return separable(_enlarging(height, top, bottom), image, _enlarging(width, left, right))


def carve(image: Array, vertical: Array, horizontal: Array) -> Array:
    """Remove this many seams in each direction, restoring the size after each direction."""

    def narrow(image: Array, seams: Array) -> Array:
        return remove_seams(image, seams) @ _enlarging(image.shape[2], 0, seams).T

    for seams in (vertical, horizontal):
        image = lax.cond(seams > 0, narrow, lambda image, _: image, image, seams).mT
    return image


def _margin(dice: Dice, side: int) -> Array:
    """Draw how many pixels to remove from a side."""
    least, most = scaled(side, 10, 50)
    return dice.integer(least, most)


def random_crop(dice: Dice, image: Array) -> Array:
    height, width = image.shape[1:]
    return crop(image, *(_margin(dice, side) for side in (height, height, width, width)))


def random_carve(dice: Dice, image: Array) -> Array:
    height, width = image.shape[1:]
    both, upright = dice.coin(), dice.coin()
    vertical = jnp.where(both | upright, _margin(dice, width), 0)
    horizontal = jnp.where(both | ~upright, _margin(dice, height), 0)
    return carve(image, vertical, horizontal)
