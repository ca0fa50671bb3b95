"""Removes operations that change nothing, which `vmap` and `grad` leave in plenty.

They would stand between nodes that the later passes need to see side by side.
"""

from collections.abc import Sequence

import numpy as np

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node, arithmetic


def _long_axes(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if size != 1]


def _reduced(name: str, axes: tuple[int, ...], x: Node) -> Node:
    """The reduction over the long ones among `axes`, ahead of a reshape that keeps them all."""
    source = graph.skip_reshape(x)
    if [source.shape[i] for i in _long_axes(source)] != [x.shape[i] for i in _long_axes(x)]:
        source = x
    own = [new for old, new in zip(_long_axes(x), _long_axes(source), strict=True) if old in axes]
    return graph.reduce(name, source, own) if own else source


def _simplified(node: Node) -> Node:
    match node:
        case Node(ops.Reshape(shape), [x]):
            return graph.reshape(x, shape)
        case Node(ops.Reduce(name, axes), [x]):
            return graph.reshape(_reduced(name, axes, x), node.shape)
        case Node(ops.Pad(edges), [x, _]) if not np.any(edges):
            return x
        case Node(ops.Elementwise("integer_pow", options=(("y", -2),)), [x]):
            # A quotient's derivative has this power, and the kernels have only division.
            return arithmetic("div", graph.filled(1, x), arithmetic("mul", x, x))
    return node


def simplify(outputs: Sequence[Node]) -> list[Node]:
    """Drop reductions over axes of length 1, empty pads, and reshapes of reshapes."""
    return graph.rebuild(outputs, lambda _, node: _simplified(node))
