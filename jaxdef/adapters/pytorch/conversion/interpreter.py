"""Evaluates a recorded graph in JAX, by applying each operator's rule in turn."""

from collections.abc import Sequence
from functools import partial

import jax
from jax import Array

from jaxdef.adapters.pytorch.conversion.blocks import Block, with_blocks
from jaxdef.adapters.pytorch.conversion.operators import OPERATORS
from jaxdef.adapters.pytorch.conversion.operators.elementwise import cast
from jaxdef.adapters.pytorch.conversion.rounding import values_to_round_exactly, with_exact_rounding
from jaxdef.adapters.pytorch.graph import (
    INPUT,
    Graph,
    Node,
    UntraceableError,
    Value,
    needed_for,
    substitute,
)


def _run_node(node: Node, known: dict[Value, Array], used: set[Value], is_exact: bool) -> None:
    """Add the node's results to `known`."""
    arguments, options = substitute((node.arguments, node.options), known)
    compute = partial(OPERATORS[node.operator], *arguments, **dict(options))
    arrays = with_exact_rounding(compute) if is_exact else compute()
    if not isinstance(arrays, tuple | list):
        arrays = [arrays]
    # A rule may leave out trailing results that normally only PyTorch's backward pass reads.
    if any(result.value in used for result in node.results[len(arrays) :]):
        raise UntraceableError(f"it reads a result of {node.operator} that has no rule")
    for (value, shape, dtype), array in zip(node.results, arrays, strict=False):
        if array.shape != shape:
            raise UntraceableError(f"this use of {node.operator} has no rule")
        known[value] = cast(array, dtype)


@partial(jax.jit, static_argnums=0)
def _run_block(block: Graph, *inputs: Array) -> Array:
    known = dict(zip(block.weights, inputs, strict=True))
    nodes, used = needed_for(block.nodes, [block.output])
    for node in nodes:
        _run_node(node, known, used, is_exact=False)
    return known[block.output]


def evaluate(
    graph: Graph, weights: Sequence[Array], batch: Array, wanted: list[Value]
) -> list[Array]:
    """The `wanted` values for a `batch` of one input, in PyTorch's layout.

    Raises `UntraceableError` if a rule does not cover the way in which its operator is used.
    """
    known = {INPUT: batch, **dict(zip(graph.weights, weights, strict=True))}
    nodes, used = needed_for(graph.nodes, wanted)
    exact = values_to_round_exactly(nodes, used)
    for step in with_blocks(nodes, wanted, exact):
        if isinstance(step, Block):
            known[step.output] = _run_block(step.graph, *(known[x] for x in step.inputs))
        else:
            _run_node(step, known, used, any(result.value in exact for result in step.results))
    return [known[value] for value in wanted]
