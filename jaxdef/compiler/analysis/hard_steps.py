"""Finds the models whose answers the compiler's small rounding errors could change.

A hard step is a discontinuous operation, such as `sign`, `round` or a comparison. Between two
layers it can turn a difference in the last bit into a large one. A binarised network is the worst
case: its sums are exact as written, and often exactly zero. Callers compare such a model's compiled
scores with its own before they search on the compiled form.
"""

import enum
from functools import partial
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxdef.compiler.analysis.cost import PRODUCTS, operations
from jaxdef.core.interpreter import bodies, interpret

_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne"}
_HARD_STEPS = {
    *("floor", "ceil", "round", "sign", "rem", *_COMPARISONS),
    *("argmax", "argmin", "top_k", "sort", "reduce_precision", "bitcast_convert_type"),
}


class _Progress(enum.IntEnum):
    """How much of the sequence "layer, hard step, layer" a value has passed through."""

    NOTHING = 0
    LAYER = 1
    HARD_STEP = 2
    SECOND_LAYER = 3


def _is_hard_step(equation: Any, comparisons: bool) -> bool:
    """A cast counts as one if it narrows the type, or turns floats into integers."""
    if equation.primitive.name in _COMPARISONS:
        return comparisons
    if equation.primitive.name != "convert_element_type":
        return equation.primitive.name in _HARD_STEPS
    before, after = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    return after.itemsize < before.itemsize or (before.kind == "f" and after.kind in "iu")


def _advance(comparisons: bool, equation: JaxprEqn, inputs: list[_Progress]) -> list[_Progress]:
    """The progress of an equation's results. A loop's or branch's body counts as one sequence."""
    progress = max(inputs, default=_Progress.NOTHING)
    nested = (x for body in bodies(equation) for x in operations(body))
    for step in (equation, *nested):
        is_layer = step.primitive.name in PRODUCTS
        if progress == _Progress.NOTHING and is_layer:
            progress = _Progress.LAYER
        elif progress == _Progress.LAYER and _is_hard_step(step, comparisons):
            progress = _Progress.HARD_STEP
        elif progress == _Progress.HARD_STEP and is_layer:
            progress = _Progress.SECOND_LAYER
    return [progress] * len(equation.outvars)


def has_hard_steps_between_layers(traced: ClosedJaxpr, comparisons: bool = True) -> bool:
    """Whether some result depends on a layer, then a hard step, and then another layer.

    If none does, the compiler's rounding errors stay small all the way to the scores. Without
    `comparisons`, those do not count: most belong to a continuous function, such as a leaky ReLU.
    """
    inputs = [_Progress.NOTHING] * len(traced.in_avals)
    results = interpret(traced, inputs, partial(_advance, comparisons), lambda _: _Progress.NOTHING)
    return _Progress.SECOND_LAYER in results
