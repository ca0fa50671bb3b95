"""Algebra that moves work out of each step: into the weights, or into the forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdef.compiler import graph
from jaxdef.compiler.graph import Node, arithmetic, channel_vector, per_channel, unreshaped

LAYERS = "convolution", "pool", "batched"


class _Affine(NamedTuple):
    """A convolution, and a shift for each of its channels."""

    layer: Node
    shift: Node | None = None

    def then(self, op: str, vector: Node) -> "_Affine":
        layer, shift = self
        if op in ("add", "sub"):
            zero = per_channel(graph.literal(np.zeros(1), np.float32), vector.shape)
            return _Affine(layer, arithmetic(op, shift or zero, vector))
        x, kernel = layer.inputs
        kernel = arithmetic(op, kernel, per_channel(vector, kernel.shape))
        return _Affine(layer.on([x, kernel]), shift and arithmetic(op, shift, vector))

    def node(self) -> Node:
        layer, shift = self
        return arithmetic("add", layer, per_channel(shift, layer.shape)) if shift else layer


def _operand_orders(node: Node) -> list[tuple[int, int]]:
    """The places that the variable and the constant may take in an affine operation."""
    return {"add": [(0, 1), (1, 0)], "mul": [(0, 1), (1, 0)], "sub": [(0, 1)], "div": [(0, 1)]}.get(
        node.op, []
    )


def _with_input_scales(layer: Node) -> Node:
    """In the backward pass a normalisation is a scale, and comes before its convolution."""
    x, kernel = layer.inputs
    scaled, groups = unreshaped(x), layer.params.groups
    for own, other in _operand_orders(scaled) if scaled.op in ("mul", "div") else ():
        if vector := channel_vector(scaled.inputs[other], x.shape[-1]):
            height, width, inputs, outputs = kernel.shape
            by_group = graph.transpose(graph.reshape(vector, (groups, inputs)), (1, 0))
            shape = height, width, inputs, groups, outputs // groups
            scales = graph.broadcast(by_group, shape, (2, 3))
            kernel = arithmetic(scaled.op, graph.reshape(kernel, shape), scales)
            kernel = graph.reshape(kernel, (height, width, inputs, outputs))
            return _with_input_scales(
                layer.on([graph.reshape(scaled.inputs[own], x.shape), kernel])
            )
    return layer


def fold_normalisation(outputs: Sequence[Node]) -> list[Node]:
    """Fixed scales and shifts beside a convolution or a dense layer go into its weights."""
    users = graph.users_of(graph.in_order(outputs, lambda node: node.fixed), outputs)
    chains: dict[Node, _Affine] = {}

    def rule(old: Node, new: Node) -> Node:
        if new.op == "convolution":
            chains[old] = _Affine(_with_input_scales(new))
        for own, other in [(0, 0)] if new.op == "reshape" else _operand_orders(new):
            if (source := old.inputs[own]) not in chains or len(users[source]) > 1:
                continue
            if new.op == "reshape":
                chains[old] = chains[source]
            elif vector := channel_vector(new.inputs[other], chains[source].layer.shape[-1]):
                chains[old] = chains[source].then(new.op, vector)
        if old in chains:
            return graph.reshape(chains[old].node(), new.shape)
        return graph.reshape(new.inputs[0], new.shape) if new.op == "reshape" else new

    return graph.rebuild(outputs, rule)


def factor_gradients(outputs: Sequence[Node]) -> list[Node]:
    """g·a + g·b becomes g·(a + b) where a and b are known before g.

    The forward pass then keeps one array for a smooth activation's derivative, and not three.
    """
    depths: dict[Node, int] = {}

    def depth(node: Node) -> int:
        """The longest chain of layers that leads to it."""
        for x in graph.in_order([node], lambda x: x.fixed or x in depths):
            if x not in depths:
                before = max((depths.get(y, 0) for y in x.inputs), default=0)
                depths[x] = before + (x.op in LAYERS)
        return depths[node]

    def as_product(node: Node) -> tuple[Node, list[Node]]:
        if node.op == "neg":
            minus_one = graph.broadcast(graph.literal(-1, node.dtype), node.shape, ())
            base, factors = as_product(node.inputs[0])
            return base, [*factors, minus_one]
        if node.op == "mul":
            early, late = sorted(node.inputs, key=depth)
            if depth(early) < depth(late):
                base, factors = as_product(late)
                return base, [*factors, early]
        return node, []

    def product(factors: list[Node], like: Node) -> Node:
        total = (
            factors[0] if factors else graph.broadcast(graph.literal(1, like.dtype), like.shape, ())
        )
        for factor in factors[1:]:
            total = arithmetic("mul", total, factor)
        return total

    def rule(old: Node, new: Node) -> Node:
        if new.op not in ("add", "sub") or new.dtype != np.float32:
            return new
        (base, left), (other, right) = map(as_product, new.inputs)
        if unreshaped(base) is not unreshaped(other) or all(x.fixed for x in left + right):
            return new
        return arithmetic("mul", base, arithmetic(new.op, product(left, new), product(right, new)))

    return graph.rebuild(outputs, rule)
