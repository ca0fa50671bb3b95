"""A `while_loop` with a reverse derivative, in memory that does not grow with its steps.

The forward pass only counts the steps. The backward pass runs the loop again to keep a fixed number
of evenly spaced states, and recomputes each step's input from the nearest one before it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdef.attacks.gradient.bpda.values import is_float

# A loop of n steps costs about n² / (2 · _KEPT_STATES) more steps in the backward pass.
_KEPT_STATES = 32

Step = Callable[[Any, Any], Any]


def _floats(tree: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_float(leaf)]


def _with_floats(tree: Any, floats: list[Array], keep_others: bool = True) -> Any:
    """The tree with these as its float leaves. Its other leaves stay, or become None."""
    remaining = iter(floats)
    return jax.tree.map(
        lambda leaf: next(remaining) if is_float(leaf) else leaf if keep_others else None, tree
    )


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def reversible_while(goes_on: Step, step: Step, constants: Any, state: Any) -> Any:
    """Repeat `state = step(constants, state)` while `goes_on(constants, state)`."""
    return lax.while_loop(partial(goes_on, constants), partial(step, constants), state)


def _forward(goes_on: Step, step: Step, constants: Any, start: Any) -> tuple[Any, Any]:
    count, end = lax.while_loop(
        lambda counted: goes_on(constants, counted[1]),
        lambda counted: (counted[0] + 1, step(constants, counted[1])),
        (jnp.int32(0), start),
    )
    return end, (constants, start, count)


def _backward(goes_on: Step, step: Step, saved: Any, cotangent: Any) -> tuple[Any, Any]:
    constants, start, count = saved
    stride = -(-count // _KEPT_STATES)
    lengths = jnp.clip(count - stride * jnp.arange(_KEPT_STATES, dtype=count.dtype), 0, stride)

    def advance(state: Any, steps: Array) -> Any:
        return lax.fori_loop(0, steps, lambda _, x: step(constants, x), state)

    def undo_step(state: Any, cotangents: Any) -> Any:
        def on_floats(of_constants: list[Array], of_state: list[Array]) -> list[Array]:
            given = _with_floats(constants, of_constants), _with_floats(state, of_state)
            return _floats(step(*given))

        total, later = cotangents
        added, earlier = jax.vjp(on_floats, _floats(constants), _floats(state))[1](later)
        return jax.tree.map(jnp.add, total, added), earlier

    def undo_stretch(cotangents: Any, stretch: tuple[Any, Array]) -> tuple[Any, None]:
        first, length = stretch
        return lax.fori_loop(
            0, length, lambda i, x: undo_step(advance(first, length - 1 - i), x), cotangents
        ), None

    _, kept = lax.scan(lambda state, length: (advance(state, length), state), start, lengths)
    last = [*map(jnp.zeros_like, _floats(constants))], _floats(cotangent)
    (of_constants, of_start), _ = lax.scan(undo_stretch, last, (kept, lengths), reverse=True)
    return (
        _with_floats(constants, of_constants, keep_others=False),
        _with_floats(start, of_start, keep_others=False),
    )


reversible_while.defvjp(_forward, _backward)
