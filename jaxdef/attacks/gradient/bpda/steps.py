"""Surrogate derivatives for rounding, comparisons, arithmetic on integers, and callbacks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxdef.attacks.gradient.bpda.values import REARRANGEMENTS, Value, is_float, soften
from jaxdef.core.interpreter import perform

_ROUNDINGS = {"round", "floor", "ceil", "sign"}
_COMPARISON_SIGNS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_INDEXINGS = {"gather", "dynamic_slice"}
_ARITHMETIC = {
    *("add", "sub", "mul", "div", "neg", "abs", "max", "min", "clamp", "sort", "cumsum"),
    *(f"reduce_{window}{x}" for window in ("", "window_") for x in ("sum", "max", "min")),
}
_PRODUCTS = {"dot_general", "conv_general_dilated"}
_EXTREMES = {"reduce_max": 1, "reduce_min": -1}


def _is_lookup(gather: JaxprEqn) -> bool:
    """Whether a gather reads single entries of a one-dimensional table."""
    return (
        gather.params["slice_sizes"] == (1,) and not gather.params["dimension_numbers"].offset_dims
    )


def smooth_step(operation: JaxprEqn, inputs: list[Value]) -> Any:
    """Floats whose derivative stands in for that of the operation's output, if it needs any."""
    name, first = operation.primitive.name, inputs[0]
    floats = is_float(first.exact)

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
    if name == "eq" and floats and bool(first.extreme) != bool(inputs[1].extreme):
        # `scores == scores.max()`, which is another way to write a one-hot.
        return (inputs[1].extreme - first.extreme) * (first.as_float() - inputs[1].as_float())
    if (
        name == "select_n"
        and len(inputs) == 3
        and not (inputs[1].from_image or inputs[2].from_image)
    ):
        # A choice between two constants, such as `where(x < 0.5, 0, 1)`.
        low, high = (x.as_float() for x in inputs[1:])
        # A mask such as `where(x < 0.5, -inf, 0)` has no slope. Its infinity would make all NaN.
        slope = jnp.where(jnp.isfinite(high - low), high - low, 0)
        return None if first.smooth is None else first.smooth * slope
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
    if name in REARRANGEMENTS | _ARITHMETIC:
        return perform(operation, [x.as_float() for x in inputs])[0]
    if name in _PRODUCTS:  # As in a quantised layer.
        return perform(operation, [x.as_float() for x in inputs], preferred_element_type=None)[0]
    if name == "eq" and first.from_image != inputs[1].from_image:
        # A one-hot code of levels gets its central difference.
        level, code = (x.as_float() for x in (inputs if first.from_image else inputs[::-1]))
        return level * ((code == level + 1) / 2 - (code == level - 1) / 2)
    if name.startswith("shift_"):
        return first.as_float() * 2 ** (inputs[1].as_float() * (1 if name == "shift_left" else -1))
    # A fixed bit mask, as in `x & 0xF0`, is one more kind of rounding.
    return first.smooth if name == "and" and not inputs[1].from_image else None


def is_mask(operation: JaxprEqn, inputs: list[Value]) -> bool:
    """The `Value.is_mask` of the operation's output.

    A comparison with a whole array of draws, as in `uniform(key, p.shape) < p`, does not count. Its
    surrogate derivative makes the mean over draws right.
    """
    name = operation.primitive.name
    if name in _COMPARISON_SIGNS:
        shape = operation.outvars[0].aval.shape  # type: ignore[attr-defined]
        return all(x.from_image or jnp.shape(x.exact) != shape for x in inputs)
    return name in ("convert_element_type", "reshape") and inputs[0].is_mask


def with_masks_fixed(operation: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """The inputs, with no derivative for a mask that only chooses, as in `x * (x > 0)`."""
    if operation.primitive.name != "mul" or inputs[0].is_mask == inputs[1].is_mask:
        return inputs
    same_shape = jnp.shape(inputs[0].exact) == jnp.shape(inputs[1].exact)
    if not (same_shape and all(x.from_image and is_float(x.exact) for x in inputs)):
        return inputs
    return [Value(jax.lax.stop_gradient(x.exact)) if x.is_mask else x for x in inputs]


def through_callback(operation: JaxprEqn, inputs: list[Value]) -> list[Value] | None:
    """Treat a host callback as the identity, if its one output has the shape of an input."""
    shapes = [name.aval.shape for name in operation.outvars]  # type: ignore[attr-defined]
    source = next((x for x in inputs if x.from_image and [jnp.shape(x.exact)] == shapes), None)
    if source is None:
        return None
    (exact,) = perform(operation, [jax.lax.stop_gradient(x.exact) for x in inputs])
    return [soften(exact, source.as_float())]


def extreme_of(operation: JaxprEqn, inputs: list[Value]) -> int:
    """The `Value.extreme` of the operation's output."""
    name = operation.primitive.name
    if name in ("broadcast_in_dim", "reshape", "stop_gradient"):
        return inputs[0].extreme
    return _EXTREMES.get(name, 0)
