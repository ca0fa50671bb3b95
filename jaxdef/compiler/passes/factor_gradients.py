"""Rewrites g·a + g·b as g·(a + b), where a and b are known before g.

JAX's derivative of a smooth activation such as SiLU has this form: g is the incoming gradient, and
a and b come from the forward pass. After the rewrite, the forward pass computes a + b, and saves
that one array for the backward pass in place of three.
"""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node, arithmetic, skip_reshape


def _filled(value: float, like: Node) -> Node:
    return graph.broadcast(graph.literal(value, like.dtype), like.shape, ())


def _product(factors: list[Node], like: Node) -> Node:
    return reduce(partial(arithmetic, "mul"), factors) if factors else _filled(1, like)


def factor_gradients(outputs: Sequence[Node]) -> list[Node]:
    """Factor each sum or difference of two products that share their latest factor."""
    depths: dict[Node, int] = {}

    def depth(target: Node) -> int:
        """The most layers on any path to the node. A shallower node is known earlier."""
        for node in graph.in_order([target], stop=lambda x: x.fixed or x in depths):
            if node not in depths:
                before = max((depths.get(x, 0) for x in node.inputs), default=0)
                depths[node] = before + 1 if isinstance(node.op, ops.Layer) else before
        return depths[target]

    def split_product(node: Node) -> tuple[Node, list[Node]]:
        """The node as its deepest factor, times a list of factors that are known earlier."""
        match node:
            case Node(ops.Elementwise("neg"), [x]):
                late, early = x, _filled(-1, node)
            case Node(ops.Elementwise("mul"), [a, b]) if depth(a) != depth(b):
                early, late = sorted([a, b], key=depth)
            case _:
                return node, []
        deepest, factors = split_product(late)
        return deepest, [*factors, early]

    def rule(_: Node, node: Node) -> Node:
        match node:
            case Node(ops.Elementwise("add" | "sub" as name), [a, b]) if node.dtype == np.float32:
                (gradient, left), (other, right) = split_product(a), split_product(b)
                is_shared = skip_reshape(gradient) is skip_reshape(other)
                if is_shared and not all(x.fixed for x in left + right):
                    slope = arithmetic(name, _product(left, node), _product(right, node))
                    return arithmetic("mul", gradient, slope)
        return node

    return graph.rebuild(outputs, rule)
