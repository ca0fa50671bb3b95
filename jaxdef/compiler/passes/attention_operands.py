"""Lets a batched product read its operands where they already lie.

Attention slices its queries, keys and values out of one projection, transposes their heads and
scales the queries. The kernel reads through strides, so none of that needs a copy, and the scale
moves behind the product into its epilogue.
"""

import math
from collections.abc import Sequence
from typing import Literal

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node, skip_reshape
from jaxdef.compiler.kernels.batched_matmul import MatmulAxis, MatmulLayout
from jaxdef.compiler.limits import supports_size
from jaxdef.compiler.ops import Shape

_Side = Literal["left", "right"]


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _pieces(axis: MatmulAxis, side: _Side, shape: Shape, moved: list[int]) -> list[MatmulAxis]:
    """An axis cut where it crosses those of its operand's `shape`, whose strides become `moved`.

    The list is empty if the axes do not divide one another.
    """
    start = getattr(axis, side)
    pieces: list[MatmulAxis] = []
    if start == 0:
        return [axis]
    for size, stride, new_stride in zip(shape, _strides(shape), moved, strict=True):
        low, high = max(start, stride), min(start * axis.size, stride * size)
        if low >= high:
            continue
        if (
            low % start
            or low % stride
            or high % low
            or start * axis.size % high
            or stride * size % high
        ):
            return []
        piece = MatmulAxis(high // low, *(x * (low // start) for x in axis[1:]))
        piece = piece._replace(**{side: new_stride * (low // stride)})
        if pieces and getattr(pieces[-1], side) == getattr(piece, side) * piece.size:
            piece = piece._replace(size=pieces.pop().size * piece.size)
        pieces.append(piece)
    return pieces


def _through(layout: MatmulLayout, side: _Side, x: Node, moved: list[int]) -> MatmulLayout | None:
    """The layout once the operand's strides are `moved`, if each matrix still has plain strides."""
    batch = [_pieces(axis, side, x.shape, moved) for axis in layout.batch]
    matrix = [_pieces(axis, side, x.shape, moved) for axis in layout[1:]]
    if not all(batch) or any(len(pieces) != 1 for pieces in matrix):
        return None
    return MatmulLayout(tuple(x for pieces in batch for x in pieces), *(x for (x,) in matrix))


def _in_place(
    layout: MatmulLayout, side: _Side, x: Node, scales: list[float]
) -> tuple[MatmulLayout, Node, int]:
    """The layout, array and offset that stand for the operand `x`. It adds to `scales`."""
    match x := skip_reshape(x):
        case Node(ops.Elementwise("mul"), [a, b], fixed=False):
            for array, factor in (a, b), (b, a):
                if (scale := graph.literal_value(factor)) is not None:
                    scales.append(scale)
                    return _in_place(layout, side, array, scales)
        case Node(ops.Transpose(order), [source], fixed=False):
            if found := _through(layout, side, x, [_strides(source.shape)[i] for i in order]):
                return _in_place(found, side, source, scales)
        case Node(ops.Slice(starts, _, steps), [source], fixed=False) if supports_size(source.size):
            strides = _strides(source.shape)
            moved = [stride * step for stride, step in zip(strides, steps, strict=True)]
            if found := _through(layout, side, x, moved):
                offset = sum(stride * start for stride, start in zip(strides, starts, strict=True))
                return found, skip_reshape(source), offset
    return layout, x, 0


def read_operands_in_place(outputs: Sequence[Node]) -> list[Node]:
    """Move the transposes, the slice and the scales ahead of each batched product into it."""

    def rule(_: Node, node: Node) -> Node:
        if not isinstance(node.op, ops.BatchedMatmul):
            return node
        scales: list[float] = []
        layout, left, left_offset = _in_place(node.op.layout, "left", node.inputs[0], scales)
        layout, right, right_offset = _in_place(layout, "right", node.inputs[1], scales)
        op = ops.BatchedMatmul(layout, (left_offset, right_offset))
        product = Node(op, (left, right), node.shape, node.dtype)
        for scale in scales:
            product = graph.arithmetic("mul", product, graph.filled(scale, product))
        return product

    return graph.rebuild(outputs, rule)
