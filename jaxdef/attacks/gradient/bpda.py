"""Surrogate gradients for a defense's hard steps (BPDA; Athalye et al., 2018).

The defense is traced, and its program is run again with the same values but these derivatives:

    rounding, signs, casts to integers, callbacks that keep the shape    the identity
    a comparison that becomes a number                                   that of the difference
    a look-up in a fixed table of levels                                 the table's mean slope
    an argmax that becomes one-hot, as in a vote                         a softmax's

Integers and booleans have no derivative in JAX, so each one that depends on the image travels
with a float stand-in (`_Value.smooth`). The stand-in's derivative is attached again where the
integer becomes a float.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxdef.core.defense import Defense
from jaxdef.core.interpreter import interpret, perform
from jaxdef.core.threats import TINY

_ROUNDINGS = {"round", "floor", "ceil", "sign"}
_COMPARISON_SIGNS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_REARRANGEMENTS = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose"),
    *("slice", "concatenate", "stack", "rev", "pad"),
}
_INDEXINGS = {"gather", "dynamic_slice"}
_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "max", "min", "clamp", "reduce_sum"}


class _Value(NamedTuple):
    """An array of the traced program, with what is needed to give it a surrogate derivative."""

    exact: Any
    from_image: bool = False
    """Whether it depends on the image."""
    softened: bool = False
    """Whether its derivative has passed through a surrogate."""
    smooth: Any = None
    """For integers and booleans: floats that carry their derivative."""
    softmax: Any = None
    """For the result of an argmax: the softmax of its scores, along a last axis."""

    def as_float(self) -> Array:
        """The exact value as floats, with the stand-in's derivative if there is one."""
        exact = jnp.asarray(self.exact, jnp.float32)
        return exact if self.smooth is None else with_gradient_of(exact, self.smooth)


@jax.custom_jvp
def with_gradient_of(exact: Array, smooth: Array) -> Array:
    """The value of `exact`, with the derivative of `smooth`: a straight-through estimator."""
    return exact


@with_gradient_of.defjvp
def _tangent(values: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    exact = values[0]
    return exact, jnp.broadcast_to(tangents[1], exact.shape).astype(exact.dtype)


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jnp.floating)


def _is_lookup(gather: JaxprEqn) -> bool:
    """Whether a gather reads single entries of a one-dimensional table."""
    return (
        gather.params["slice_sizes"] == (1,) and not gather.params["dimension_numbers"].offset_dims
    )


def _smooth(operation: JaxprEqn, inputs: list[_Value]) -> Any:
    """Floats whose derivative stands in for that of the operation's output, if it needs any."""
    name, first = operation.primitive.name, inputs[0]
    floats = _is_float(first.exact)

    # Hard steps, where a stand-in begins.
    if floats and name in _ROUNDINGS:
        return first.exact
    if floats and name == "rem":  # So that x − x % step has the identity's.
        return jnp.zeros(())
    if name in _COMPARISON_SIGNS and (floats or any(x.smooth is not None for x in inputs)):
        return _COMPARISON_SIGNS[name] * (first.as_float() - inputs[1].as_float())
    if name == "convert_element_type":
        leaves_floats = floats and jnp.issubdtype(operation.params["new_dtype"], jnp.integer)
        return first.exact if leaves_floats else first.smooth
    chosen = [x for x in inputs if x.softmax is not None]
    if name == "eq" and len(chosen) == 1:  # `argmax == class`, as in a one-hot.
        other, softmax = next(x for x in inputs if x.softmax is None), chosen[0].softmax
        return (softmax * jax.nn.one_hot(other.exact, softmax.shape[-1])).sum(-1)
    if (
        name == "select_n"
        and len(inputs) == 3
        and not (inputs[1].from_image or inputs[2].from_image)
    ):
        # A choice between two constants, such as `where(x < 0.5, 0, 1)`.
        low, high = (x.as_float() for x in inputs[1:])
        return None if first.smooth is None else first.smooth * (high - low)
    if name == "select_n" and any(x.smooth is not None for x in inputs[1:]):
        return perform(operation, [first.exact, *(x.as_float() for x in inputs[1:])])[0]

    # Operations on integers and booleans, which pass their inputs' stand-ins on.
    if all(x.smooth is None for x in inputs):
        return None
    if name == "gather" and not first.from_image and _is_lookup(operation):
        table = first.as_float()
        return inputs[1].as_float()[..., 0] * (table[-1] - table[0]) / max(len(table) - 1, 1)
    if name in _INDEXINGS and first.smooth is not None:
        return perform(operation, [first.as_float(), *(x.exact for x in inputs[1:])])[0]
    if name == "not":
        return -first.smooth
    if name in ("and", "or") and jnp.result_type(first.exact) == jnp.bool_:
        left, right = (x.as_float() for x in inputs)
        return left * right if name == "and" else left + right - left * right
    if name in _REARRANGEMENTS | _ARITHMETIC:
        return perform(operation, [x.as_float() for x in inputs])[0]
    if name.startswith("shift_"):
        return first.as_float() * 2 ** (inputs[1].as_float() * (1 if name == "shift_left" else -1))
    # A fixed bit mask, as in `x & 0xF0`, is one more kind of rounding.
    return first.smooth if name == "and" and not inputs[1].from_image else None


