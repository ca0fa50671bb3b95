"""Random numbers for an attack that needs many at each step, from a hash of the step's key.

On a CPU, each call of `jax.random` is a loop of its own. A dozen of those take longer to compile
than a small network does, and longer to run. This hash is a few operations, which XLA fuses into
whatever uses them. It is good enough to guide a search, and is not meant for anything else.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# An odd number near 2³² divided by the golden ratio, which spreads a counter over all the bits.
_STRIDE = np.uint32(0x9E3779B9)


def _mixed(bits: Array) -> Array:
    """MurmurHash3's last step, in which each bit affects all the others."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


class Draws:
    """A stream of random numbers, for use within one traced step. Each call gives new ones.

    A key that serves for several steps needs another `turn` at each.
    """

    def __init__(self, key: Array, turn: Array | None = None) -> None:
        words = jax.random.key_data(key)
        if turn is not None:
            words = _mixed(words + turn.astype(jnp.uint32) * _STRIDE)
        self._start, self._flips, self._drawn = words[0], words[-1], 0

    def uniform_at(self, places: Array) -> Array:
        """Numbers between 0 and 1, equal where `places` are. Those lie below `places.size`."""
        counter = places.astype(jnp.uint32) + np.uint32(self._drawn % 2**32)
        self._drawn += places.size
        bits = _mixed((counter * _STRIDE + self._start) ^ self._flips)
        return ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23

    def uniform(self, *shape: int) -> Array:
        """Independent numbers between 0 and 1. None is either end."""
        return self.uniform_at(jnp.arange(math.prod(shape)).reshape(shape))

    def gumbel(self, *shape: int) -> Array:
        """Add these to logarithms of weights, and the largest sums are a sample by weight."""
        return -jnp.log(-jnp.log(self.uniform(*shape)))
