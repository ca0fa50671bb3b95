"""BaRT's noise group: six kinds of noise, each made from one uniform number a pixel."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxdef.defenses.bart.dice import Dice
from jaxdef.defenses.bart.planes import per_channel, sort_nonnegative

# Of Gaussian and speckle noise.
DEVIATION = 0.1
# The share of values that salt and pepper replace.
AMOUNT = 0.05


def _normal(uniform: Array) -> Array:
    """Turn uniform numbers into standard normal ones."""
    return math.sqrt(2) * lax.erf_inv(2 * uniform - 1)


def gaussian(image: Array, uniform: Array) -> Array:
    return image + DEVIATION * _normal(uniform)


def speckle(image: Array, uniform: Array) -> Array:
    return image * (1 + DEVIATION * _normal(uniform))


def salt(image: Array, uniform: Array) -> Array:
    return jnp.where(uniform < AMOUNT, 1, image)


def pepper(image: Array, uniform: Array) -> Array:
    return jnp.where(uniform < AMOUNT, 0, image)


def salt_and_pepper(image: Array, uniform: Array) -> Array:
    return jnp.where(uniform < AMOUNT, uniform < AMOUNT / 2, image)


def poisson_quantile(rate: Array, uniform: Array) -> Array:
    """Turn uniform numbers into Poisson counts, with no rejection loop as `jax.random`'s has.

    Rates below 4 sum the distribution. Higher ones use a normal expansion, which is one count off
    in under 1% of draws.
    """
    mass = total = jnp.exp(-rate)
    summed = jnp.zeros_like(rate)
    for events in range(1, 17):
        summed += total < uniform
        mass *= rate / events
        total += mass
    z, root = _normal(uniform), jnp.sqrt(jnp.maximum(rate, 1))
    expanded = rate + root * z + (z**2 + 2) / 6 - (z**3 + 2 * z) / (72 * root)
    return jnp.where(rate < 4, summed, jnp.maximum(jnp.floor(expanded), 0))


def _photons(rows: Array) -> Array:
    """The number of distinct values in each row, rounded up to a power of two."""
    ordered = sort_nonnegative(rows)
    changes = (ordered[:, 1:] != ordered[:, :-1]).sum(1, dtype=jnp.int32)
    return per_channel(1 << (32 - lax.clz(changes)))


def poisson(image: Array, uniform: Array, shared: Array) -> Array:
    """Shot noise, weaker where the channel (or, if `shared`, the image) has more levels."""
    photons = _photons(image.reshape(len(image), -1))
    if len(image) > 1:
        photons = jnp.where(shared, _photons(image.reshape(1, -1)), photons)
    return poisson_quantile(image * photons, uniform) / photons


def random_noise(dice: Dice, image: Array) -> Array:
    shared = dice.coin()
    kinds = [gaussian, speckle, salt, pepper, salt_and_pepper, lambda x, u: poisson(x, u, shared)]
    return lax.switch(dice.integer(0, len(kinds) - 1), kinds, image, dice.field(image.shape))
