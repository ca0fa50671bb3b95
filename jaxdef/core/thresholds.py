"""Finding a threshold by bisection, where the usual algorithm sorts. XLA sorts slowly on a CPU."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

_HALVINGS = 16


def cut_to_budget(
    sizes_at: Callable[[Array], Array], highest: Array, budget: ArrayLike, prices: ArrayLike = 1.0
) -> Array:
    """The sizes at the threshold where they cost `budget`, or at 0 if they cost less than that.

    `sizes_at(threshold)` is a vector that falls as the threshold rises, and is all zero at
    `highest`. Its cost is the sum of `prices` times the sizes. The result blends the sizes at the
    two ends of the last interval, so it spends the budget exactly, and ties share what is left.
    """

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        fits = jnp.sum(prices * sizes_at(middle)) <= budget
        return jnp.where(fits, low, middle), jnp.where(fits, middle, high)

    more, less = map(sizes_at, jax.lax.fori_loop(0, _HALVINGS, halve, (0 * highest, highest)))
    left, gap = budget - jnp.sum(prices * less), jnp.sum(prices * (more - less))
    share = jnp.maximum(left, 0) / jnp.where(gap > 0, gap, 1)
    return jnp.where(left >= gap, more, less + share * (more - less))
