"""Folds fixed per-channel scales and shifts into the convolution or dense layer beside them.

In the forward pass BatchNorm follows a layer, and becomes scaled weights and a single bias. In the
backward pass it is a scale that precedes the layer, and becomes scaled weights too.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node, arithmetic, fixed_channel_vector, per_channel


class _Affine(NamedTuple):
    """A convolution, and the per-channel bias that has been collected after it."""

    layer: Node
    bias: Node | None = None

    def followed_by(self, name: str, vector: Node) -> "_Affine":
        """Absorb an `add`, `sub`, `mul` or `div` by a fixed per-channel vector."""
        layer, bias = self
        if name in ("add", "sub"):
            zero = per_channel(graph.literal(np.zeros(1), np.float32), vector.shape)
            return _Affine(layer, arithmetic(name, bias or zero, vector))
        x, weights = layer.inputs
        weights = arithmetic(name, weights, per_channel(vector, weights.shape))
        bias = arithmetic(name, bias, vector) if bias else None
        return _Affine(layer.with_inputs([x, weights]), bias)

    def as_node(self) -> Node:
        layer, bias = self
        return arithmetic("add", layer, per_channel(bias, layer.shape)) if bias else layer


def _affine_readings(node: Node) -> Iterator[tuple[str, int, Node]]:
    """Each way to read the node as `x <operation> other`: the name, x's index, and `other`."""
    match node:
        case Node(ops.Elementwise("add" | "mul" as name), [a, b]):
            yield name, 0, b
            yield name, 1, a
        case Node(ops.Elementwise("sub" | "div" as name), [_, b]):
            yield name, 0, b


def _fold_input_scales(layer: Node, groups: int) -> Node:
    """The convolution with each fixed per-channel scale of its input moved into its weights."""
    x, weights = layer.inputs
    scaled = graph.skip_reshape(x)
    for name, index, other in _affine_readings(scaled):
        vector = fixed_channel_vector(other, x.shape[-1]) if name in ("mul", "div") else None
        if vector is None:
            continue
        height, width, inputs, outputs = weights.shape
        grouped = height, width, inputs, groups, outputs // groups
        by_group = graph.transpose(graph.reshape(vector, (groups, inputs)), (1, 0))
        scales = graph.broadcast(by_group, grouped, (2, 3))
        folded = arithmetic(name, graph.reshape(weights, grouped), scales)
        unscaled = graph.reshape(scaled.inputs[index], x.shape)
        layer = layer.with_inputs([unscaled, graph.reshape(folded, weights.shape)])
        return _fold_input_scales(layer, groups)
    return layer


def fold_normalisation(outputs: Sequence[Node]) -> list[Node]:
    """Fold every run of scales and shifts that lies beside a convolution."""
    users = graph.users_of(graph.per_call_nodes(outputs), outputs)
    # The nodes of the old graph that are a convolution followed only by scales and shifts.
    affines: dict[Node, _Affine] = {}

    def can_extend(source: Node) -> bool:
        """Folding into a layer that has another user would compute the layer twice."""
        return source in affines and len(users[source]) == 1

    def rule(old: Node, new: Node) -> Node:
        match new.op:
            case ops.Convolution(groups=groups):
                affines[old] = _Affine(_fold_input_scales(new, groups))
            case ops.Reshape() if can_extend(old.inputs[0]):
                affines[old] = affines[old.inputs[0]]
            case ops.Reshape():  # Its new input may be a reshape too, so merge the two.
                return graph.reshape(new.inputs[0], new.shape)
            case ops.Elementwise():
                for name, index, other in _affine_readings(new):
                    if not can_extend(old.inputs[index]):
                        continue
                    affine = affines[old.inputs[index]]
                    if vector := fixed_channel_vector(other, affine.layer.shape[-1]):
                        affines[old] = affine.followed_by(name, vector)
        return graph.reshape(affines[old].as_node(), new.shape) if old in affines else new

    return graph.rebuild(outputs, rule)
