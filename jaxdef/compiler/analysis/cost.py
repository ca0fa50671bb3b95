"""Walks a jaxpr, and estimates what it costs to run."""

import math
from collections.abc import Iterator
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from jaxdef.core.interpreter import bodies

PRODUCTS = "conv_general_dilated", "dot_general"
# Other operations are limited by memory. Each element of their results counts as this many flops.
_FLOPS_PER_ELEMENT = 4


def operations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation of a jaxpr, including those nested in calls, loops and branches."""
    for equation in jaxpr.eqns:
        yield equation
        for body in bodies(equation):
            yield from operations(body)


def _terms_per_output(product: Any) -> float:
    """How many multiplications go into each element of a convolution or a matrix product."""
    left, right = (variable.aval for variable in product.invars)
    numbers = product.params["dimension_numbers"]
    if product.primitive.name == "dot_general":
        (contracted, _), _ = numbers
        return math.prod(left.shape[axis] for axis in contracted)
    outputs = max(right.shape[numbers.rhs_spec[0]], 1)
    return right.size / outputs / math.prod(product.params["lhs_dilation"])


def _flops(equation: JaxprEqn) -> float:
    size = sum(getattr(variable.aval, "size", 0) for variable in equation.outvars)
    if equation.primitive.name in PRODUCTS:
        return size * (2 * _terms_per_output(equation))
    return size * _FLOPS_PER_ELEMENT


def estimate_flops(jaxpr: Jaxpr) -> float:
    """A rough measure of a jaxpr's running time, in flops. A loop's body is counted once."""
    return sum(map(_flops, operations(jaxpr)))
