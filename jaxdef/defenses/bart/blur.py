"""BaRT's denoising group: Gaussian blur."""

import jax.numpy as jnp
from jax import Array

from jaxdef.defenses.bart.dice import Dice
from jaxdef.defenses.bart.planes import pad, per_channel

MAX_SIGMA = 3
# The pixels on each side that the widest kernel covers.
REACH = 4 * MAX_SIGMA


def blur(image: Array, sigma: Array) -> Array:
    """Blur each channel with its own σ. The kernel ends at 4σ, and the border pixels repeat."""
    sigma = per_channel(sigma)

    def kernels(size: int) -> Array:
        """For each channel, the matrix that blurs a padded axis back to `size`."""
        distance = jnp.abs(jnp.arange(size)[:, None] - jnp.arange(-REACH, size + REACH))
        weights = jnp.where(distance <= 4 * sigma + 0.5, jnp.exp(-0.5 * (distance / sigma) ** 2), 0)
        return weights / weights[:, :1].sum(2, keepdims=True)

    return kernels(image.shape[1]) @ pad(image, REACH, "edge") @ kernels(image.shape[2]).mT


def random_blur(dice: Dice, image: Array) -> Array:
    return blur(image, dice.maybe_shared(dice.uniform(0.1, MAX_SIGMA, (len(image),))))
