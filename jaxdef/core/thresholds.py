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

    def halve(bounds: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, halvings = bounds
        middle = (low + high) / 2
        fits = jnp.sum(prices * sizes_at(middle)) <= budget
        return jnp.where(fits, low, middle), jnp.where(fits, middle, high), halvings + 1

    # The compiler's kernels can run a `while_loop`, but not the scan that `fori_loop` makes.
    highest = jax.lax.stop_gradient(highest)
    start = 0 * highest, highest, jnp.array(0)
    more, less = map(sizes_at, jax.lax.while_loop(lambda x: x[2] < _HALVINGS, halve, start)[:2])
    left, gap = budget - jnp.sum(prices * less), jnp.sum(prices * (more - less))
    share = jnp.maximum(left, 0) / jnp.where(gap > 0, gap, 1)
    return jnp.where(left >= gap, more, less + share * (more - less))