def _softmax(operation: JaxprEqn, inputs: list[_Value]) -> Any:
    """The softmax that stands in for an argmax, carried through reshapes and casts."""
    name, first = operation.primitive.name, inputs[0]
    if name == "argmax" and _is_float(first.exact):
        scores = jnp.moveaxis(first.exact, operation.params["axes"][0], -1)
        # Divide by the scores' spread, so that even a confident model's softmax keeps a slope.
        spread = jax.lax.stop_gradient(scores.std(-1, keepdims=True))
        return jax.nn.softmax(scores / (spread + TINY))
    if any(x.softmax is None for x in inputs):
        return None
    if name in _REARRANGEMENTS and len({x.softmax.shape[-1] for x in inputs}) == 1:
        return jax.vmap(lambda *x: perform(operation, x)[0], -1, -1)(*(x.softmax for x in inputs))
    return first.softmax if name == "convert_element_type" else None


def _through_callback(operation: JaxprEqn, inputs: list[_Value]) -> list[_Value] | None:
    """Treat a host callback as the identity, if its one output has the shape of an input."""
    shapes = [name.aval.shape for name in operation.outvars]  # type: ignore[attr-defined]
    source = next((x for x in inputs if x.from_image and [jnp.shape(x.exact)] == shapes), None)
    if source is None:
        return None
    (exact,) = perform(operation, [jax.lax.stop_gradient(x.exact) for x in inputs])
    return [_soften(exact, source.as_float())]


def _soften(exact: Array, smooth: Array) -> _Value:
    """Attach `smooth`'s derivative to a float, or keep it beside an integer for later."""
    if _is_float(exact):
        return _Value(with_gradient_of(exact, smooth), from_image=True, softened=True)
    return _Value(exact, from_image=True, smooth=jnp.broadcast_to(smooth, jnp.shape(exact)))


def _run_operation(operation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    """Compute one operation's exact outputs, and give them surrogate derivatives if needed."""
    name = operation.primitive.name
    if name == "pure_callback":
        bridged = _through_callback(operation, inputs)
        if bridged is not None:
            return bridged
    outputs = perform(operation, [x.exact for x in inputs])
    if name == "stop_gradient" or not any(x.from_image for x in inputs):
        return [_Value(exact) for exact in outputs]
    if name == "split" and inputs[0].smooth is not None:
        return [*map(_soften, outputs, perform(operation, [inputs[0].as_float()]))]
    smooth = _smooth(operation, inputs) if len(outputs) == 1 else None
    if smooth is not None:
        return [_soften(outputs[0], smooth)]
    softened, softmax = any(x.softened for x in inputs), _softmax(operation, inputs)
    return [
        _Value(exact, from_image=True, softened=softened and _is_float(exact), softmax=softmax)
        for exact in outputs
    ]


def _trace(function: Any, key: Array, images: Array) -> tuple[list[_Value], Any]:
    """Run `function` with surrogate derivatives. Returns its output's leaves and structure."""
    call = jax.make_jaxpr(type(function).__call__, return_shape=True)
    program, shapes = call(function, key, images)
    given = [*map(_Value, jax.tree.leaves((function, key))), _Value(images, from_image=True)]
    return interpret(program, given, _run_operation, _Value), jax.tree.structure(shapes)


def with_surrogate_gradients(function: Any, key: Array, images: Array) -> Any:
    """A defense's or detector's own answer, with the derivatives in this module's table."""
    values, structure = _trace(function, key, images)
    return structure.unflatten(value.exact for value in values)


def has_hard_steps(defense: Defense, image_shape: tuple[int, ...]) -> bool:
    """Whether surrogate gradients would differ from the true ones."""
    found: list[bool] = []

    def look(defense: Defense, images: Array) -> None:
        found.extend(value.softened for value in _trace(defense, jax.random.key(0), images)[0])

    jax.eval_shape(look, defense, jax.ShapeDtypeStruct((1, *image_shape), jnp.float32))
    return any(found)
