"""Restores the gradient through the parts of a JAX model that `stop_gradient` cuts off.

A frozen backbone is often run that way. It still reacts to the image, so an attack that follows
only the remaining gradient flatters the model. The model's jaxpr is interpreted again, and each
`stop_gradient` on a value that depends on the image (a "cut") becomes the identity.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.interpreter import interpret, perform

_STRAIGHT_THROUGH = "straight_through"
# Detaching the result of one of these is deliberate, and is left alone: a softmax detaches a
# maximum, and the straight-through estimator `x + stop_gradient(step(x) - x)` a difference.
_DETACHED_ON_PURPOSE = {"reduce_max", "sub"}
# A maximum or a difference still counts as one after these operations.
_KEEP_ORIGIN = {"broadcast_in_dim", "reshape", "convert_element_type", "select_n", "max"}


def straight_through(value: Any) -> Any:
    """A `stop_gradient` that `Reattached` leaves alone, for a defense that supplies its own."""
    with jax.named_scope(_STRAIGHT_THROUGH):
        return jax.lax.stop_gradient(value)


class _Value(NamedTuple):
    """A value in the traced program, with what is known about its dependence on the image."""

    exact: Any = None
    """The value itself. It is None when the program is only inspected, and not run."""
    origin: str = ""
    """The name of the operation that made it. Empty unless it is a float that the image affects."""
    is_cut_off: bool = False
    """Whether a part of that dependence passes through a cut."""


def _is_cut(operation: JaxprEqn, inputs: list[_Value]) -> bool:
    """Whether this is a `stop_gradient` that should become the identity."""
    if operation.primitive.name != "stop_gradient" or not inputs[0].origin:
        return False
    is_marked = _STRAIGHT_THROUGH in str(operation.source_info.name_stack)
    return not is_marked and inputs[0].origin not in _DETACHED_ON_PURPOSE


def _inspect(operation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    """What is known about an operation's outputs, without computing them."""
    origins = [x.origin for x in inputs if x.origin]
    if not origins:
        return [_Value() for _ in operation.outvars]
    name = operation.primitive.name
    origin = origins[0] if name in _KEEP_ORIGIN and len(origins) == 1 else name
    is_cut_off = _is_cut(operation, inputs) or any(x.is_cut_off for x in inputs)
    types = (getattr(x.aval, "dtype", bool) for x in operation.outvars)
    floats = _Value(None, origin, is_cut_off)
    return [floats if jnp.issubdtype(x, jnp.inexact) else _Value() for x in types]


def _evaluate(operation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    """As `_inspect`, but also compute the outputs, passing through any cut."""
    arguments = [x.exact for x in inputs]
    outputs = arguments if _is_cut(operation, inputs) else perform(operation, arguments)
    return [x._replace(exact=y) for x, y in zip(_inspect(operation, inputs), outputs, strict=True)]


def has_detached_part(traced: ClosedJaxpr) -> bool:
    """Whether `Reattached` changes the gradient of the scores. The images are the last input."""
    inputs = [_Value()] * (len(traced.jaxpr.invars) - 1) + [_Value(origin="image")]
    _, scores, _ = interpret(traced, inputs, _inspect, _Value)
    return scores.is_cut_off


class Reattached(Defense):
    """Gives the same verdicts as `defense`, with gradients that flow through its cuts."""

    defense: Defense

    def __call__(self, key: Array, images: Array) -> Verdict:
        traced = jax.make_jaxpr(lambda defense, key, x: defense(key, x))(self.defense, key, images)
        given = [*map(_Value, jax.tree.leaves((self.defense, key))), _Value(images, "image")]
        return Verdict(*(x.exact for x in interpret(traced, given, _evaluate, _Value)))
