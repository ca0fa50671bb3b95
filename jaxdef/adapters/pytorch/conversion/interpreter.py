"""Evaluates a recorded graph in JAX, by applying each operator's rule in turn."""

from collections.abc import Sequence
from functools import partial

from jax import Array

from jaxdef.adapters.pytorch.conversion.operators import OPERATORS
from jaxdef.adapters.pytorch.conversion.operators.elementwise import cast
from jaxdef.adapters.pytorch.conversion.rounding import values_to_round_exactly, with_exact_rounding
from jaxdef.adapters.pytorch.graph import (
    INPUT,
    Graph,
    UntraceableError,
    Value,
    needed_for,
    substitute,
)


def evaluate(
    graph: Graph, weights: Sequence[Array], batch: Array, wanted: list[Value]
) -> list[Array]:
    """The `wanted` values for a `batch` of one input, in PyTorch's layout.

    Raises `UntraceableError` if a rule does not cover the way in which its operator is used.
    """
    known = {INPUT: batch, **dict(zip(graph.weights, weights, strict=True))}
    nodes, used = needed_for(graph.nodes, wanted)
    exact = values_to_round_exactly(nodes, used)
    for node in nodes:
        arguments, options = substitute((node.arguments, node.options), known)
        compute = partial(OPERATORS[node.operator], *arguments, **dict(options))
        must_be_exact = any(result.value in exact for result in node.results)
        arrays = with_exact_rounding(compute) if must_be_exact else compute()
        if not isinstance(arrays, tuple | list):
            arrays = [arrays]
        # A rule may leave out trailing results that normally only PyTorch's backward pass reads.
        if any(result.value in used for result in node.results[len(arrays) :]):
            raise UntraceableError(f"it reads a result of {node.operator} that has no rule")
        for (value, shape, dtype), array in zip(node.results, arrays, strict=False):
            if array.shape != shape:
                raise UntraceableError(f"this use of {node.operator} has no rule")
            known[value] = cast(array, dtype)
    return [known[value] for value in wanted]
