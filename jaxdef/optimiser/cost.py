"""What a traced program's convolutions and matrix products cost."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

PRODUCTS = "conv_general_dilated", "dot_general"
_FEW_WEIGHTS = 100_000


def operations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All of them, however deeply they lie in calls and loops."""
    for operation in jaxpr.eqns:
        yield operation
        for inner in jaxprs_in_params(operation.params):
            yield from operations(inner)


def _depth(operation: Any) -> float:
    """The products that are summed into each output."""
    left, right = (variable.aval for variable in operation.invars)
    numbers = operation.params["dimension_numbers"]
    if operation.primitive.name == "dot_general":
        return math.prod(left.shape[axis] for axis in numbers[0][0])
    outputs = max(right.shape[numbers.rhs_spec[0]], 1)
    return right.size / outputs / math.prod(operation.params["lhs_dilation"])


class Cost(NamedTuple):
    flops: float
    weights: int
    """Floats, as are the activations."""
    activations: int
    convolutions: int

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> Self:
        products: list[Any] = [x for x in operations(jaxpr) if x.primitive.name in PRODUCTS]
        return cls(
            flops=sum(2 * x.outvars[0].aval.size * _depth(x) for x in products),
            weights=sum(x.invars[1].aval.size for x in products),
            activations=sum(x.outvars[0].aval.size for x in products),
            convolutions=sum(x.primitive.name == PRODUCTS[0] for x in products),
        )

    def is_worth_rewriting(self) -> bool:
        """A small dense model is done before its kernels would be compiled."""
        return bool(self.convolutions) or self.weights > _FEW_WEIGHTS
