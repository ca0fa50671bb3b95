"""Arrays with too few channels to fill a vector, as images have."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxdef.compiler import graph, layers
from jaxdef.compiler.geometry import THIN, Axis, Window
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels import winograd
from jaxdef.compiler.kernels.layer import Call
from jaxdef.compiler.limits import takes_layer

_MOST_DILATION = 4


def _block_taps(axis: Axis, block: int) -> tuple[Axis, np.ndarray]:
    """The axis that computes `block` outputs at a time, and (taps, block) the old tap, or −1."""
    places = np.add.outer(np.arange(block) * axis.stride, np.arange(axis.taps) * axis.dilation)
    shift, between = np.divmod(places - axis.padding[0], axis.spacing)
    outputs, old = np.nonzero(between == 0)
    first, last = (
        (int(shift[outputs, old].min()), int(shift[outputs, old].max())) if len(old) else (0, 0)
    )
    taps = np.full((last - first + 1, block), -1)
    taps[shift[outputs, old] - first, outputs] = old
    stride = block * axis.stride // axis.spacing
    after = (-(-axis.outputs // block) - 1) * stride + last - (axis.size - 1)
    return Axis(axis.size, len(taps), stride, (-first, after)), taps


def _block_kernel(window: Window, blocks: tuple[int, int], kernel: Any) -> Any:
    down, across = (taps for _, taps in map(_block_taps, window[1:], blocks))
    edges = (0, 1), (0, 1), (0, 0), (0, 0)  # Tap −1 is now zero.
    padded = kernel.__array_namespace__().pad(kernel, edges)
    blocked = padded[down[:, None, :, None], across[None, :, None, :]].transpose(0, 1, 4, 2, 3, 5)
    return blocked.reshape(*blocked.shape[:3], -1)


def _ungrouped_kernel(groups: int, kernel: Any) -> Any:
    """Each output has zeros for the inputs of the other groups."""
    xp, outputs = kernel.__array_namespace__(), kernel.shape[-1]
    group = np.arange(outputs) // (outputs // groups)
    return xp.concatenate([xp.where(group == x, kernel, 0) for x in range(groups)], 2)


def _ungrouped_if_wide(layer: Node) -> Node:
    """A wide blur of an image has too large a table, unless a row of it is read as one tap."""
    (x, kernel), settings = layer.inputs, layer.params
    if settings.groups == 1 or x.shape[-1] > THIN or takes_layer(layer):
        return layer
    shape = *kernel.shape[:2], x.shape[-1], kernel.shape[-1]
    kernel = graph.on_host(Call(_ungrouped_kernel, (settings.groups,)), kernel, shape=shape)
    ungrouped = layers.convolution(x, kernel, settings._replace(groups=1))
    return ungrouped if takes_layer(ungrouped) else layer


def _in_blocks(width: int, _: Node, layer: Node) -> Node:
    if layer.op != "convolution" or layer.shape[-1] > THIN:
        return layer
    layer = _ungrouped_if_wide(layer)
    (x, kernel), (window, groups, _) = layer.inputs, layer.params
    if groups > 1 or window.taps == 1 or winograd.applies(window):
        return layer
    channels, rows, columns = layer.shape[-1], window.down.spacing, window.across.spacing
    columns *= int(np.clip(2 * width // (channels * rows * columns), 1, THIN))
    # Blocks fill in the gaps between a dilated window's taps.
    if window.down.dilation * window.across.dilation > _MOST_DILATION:
        return layer
    down, across = (axis for axis, _ in map(_block_taps, window[1:], (rows, columns)))
    shape = down.taps, across.taps, kernel.shape[2], rows * columns * channels
    kernel = graph.on_host(Call(_block_kernel, (window, (rows, columns))), kernel, shape=shape)
    y = layers.convolution(x, kernel, layers.Convolution(Window(window.images, down, across)))
    if not takes_layer(y):
        return layer
    y = graph.transpose(graph.reshape(y, (*y.shape[:3], rows, columns * channels)), (0, 1, 3, 2, 4))
    y = graph.reshape(y, (window.images, down.outputs * rows, across.outputs * columns, channels))
    return graph.cut(y, (0, 0, 0, 0), layer.shape)


def block_thin_outputs(outputs: Sequence[Node], width: int) -> list[Node]:
    """Compute a block of output pixels at each position, as if they were channels."""
    return graph.rebuild(outputs, partial(_in_blocks, width))


def merge_thin_inputs(x: Node, window: Window) -> tuple[Node, Window]:
    """Once the rows are padded, a row of the kernel reads one run of floats, and is one tap."""
    across, channels = window.across, x.shape[-1]
    count, padded = x.shape[0] * x.shape[1], across.size + sum(across.padding)
    zero, rows = graph.literal(0, np.float32), graph.reshape(x, (count, across.size * channels))
    before, after = (
        [graph.broadcast(zero, (count, n * channels), ())] * (n > 0) for n in across.padding
    )
    x = graph.concatenate([*before, rows, *after], 1) if before or after else rows
    merged = Axis(padded, 1, across.stride, (0, 1 - across.taps))
    return x, window._replace(across=merged)


def _as_rows(node: Node) -> Node | None:
    """An array with one row for each lane. None for a broadcast that varies within a row."""
    shape = node.shape[0], node.size // node.shape[0]
    if node.op != "broadcast":
        return graph.reshape(node, shape)
    return (
        None
        if node.params[1] not in ((), (0,))
        else graph.broadcast(node.inputs[0], shape, node.params[1])
    )


def _flattened(_: Node, node: Node) -> Node:
    if node.op == "reshape":
        return graph.reshape(node.inputs[0], node.shape)
    if node.op not in graph.ELEMENTWISE | graph.REDUCTIONS:
        return node
    shape = node.inputs[0].shape
    if len(shape) < 3 or shape[-1] > THIN:
        return node
    rows = [x for x in map(_as_rows, node.inputs) if x]
    if len(rows) < len(node.inputs):
        return node
    if node.op in graph.ELEMENTWISE:
        flat = graph.derive(node.op, rows, rows[0].shape, node.run, node.params, node.dtype)
        return graph.reshape(flat, shape)
    return (
        graph.reduce(node.op, rows[0], [1]) if node.params == tuple(range(1, len(shape))) else node
    )


def flatten_images(outputs: Sequence[Node]) -> list[Node]:
    """XLA vectorises along the last axis, and so an attack's arithmetic is best done on rows."""
    return graph.rebuild(outputs, _flattened)
