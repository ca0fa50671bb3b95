"""Finds the blocks that a recorded graph repeats, such as a ResNet stage's or a transformer's.

The interpreter runs each as a jitted function, so that JAX traces, differentiates and batches it
once, however often it occurs.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxdef.adapters.pytorch.graph import INPUT, Graph, Node, Value, values_in

# A shorter block would cost more to call than to trace again.
_FEWEST_NODES = 3


class Block(NamedTuple):
    """A run of nodes of which later ones read only `output`."""

    graph: Graph
    """Equal for equal blocks. It takes all of `inputs` as its weights."""
    inputs: tuple[Value, ...]
    output: Value


def _read_by(node: Node) -> Iterator[Value]:
    return values_in((node.arguments, node.options))


def _runs(nodes: Sequence[Node], wanted: list[Value]) -> Iterator[tuple[list[Node], set[Value]]]:
    """Cut the nodes wherever just one result is still needed. Yields each run with those needed."""
    last_use = {value: place for place, node in enumerate(nodes) for value in _read_by(node)}
    last_use |= dict.fromkeys(wanted, len(nodes))
    start, needed = 0, {INPUT}
    for place, node in enumerate(nodes):
        needed.update(result.value for result in node.results)
        needed = {value for value in needed if last_use.get(value, 0) > place}
        if len(needed) == 1 or place == len(nodes) - 1:
            yield list(nodes[start : place + 1]), set(needed)
            start = place + 1


def _as_block(nodes: list[Node], needed: set[Value], exact: set[Value]) -> Block | None:
    made = {result.value for node in nodes for result in node.results}
    if len(nodes) < _FEWEST_NODES or len(needed) > 1 or made & exact or not needed <= made:
        return None
    inputs = tuple(dict.fromkeys(x for node in nodes for x in _read_by(node) if x not in made))
    (output,) = needed
    return Block(Graph((), (), tuple(nodes), inputs, output, ()).renumbered(), inputs, output)


def with_blocks(
    nodes: Sequence[Node], wanted: list[Value], exact: set[Value]
) -> list[Node | Block]:
    """The nodes in order, with each repeated run as a `Block`, unless it makes an `exact` value."""
    runs = [(run, _as_block(run, needed, exact)) for run, needed in _runs(nodes, wanted)]
    counts = collections.Counter(block.graph for _, block in runs if block)
    steps: list[Node | Block] = []
    for run, block in runs:
        steps += [block] if block and counts[block.graph] > 1 else run
    return steps
