"""BaRT's precision group: fewer levels of intensity."""

import jax.numpy as jnp
from jax import Array

from jaxdef.defenses.bart.dice import Dice
from jaxdef.defenses.bart.planes import per_channel


def reduce_precision(image: Array, steps: Array) -> Array:
    """Round each channel to multiples of 1 / its `steps`."""
    return jnp.round(image * per_channel(steps)) / per_channel(steps)


def random_precision(dice: Dice, image: Array) -> Array:
    return reduce_precision(image, dice.maybe_shared(dice.integer(8, 200, (len(image),))))
