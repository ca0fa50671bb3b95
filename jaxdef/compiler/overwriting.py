"""A kernel writes its result over an operand that nothing needs any more, as in a residual sum."""

from collections.abc import Sequence
from functools import partial

from jaxdef.compiler import graph
from jaxdef.compiler.graph import Node


def overwrite_operands(outputs: Sequence[Node]) -> None:
    """XLA would copy an operand that is still to be read, so all its other readers must be done."""
    nodes = graph.in_order(outputs, lambda node: node.fixed)
    users, bits = graph.users_of(nodes, outputs), {x: 1 << i for i, x in enumerate(nodes)}
    before: dict[Node, int] = {}
    for node in nodes:
        before[node] = bits[node]
        for source in () if node.fixed else node.inputs:
            before[node] |= before[source]
        if node.op != "kernel" or node.params is None:
            continue
        operand = node.inputs[node.params[0]]
        from_kernel = operand.op == "part" and operand.inputs[0].op == "kernel"
        done = all(x and x.op == "kernel" and before[node] & bits[x] for x in users[operand])
        if from_kernel and done and node.inputs.count(operand) == 1:
            node.run = partial(node.run, overwrites=dict([node.params]))
