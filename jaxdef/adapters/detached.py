"""Gradients through the parts of a model that `no_grad`, `detach` or `stop_gradient` cut off.

A frozen backbone is often run that way. It still reacts to the image, so an attack that follows
only the remaining gradient flatters the model.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.rewrite import interpret, perform

_STRAIGHT_THROUGH = "straight_through"
# A softmax detaches a maximum, and `x + (step(x) - x).detach()` a difference. Both are meant.
_DETACHED_ON_PURPOSE = {"reduce_max", "sub"}
# After these, a maximum or a difference still counts as one.
_WRAPPERS = {"broadcast_in_dim", "reshape", "convert_element_type", "select_n", "max"}


def straight_through(value: Any) -> Any:
    """`stop_gradient`, for a defense that supplies a better gradient in its place."""
    with jax.named_scope(_STRAIGHT_THROUGH):
        return jax.lax.stop_gradient(value)


class _Value(NamedTuple):
    exact: Any = None
    """None while the program is only inspected."""
    origin: str = ""
    """The operation that made it, if it is a float that depends on the image."""
    is_cut_off: bool = False
    """Whether a part of that dependence passes through a cut."""


def _is_cut(operation: JaxprEqn, inputs: list[_Value]) -> bool:
    if operation.primitive.name != "stop_gradient" or not inputs[0].origin:
        return False
    is_marked = _STRAIGHT_THROUGH in str(operation.source_info.name_stack)
    return not is_marked and inputs[0].origin not in _DETACHED_ON_PURPOSE


def _inspect(operation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    origins = [x.origin for x in inputs if x.origin]
    if not origins:
        return [_Value() for _ in operation.outvars]
    name = operation.primitive.name
    origin = origins[0] if name in _WRAPPERS and len(origins) == 1 else name
    is_cut_off = _is_cut(operation, inputs) or any(x.is_cut_off for x in inputs)
    types = (getattr(x.aval, "dtype", bool) for x in operation.outvars)
    floats = _Value(None, origin, is_cut_off)
    return [floats if jnp.issubdtype(x, jnp.inexact) else _Value() for x in types]


def _evaluate(operation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    arguments = [x.exact for x in inputs]
    outputs = arguments if _is_cut(operation, inputs) else perform(operation, arguments)
    return [x._replace(exact=y) for x, y in zip(_inspect(operation, inputs), outputs, strict=True)]


def has_detached_part(traced: ClosedJaxpr) -> bool:
    """Whether `Reattached` changes the gradient of the scores. The images are the last input."""
    inputs = [_Value()] * (len(traced.jaxpr.invars) - 1) + [_Value(origin="image")]
    _, scores, _ = interpret(traced, inputs, _inspect, _Value)
    return scores.is_cut_off


class Reattached(Defense):
    """The defense's own answers, with gradients through its cuts."""

    defense: Defense

    def __call__(self, key: Array, images: Array) -> Verdict:
        traced = jax.make_jaxpr(lambda defense, key, x: defense(key, x))(self.defense, key, images)
        given = [*map(_Value, jax.tree.leaves((self.defense, key))), _Value(images, "image")]
        return Verdict(*(x.exact for x in interpret(traced, given, _evaluate, _Value)))
