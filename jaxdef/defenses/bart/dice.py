"""The source of random numbers for one transform's parameters."""

import math

import jax
import jax.numpy as jnp
from jax import Array

POOL = 16


class Dice:
    """Hands out a transform's parameters from a pool of `POOL` uniform numbers, each used once.

    A call of the generator for each parameter would take longer, to compile and to run, than most
    transforms do. `key` serves only `field`.
    """

    def __init__(self, key: Array, pool: Array) -> None:
        self._key = key
        self._pool = pool
        self._dealt = 0

    def uniform(self, low: float = 0.0, high: float = 1.0, shape: tuple[int, ...] = ()) -> Array:
        start, self._dealt = self._dealt, self._dealt + math.prod(shape)
        return low + (high - low) * self._pool[start : self._dealt].reshape(shape)

    def integer(self, low: int, high: int, shape: tuple[int, ...] = ()) -> Array:
        """Uniform integers from `low` to `high`, both included."""
        return low + self.uniform(0, high - low + 1, shape).astype(jnp.int32)

    def coin(self, shape: tuple[int, ...] = ()) -> Array:
        return self.uniform(shape=shape) < 0.5

    def maybe_shared(self, values: Array) -> Array:
        """Half of the time, give every channel the first channel's value."""
        return jnp.where(self.coin(), values[0], values)

    def field(self, shape: tuple[int, ...]) -> Array:
        """Uniform numbers for every pixel, strictly between 0 and 1. Call this once."""
        return jax.random.uniform(self._key, shape, jnp.float32, minval=2.0**-24)
