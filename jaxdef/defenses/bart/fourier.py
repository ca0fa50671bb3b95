"""BaRT's Fourier group: remove high frequencies and jitter the rest."""

import jax.numpy as jnp
from jax import Array

from jaxdef.defenses.bart.dice import Dice
from jaxdef.defenses.bart.planes import per_channel


def perturb_spectrum(image: Array, keep: Array, gain: Array, spared: Array) -> Array:
    """Scale the spectrum by `gain`, and zero its middle rows and columns except where `spared`.

    The middle runs from the fraction `keep` of a side to 1 − `keep`, so it is empty from ½ on.
    """
    keep = per_channel(keep)

    def middle(size: int) -> Array:
        index = jnp.arange(size)
        return (index >= jnp.floor(size * keep)) & (index < jnp.floor(size * (1 - keep)))

    removed = (middle(image.shape[1]).mT | middle(image.shape[2])) & ~spared
    return jnp.fft.ifft2(jnp.fft.fft2(image) * jnp.where(removed, 0, gain)).real


def random_fourier(dice: Dice, image: Array) -> Array:
    channels, height, width = image.shape
    keep = dice.uniform(0, 0.95, (channels,))
    field = dice.field((channels + 1, height, width))
    spared = dice.coin((channels, 1, 1)) & (field[1:] < per_channel(keep))
    return perturb_spectrum(image, keep, 0.98 + 0.04 * field[0], spared)
