"""Models that rounding changes: a binarised network's sums are exact, and often exactly zero."""

import enum
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxdef.compiler.cost import PRODUCTS, operations
from jaxdef.core.rewrite import bodies, interpret

_HARD = {"floor", "ceil", "round", "sign", "rem", "gt", "ge", "lt", "le", "eq", "ne"}
_HARD |= {"argmax", "argmin", "top_k", "sort", "reduce_precision", "bitcast_convert_type"}


class _Behind(enum.IntEnum):
    """How much of a layer, a hard step and another layer, in order, a value has passed."""

    NOTHING = 0
    LAYER = 1
    STEP = 2
    SECOND_LAYER = 3


def _is_hard(operation: Any) -> bool:
    if operation.primitive.name != "convert_element_type":
        return operation.primitive.name in _HARD
    before, after = (x[0].aval.dtype for x in (operation.invars, operation.outvars))
    return after.itemsize < before.itemsize or (before.kind == "f" and after.kind in "iu")


def _follow(operation: JaxprEqn, inputs: list[_Behind]) -> list[_Behind]:
    behind = max(inputs, default=_Behind.NOTHING)
    inner = (x for jaxpr in bodies(operation) for x in operations(jaxpr))
    for x in (operation, *inner):
        if x.primitive.name in PRODUCTS:
            behind = _Behind(behind | _Behind.LAYER)
        elif behind == _Behind.LAYER and _is_hard(x):
            behind = _Behind.STEP
    return [behind] * len(operation.outvars)


def has_hard_steps_between_layers(traced: ClosedJaxpr) -> bool:
    """If not, a rewrite's rounding errors stay small all the way to the scores."""
    inputs = [_Behind.NOTHING] * len(traced.in_avals)
    return _Behind.SECOND_LAYER in interpret(traced, inputs, _follow, lambda _: _Behind.NOTHING)
