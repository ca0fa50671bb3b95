"""Lets a kernel write its result over an operand that is no longer needed, as in a residual sum."""

import dataclasses
from collections.abc import Sequence

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node


def reuse_buffers(outputs: Sequence[Node]) -> list[Node]:
    """Mark each kernel call that may overwrite its `reusable` operand as working in place."""
    nodes = graph.per_call_nodes(outputs)
    users = graph.users_of(nodes, outputs)
    # Each node and all that it depends on, as a bit set over `nodes`.
    bits = {node: 1 << i for i, node in enumerate(nodes)}
    ancestors = dict(bits)
    for node in nodes:
        if not node.fixed:
            for source in node.inputs:
                ancestors[node] |= ancestors[source]

    def can_overwrite(call: Node, operand: Node) -> bool:
        """Whether a kernel made the operand, and only kernels that finish before `call` share it.

        Otherwise XLA would protect the other readers with a copy, and nothing would be gained.
        """
        match operand:
            case Node(ops.Result(), [Node(ops.KernelCall())]) if call.inputs.count(operand) == 1:
                return all(
                    user and isinstance(user.op, ops.KernelCall) and ancestors[call] & bits[user]
                    for user in users[operand]
                )
        return False

    def rule(old: Node, new: Node) -> Node:
        match new.op:
            case ops.KernelCall(reusable=(index, _)) as op if can_overwrite(old, old.inputs[index]):
                return dataclasses.replace(new, op=dataclasses.replace(op, in_place=True))
        return new

    return graph.rebuild(outputs, rule)
