"""What a traced program costs."""

import math
from collections.abc import Iterator
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from jaxdef.core.rewrite import bodies

PRODUCTS = "conv_general_dilated", "dot_general"
# What an element of any other operation's result counts as.
_OTHER = 4


def operations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All of them, however deeply they lie in calls and loops."""
    for operation in jaxpr.eqns:
        yield operation
        for inner in bodies(operation):
            yield from operations(inner)


def _depth(operation: Any) -> float:
    """The products that are summed into each output."""
    left, right = (variable.aval for variable in operation.invars)
    numbers = operation.params["dimension_numbers"]
    if operation.primitive.name == "dot_general":
        return math.prod(left.shape[axis] for axis in numbers[0][0])
    outputs = max(right.shape[numbers.rhs_spec[0]], 1)
    return right.size / outputs / math.prod(operation.params["lhs_dilation"])


def _cost(operation: Any) -> float:
    size = sum(getattr(variable.aval, "size", 0) for variable in operation.outvars)
    return size * (2 * _depth(operation) if operation.primitive.name in PRODUCTS else _OTHER)


def estimate_flops(jaxpr: Jaxpr) -> float:
    """A rough measure of its time, in operations of a matrix product. A loop counts once."""
    return sum(map(_cost, operations(jaxpr)))
