"""Finds how a kernel can read a node in place, so that slices and broadcasts are never written."""

import itertools
import math
import operator
from typing import NamedTuple

import numpy as np

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels.epilogue import Operand
from jaxdef.compiler.kernels.plan import Partial
from jaxdef.compiler.kernels.runtime import Access
from jaxdef.compiler.limits import supports_size
from jaxdef.compiler.ops import Shape


class Input(NamedTuple):
    """A buffer that a kernel reads, and where in it each pixel's channels lie."""

    node: Node
    access: Access


def as_input(node: Node, channels: int) -> Input:
    """How to read a node. A broadcast vector or a slice of channels is read without a copy."""
    if vector := graph.channel_vector(node, channels):
        return Input(vector, Access(stride=0))
    node = graph.skip_reshape(node)
    match node:
        case Node(ops.Slice(starts, _, [*_, 1]), [whole]):
            slices_channels = node.shape == (*whole.shape[:-1], channels)
            if slices_channels and supports_size(whole.size):
                return Input(graph.skip_reshape(whole), Access(whole.shape[-1], starts[-1]))
    return Input(node, Access(channels))


def _rows_of_pixels(source: Shape, pixels: Shape) -> np.ndarray:
    """For each pixel, its row in an array of shape `source` that is broadcast to `pixels`."""
    rows = np.arange(math.prod(source), dtype=np.int32).reshape(source)
    return np.broadcast_to(rows, pixels).ravel()


def _broadcast_operand(
    op: ops.Broadcast, source: Node, pixels: int, channels: int
) -> tuple[Operand, list[Input]] | None:
    counts = [*itertools.accumulate(op.shape, operator.mul, initial=1)]
    if pixels not in counts:
        return None
    cut, sizes = counts.index(pixels), dict(zip(op.axes, source.shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(len(op.shape)))
    rows, length = math.prod(shape[:cut]), math.prod(shape[cut:])
    if length not in (1, channels):
        return None
    indexed = 1 < rows < pixels
    inputs = [Input(graph.skip_reshape(source), Access(length))]
    if indexed:
        table = graph.precomputed(Partial(_rows_of_pixels, (shape[:cut], op.shape[:cut])))
        inputs.append(Input(table, Access(0)))
    boolean = source.dtype == np.bool_
    return Operand(boolean, rows > 1, per_channel=length > 1, indexed=indexed), inputs


def as_operand(node: Node, pixels: int, channels: int) -> tuple[Operand, list[Input]] | None:
    """How an epilogue reads a node, which has a number for each pixel or for each of its channels.

    The inputs are the array and, if it is `indexed`, its table. Returns None for a broadcast that
    would have to be written out.
    """
    boolean, is_statistic = node.dtype == np.bool_, node.size < pixels * channels
    if not is_statistic and (vector := graph.channel_vector(node, channels)):
        return Operand(boolean, per_pixel=False), [Input(vector, Access(stride=0))]
    match graph.skip_reshape(node):
        case Node(ops.Broadcast() as op, [source]):
            return _broadcast_operand(op, source, pixels, channels)
        case array if is_statistic:
            return Operand(boolean, per_pixel=True, per_channel=False), [Input(array, Access(1))]
    return Operand(boolean, per_pixel=True), [as_input(node, channels)]
