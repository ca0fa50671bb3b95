"""Finds the models whose answers the compiler's small rounding errors could change.

A hard step is a discontinuous operation, such as `sign`, `round` or a comparison. Between two
layers it can turn a difference in the last bit into a large one. A binarised network is the worst
case: its sums are exact as written, and often exactly zero. Callers compare such a model's compiled
scores with its own before they search on the compiled form.

A comparison that only chooses between two branches which meet, as in a leaky ReLU or a clamp, is
not a hard step.
"""

import enum
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxdef.compiler.analysis.cost import PRODUCTS, operations
from jaxdef.core.interpreter import bodies, interpret

_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne"}
_HARD_STEPS = {
    *("floor", "ceil", "round", "sign", "rem", *_COMPARISONS),
    *("argmax", "argmin", "top_k", "sort", "reduce_precision", "bitcast_convert_type"),
}

# The operations through which a branch is followed, and how many of them in a row.
_ARITHMETIC: dict[str, Any] = {
    **dict.fromkeys(("broadcast_in_dim", "convert_element_type"), np.positive),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"neg": np.negative, "exp": np.exp, "expm1": np.expm1},
    **{"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "le": np.less_equal},
    "select_n": lambda index, *branches: branches[int(index)],
}
_DEPTH = 8


class _Progress(enum.IntEnum):
    """How much of the sequence "layer, hard step, layer" a value has passed through."""

    NOTHING = 0
    LAYER = 1
    HARD_STEP = 2
    SECOND_LAYER = 3


class _Value(NamedTuple):
    """An array in the trace, and how it was computed."""

    progress: _Progress = _Progress.NOTHING
    operation: str = ""
    inputs: tuple["_Value", ...] = ()
    number: float = np.nan
    """Its value, if it is a scalar constant."""


def _constant(array: Any) -> _Value:
    is_scalar = not isinstance(array, jax.Array) and np.ndim(array) == 0  # It may be a tracer.
    is_real = is_scalar and np.asarray(array).dtype.kind in "fiu"
    return _Value(number=float(np.asarray(array)) if is_real else np.nan)


def _number(value: _Value, x: _Value | None, at: float, depth: int = _DEPTH) -> float:
    """What `value` holds wherever `x` holds the number `at`; NaN if that is not known."""
    if value is x:
        return at
    if not depth or value.operation not in _ARITHMETIC:
        return value.number
    numbers = [_number(each, x, at, depth - 1) for each in value.inputs]
    has_weight = any(each.progress == _Progress.NOTHING for each in value.inputs)
    if value.operation == "mul" and has_weight and 0 in numbers:  # As with a learned slope.
        return 0
    if np.isnan(numbers).any():
        return np.nan
    with np.errstate(all="ignore"):
        return float(_ARITHMETIC[value.operation](*numbers))


def _branches_meet(choice: _Value) -> bool:
    """Whether a `select_n` compares an array with a bound, at which its branches are equal."""
    condition, *branches = choice.inputs
    if condition.operation not in _COMPARISONS:
        return False
    for x, bound in (condition.inputs, condition.inputs[::-1]):
        first, *others = (_number(branch, x, _number(bound, None, 0)) for branch in branches)
        if all(other == first for other in others):
            return True
    return False


def _is_hard_step(equation: Any, comparisons: bool) -> bool:
    """A cast counts as one if it narrows the type, or turns floats into integers."""
    if equation.primitive.name in _COMPARISONS:
        return comparisons
    if equation.primitive.name != "convert_element_type":
        return equation.primitive.name in _HARD_STEPS
    before, after = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    return after.itemsize < before.itemsize or (before.kind == "f" and after.kind in "iu")


def _advance(comparisons: bool, equation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    """An equation's results. A loop's or branch's body counts as one sequence."""
    result = _Value(operation=equation.primitive.name, inputs=tuple(inputs))
    if result.operation == "select_n" and _branches_meet(result):
        inputs = [*inputs[0].inputs, *inputs[1:]]  # Pass over the comparison.
    progress = max((x.progress for x in inputs), default=_Progress.NOTHING)
    nested = (x for body in bodies(equation) for x in operations(body))
    for step in (equation, *nested):
        is_layer = step.primitive.name in PRODUCTS
        if progress == _Progress.NOTHING and is_layer:
            progress = _Progress.LAYER
        elif progress == _Progress.LAYER and _is_hard_step(step, comparisons):
            progress = _Progress.HARD_STEP
        elif progress == _Progress.HARD_STEP and is_layer:
            progress = _Progress.SECOND_LAYER
    return [result._replace(progress=progress) for _ in equation.outvars]


def has_hard_steps_between_layers(traced: ClosedJaxpr, comparisons: bool = True) -> bool:
    """Whether some result depends on a layer, then a hard step, and then another layer.

    If none does, the compiler's rounding errors stay small all the way to the scores. Without
    `comparisons`, none of those counts: most belong to a continuous function, such as softplus.
    """
    inputs = [_Value() for _ in traced.in_avals]
    results = interpret(traced, inputs, partial(_advance, comparisons), _constant)
    return any(x.progress == _Progress.SECOND_LAYER for x in results)
