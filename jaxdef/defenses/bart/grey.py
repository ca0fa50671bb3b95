"""BaRT's grey group: move channels toward a weighted mean of the channels."""

import jax.numpy as jnp
from jax import Array

from jaxdef.defenses.bart.dice import Dice
from jaxdef.defenses.bart.planes import per_channel


def toward_grey(image: Array, weights: Array, amount: Array) -> Array:
    """Blend each channel, by its `amount`, toward the mean that `weights` define."""
    grey = (per_channel(weights / weights.sum()) * image).sum(0)
    return image + per_channel(amount) * (grey - image)


def _weights(dice: Dice) -> Array:
    return 1 - dice.uniform(shape=(3,))  # Never zero, so that any two have a sum to divide by.


def _one_channel(dice: Dice) -> Array:
    """A mask of one channel, chosen at random."""
    return jnp.arange(3) == dice.integer(0, 2)


def random_grey(dice: Dice, image: Array) -> Array:
    """Replace every channel by a random mix of the three."""
    return toward_grey(image, _weights(dice), jnp.ones(3, image.dtype))


def random_partial(dice: Dice, image: Array) -> Array:
    """Blend each channel toward that mix, keeping at least 0.2 of the original."""
    return toward_grey(image, _weights(dice), 1 - jnp.maximum(dice.uniform(shape=(3,)), 0.2))


def random_pair(dice: Dice, image: Array) -> Array:
    """Replace two channels by their mix."""
    pair = ~_one_channel(dice)
    return toward_grey(image, jnp.where(pair, _weights(dice), 0), pair)


def random_single(dice: Dice, image: Array) -> Array:
    """Move one channel toward a mix of the other two."""
    single = _one_channel(dice)
    weights = jnp.where(single, 0, _weights(dice))
    return toward_grey(image, weights, jnp.where(single, dice.uniform(0.1, 0.9), 0))
