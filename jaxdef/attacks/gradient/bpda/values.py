"""An array of a traced program, with what is needed to give it a surrogate derivative.

Integers and booleans have no derivative in JAX, so each one that depends on the image travels with
a float stand-in (`Value.smooth`). The stand-in's derivative is attached again where the integer
becomes a float.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.core.straight_through import with_gradient_of

REARRANGEMENTS = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose"),
    *("slice", "concatenate", "stack", "rev", "pad"),
}


def is_float(array: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jnp.floating)


class Choice(NamedTuple):
    """A smooth form of integers that were chosen by their scores, as an argmax's are."""

    weights: Array
    """The integers' shape with one more axis: the softmax weight of each candidate."""
    candidates: Array | None = None
    """The integer that each candidate stands for; None for 0, 1, 2 and so on."""

    def integers(self) -> Array:
        return jnp.arange(self.weights.shape[-1]) if self.candidates is None else self.candidates


def _flag(default: Any = False) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Value:
    """An array and its stand-ins. It is a pytree, so that it can pass through loops."""

    exact: Any
    smooth: Any = None
    """For integers and booleans: floats that carry their derivative."""
    choice: Choice | None = None
    from_image: bool = _flag()
    """Whether it depends on the image."""
    softened: bool = _flag()
    """Whether its derivative has passed through a surrogate."""
    customised: bool = _flag()
    """Whether its derivative has passed through a custom one, which `custom` may replace."""
    extreme: int = _flag(0)
    """1 if it is the maximum of an array, and -1 if it is the minimum."""
    is_mask: bool = _flag()
    """Whether it is the result of a comparison, perhaps reshaped or cast to another type."""
    never: bool = _flag()
    """Whether it is a condition that is known to be false."""

    def replace(self, **changes: Any) -> "Value":
        return dataclasses.replace(self, **changes)

    def as_float(self) -> Array:
        """The exact value as floats, with the stand-in's derivative if there is one."""
        exact = jnp.asarray(self.exact, jnp.float32)
        return exact if self.smooth is None else with_gradient_of(exact, self.smooth)


Run = Callable[[Any, Sequence[Value]], list[Value]]
"""Runs a jaxpr on values, with surrogate derivatives."""


def soften(exact: Array, smooth: Array) -> Value:
    """Attach `smooth`'s derivative to a float, or keep it beside an integer for later."""
    if is_float(exact):
        return Value(with_gradient_of(exact, smooth), from_image=True, softened=True)
    return Value(exact, jnp.broadcast_to(smooth, jnp.shape(exact)), from_image=True)


def derived(exact: Array, inputs: Sequence[Value]) -> Value:
    """The output of an operation that keeps its own derivative."""
    return Value(
        exact,
        from_image=any(x.from_image for x in inputs),
        softened=is_float(exact) and any(x.softened for x in inputs),
        customised=is_float(exact) and any(x.customised for x in inputs),
    )
