"""Rewrites g·a + g·b as g·(a + b), where a and b are known before g.

JAX's derivative of an activation such as SiLU or hard-swish has this form: g is the incoming
gradient, and a and b come from the forward pass. After the rewrite, the forward pass computes
a + b, and saves that one array for the backward pass in place of three or four.
"""

from collections.abc import Sequence

import numpy as np

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node, arithmetic

# An operation that is linear in one input, and the index of that input.
_Step = tuple[Node, int]


def _slope(steps: Sequence[_Step], gradient: Node) -> Node:
    """The factor by which the steps multiply the gradient. They are listed from last to first."""
    slope = graph.filled(1, gradient)
    for node, index in reversed(steps):
        inputs = [slope if i == index else x for i, x in enumerate(node.inputs)]
        match node.op:
            case ops.Reshape(shape):
                slope = graph.reshape(slope, shape)
            case ops.Elementwise("mul") if graph.literal_value(slope) == 1:
                slope = inputs[1 - index]
            case op:
                slope = graph.apply(op, inputs, node.shape, node.dtype)
    return slope


def _has_mask(steps: Sequence[_Step]) -> bool:
    return any(isinstance(x.op, ops.Elementwise) and x.op.name == "select_n" for x, _ in steps)


def factor_gradients(outputs: Sequence[Node]) -> list[Node]:
    """Factor each sum or difference of two terms that are linear in the same late array."""
    depths: dict[Node, int] = {}

    def depth(target: Node) -> int:
        """The most layers on any path to the node. A shallower node is known earlier."""
        for node in graph.in_order([target], stop=lambda x: x.fixed or x in depths):
            if node not in depths:
                before = max((depths.get(x, 0) for x in node.inputs), default=0)
                depths[node] = before + 1 if isinstance(node.op, ops.Layer) else before
        return depths[target]

    def linear_input(node: Node) -> int | None:
        """The index of the input that the node only multiplies by something known earlier."""
        match node:
            case Node(ops.Elementwise("neg") | ops.Reshape()):
                return 0
            case Node(ops.Elementwise("mul"), [a, b]) if depth(a) != depth(b):
                return int(depth(b) > depth(a))
            case Node(ops.Elementwise("div"), [a, b]) if b.fixed and depth(a) > 0:
                return 0
            case Node(ops.Elementwise("select_n"), [mask, a, b]):
                for index, late, other in (1, a, b), (2, b, a):
                    if graph.literal_value(other) == 0 and depth(late) > depth(mask):
                        return index
        return None

    def factorings(node: Node) -> dict[Node, list[_Step]]:
        """Each array in which the node is linear, nearest first, and the steps back to it."""
        steps: list[_Step] = []
        found = {node: steps}
        while (index := linear_input(node)) is not None:
            steps, node = [*steps, (node, index)], node.inputs[index]
            found[node] = steps
        return found

    def factored(name: str, a: Node, b: Node) -> Node | None:
        lefts, rights = factorings(a), factorings(b)
        gradient = next((x for x in lefts if x in rights), None)
        # Where both terms are masked, an infinite gradient gives 0, and a product would give NaN.
        if gradient is None or (_has_mask(lefts[gradient]) and _has_mask(rights[gradient])):
            return None
        slope = arithmetic(name, *(_slope(x[gradient], gradient) for x in (lefts, rights)))
        return None if slope.fixed else arithmetic("mul", graph.reshape(gradient, a.shape), slope)

    def rule(_: Node, node: Node) -> Node:
        match node:
            case Node(ops.Elementwise("add" | "sub" as name), [a, b]) if node.dtype == np.float32:
                return factored(name, a, b) or node
        return node

    return graph.rebuild(outputs, rule)
