"""Keeps the first dense layer of a backward pass out of the kernel that multiplies in bytes.

Its input is the gradient for the scores, where one class may outweigh each other class a thousand
times while the others together cancel it. Bytes would round all the others to zero.
"""

import dataclasses
from collections.abc import Sequence

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node


def spare_heads(outputs: Sequence[Node]) -> list[Node]:
    """Treat as a forward layer each gradient of a dense layer that follows no other gradient."""
    in_backward_pass: set[Node] = set()

    def rule(old: Node, new: Node) -> Node:
        if not in_backward_pass.isdisjoint(old.inputs):
            in_backward_pass.add(old)
        elif isinstance(op := new.op, ops.Convolution) and op.is_gradient:
            in_backward_pass.add(old)
            if op.window.down.size == op.window.across.size == 1:
                return dataclasses.replace(new, op=dataclasses.replace(op, is_gradient=False))
        return new

    return graph.rebuild(outputs, rule)
