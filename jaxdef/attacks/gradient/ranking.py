"""How attacks with restarts choose the strongest of the points that they have visited."""

import jax.numpy as jnp
from jax import Array


def strength(loss: Array, achieved: Array) -> Array:
    """One number that orders points: any success beats any failure, and then the higher loss wins.

    The tanh keeps the loss's term within (−1, 1), so that it cannot outweigh the 2 for a success.
    """
    return jnp.tanh(loss / 100) + 2 * achieved
