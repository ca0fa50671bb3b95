"""Smooth derivatives for a defense's ReLUs, with its values unchanged. `Anneal` uses them.

A ReLU that is off has no gradient, however little would switch it on. Here its slope at z is ½ +
½·z / √(z² + w²), where the width w is a share of the layer's root mean square. ReLUs are found by
their pattern in the traced program, so the model needs no change.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.interpreter import interpret, perform
from jaxdef.core.threats import TINY

_RECTIFIERS = {"relu", "relu6"}


class Softness(NamedTuple):
    """The widths w for two kinds of unit, as shares of the layer's root mean square."""

    helping: Array
    """For a unit whose output raises the loss. Switching it on would help the attack."""
    hindering: Array
    """For the others. The optimum often lies on their kinks, so they are smoothed less."""


@jax.custom_vjp
def _rectify(exact: Array, z: Array, below: Array, softness: Softness) -> Array:
    """Returns `exact`, which is `where(z > 0, z, below)`, with the smooth derivative."""
    return exact


def _forward(exact: Array, z: Array, below: Array, softness: Softness) -> tuple[Array, Any]:
    return exact, (z, softness)


def _backward(saved: tuple[Array, Softness], cotangent: Array) -> tuple[Any, ...]:
    z, softness = saved
    wide = z.astype(jnp.float32)
    width = jnp.where(cotangent > 0, *softness) ** 2 * jnp.mean(wide * wide)
    slope = (0.5 + 0.5 * wide * jax.lax.rsqrt(wide * wide + width + TINY)).astype(z.dtype)
    return None, cotangent * slope, cotangent * (1 - slope), None


_rectify.defvjp(_forward, _backward)


class _Value(NamedTuple):
    """An array of the traced program, with what is needed to recognise a ReLU."""

    array: Any
    zero: bool = False
    """Whether it is a constant 0."""
    sign_of: Any = None
    """If it is the comparison `z > 0`, then z."""
    factors: tuple[Any, ...] = ()
    """If it is a product, as a leaky ReLU's `a * z` is, then its factors."""


def _constant(array: Any) -> _Value:
    """Wrap a constant of the program, noting whether it is a literal zero."""
    known = not isinstance(array, jax.core.Tracer) and np.ndim(array) == 0
    return _Value(array, known and not isinstance(array, Array) and bool(array == 0))


def _is_rectifier(operation: JaxprEqn) -> bool:
    """Whether a `custom_jvp` call is JAX's own ReLU, whose fixed derivative must be bypassed."""
    body = operation.params.get("call_jaxpr")
    return body is not None and body.jaxpr.debug_info.func_name in _RECTIFIERS


def _branches(name: str, inputs: list[_Value]) -> tuple[Any, Any] | None:
    """Match `max(z, 0)` or `where(z > 0, z, a * z)`.

    Returns z and the output below zero, with None for a plain 0; or None if it does not match.
    """
    if name == "max" and inputs[0].zero != inputs[1].zero:
        z = inputs[1] if inputs[0].zero else inputs[0]
        return z.array, None
    if name == "select_n" and len(inputs) == 3:
        condition, below, z = inputs
        if z.array is not condition.sign_of:
            return None
        if below.zero:
            return z.array, None
        if any(factor is z.array for factor in below.factors):
            return z.array, below.array
    return None


class SoftReLUs(Defense):
    """A defense with the same answers, and smooth derivatives at its ReLUs."""

    defense: Defense
    softness: Softness

    def _run_operation(self, operation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        """Compute one operation, and replace its derivative if it completes a ReLU."""
        name, arrays = operation.primitive.name, [x.array for x in inputs]
        if name == "custom_jvp_call" and _is_rectifier(operation):
            return interpret(operation.params["call_jaxpr"], inputs, self._run_operation, _constant)
        outputs = perform(operation, arrays)
        if name in ("convert_element_type", "broadcast_in_dim"):
            return [_Value(outputs[0], inputs[0].zero)]
        if name in ("gt", "ge") and inputs[1].zero:
            return [_Value(outputs[0], sign_of=arrays[0])]
        if name == "mul":
            return [_Value(outputs[0], factors=tuple(arrays))]
        branches = _branches(name, inputs)
        if branches is None:
            return [*map(_Value, outputs)]
        z, below = branches
        exact = outputs[0]
        if not jnp.issubdtype(exact.dtype, jnp.floating) or jnp.shape(z) != exact.shape:
            return [_Value(exact)]
        below = jnp.zeros_like(exact) if below is None else below
        return [_Value(_rectify(jax.lax.stop_gradient(exact), z, below, self.softness))]

    def __call__(self, key: Array, images: Array) -> Verdict:
        arguments = self.defense, key, images
        program, shapes = jax.make_jaxpr(type(self.defense).__call__, return_shape=True)(*arguments)
        values = interpret(
            program, [*map(_Value, jax.tree.leaves(arguments))], self._run_operation, _constant
        )
        return jax.tree.unflatten(jax.tree.structure(shapes), [x.array for x in values])
