"""BaRT's JPEG group."""

import jax.numpy as jnp
from jax import Array

from jaxdef.core.jpeg import Jpeg
from jaxdef.defenses.bart.dice import Dice


def jpeg(image: Array, quality: Array) -> Array:
    """Compress and decompress an image at a quality from 1 to 100."""
    return jnp.moveaxis(Jpeg(quality)(jnp.moveaxis(image, 0, -1)), -1, 0)


def random_jpeg(dice: Dice, image: Array) -> Array:
    return jpeg(image, dice.integer(55, 95))
