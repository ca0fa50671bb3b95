"""Rewrites convolutions from or to an image's few channels, which would not fill a vector.

With few output channels, as in the first layer's gradient, each position computes a block of
neighbouring pixels as if they were channels. With few input channels, as in the first layer, a
whole row of the window is read as one tap.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels import winograd
from jaxdef.compiler.kernels.plan import Partial
from jaxdef.compiler.kernels.tiles import ceil_div
from jaxdef.compiler.limits import supports_layer
from jaxdef.compiler.windows import FEW_CHANNELS, Axis, Window

# Blocks fill the gaps between a dilated window's taps with zeros, so large dilations cost too much.
_MOST_DILATION = 4


def _blocked_axis(axis: Axis, block: int) -> tuple[Axis, np.ndarray]:
    """The axis that computes `block` neighbouring outputs at each position.

    Also returns a (new taps, block) array: the old tap whose weight applies there, or −1 for none.
    """
    positions = np.add.outer(np.arange(block) * axis.stride, np.arange(axis.taps) * axis.dilation)
    pixels, between = np.divmod(positions - axis.padding[0], axis.spacing)
    outputs, old_taps = np.nonzero(between == 0)
    read = pixels[outputs, old_taps]
    first, last = (int(read.min()), int(read.max())) if len(read) else (0, 0)
    taps = np.full((last - first + 1, block), -1)
    taps[read - first, outputs] = old_taps
    stride = block * axis.stride // axis.spacing
    padding_after = (ceil_div(axis.outputs, block) - 1) * stride + last - (axis.size - 1)
    return Axis(axis.size, len(taps), stride, (-first, padding_after)), taps


def _blocked_weights(window: Window, block: tuple[int, int], weights: Any) -> Any:
    """The HWIO weights of the blocked convolution, whose outputs are (row, column, channel)."""
    _, down = _blocked_axis(window.down, block[0])
    _, across = _blocked_axis(window.across, block[1])
    # Append a tap of zeros on each axis, which the index −1 then selects.
    padded = weights.__array_namespace__().pad(weights, ((0, 1), (0, 1), (0, 0), (0, 0)))
    blocked = padded[down[:, None, :, None], across[None, :, None, :]].transpose(0, 1, 4, 2, 3, 5)
    return blocked.reshape(*blocked.shape[:3], -1)


def _ungrouped_weights(groups: int, weights: Any) -> Any:
    """Grouped weights as ordinary ones, which are zero between different groups."""
    xp, outputs = weights.__array_namespace__(), weights.shape[-1]
    group_of_output = np.arange(outputs) // (outputs // groups)
    return xp.concatenate([xp.where(group_of_output == i, weights, 0) for i in range(groups)], 2)


def _ungrouped(layer: Node, op: ops.Convolution) -> Node:
    """The grouped convolution as an ordinary one, if a kernel supports that."""
    x, weights = layer.inputs
    shape = *weights.shape[:2], x.shape[-1], weights.shape[-1]
    weights = graph.precomputed(Partial(_ungrouped_weights, (op.groups,)), weights, shape=shape)
    ungrouped = graph.convolution(ops.Convolution(op.window, 1, op.precision), x, weights)
    return ungrouped if supports_layer(ungrouped) else layer


def _in_blocks(layer: Node, window: Window, width: int) -> Node:
    """The convolution computed in blocks of pixels, and rearranged to its own shape."""
    is_too_dilated = window.down.dilation * window.across.dilation > _MOST_DILATION
    if window.taps == 1 or winograd.applies(window) or is_too_dilated:
        return layer
    x, weights = layer.inputs
    channels = layer.shape[-1]
    # A block covers each phase of a stride once, and is widened to fill about two vectors.
    rows, columns = window.down.spacing, window.across.spacing
    columns *= int(np.clip(2 * width // (channels * rows * columns), 1, FEW_CHANNELS))
    down, _ = _blocked_axis(window.down, rows)
    across, _ = _blocked_axis(window.across, columns)
    shape = down.taps, across.taps, weights.shape[2], rows * columns * channels
    rearrange = Partial(_blocked_weights, (window, (rows, columns)))
    weights = graph.precomputed(rearrange, weights, shape=shape)
    y = graph.convolution(ops.Convolution(Window(window.images, down, across)), x, weights)
    if not supports_layer(y):
        return layer
    y = graph.transpose(graph.reshape(y, (*y.shape[:3], rows, columns * channels)), (0, 1, 3, 2, 4))
    y = graph.reshape(y, (window.images, down.outputs * rows, across.outputs * columns, channels))
    return graph.sliced(y, (0, 0, 0, 0), layer.shape)


def widen_narrow_outputs(outputs: Sequence[Node], width: int) -> list[Node]:
    """Rewrite each convolution that has few output channels. `width` is the floats in a vector."""

    def rule(_: Node, node: Node) -> Node:
        if not isinstance(node.op, ops.Convolution) or node.shape[-1] > FEW_CHANNELS:
            return node
        # A wide blur of an image has too large an index table. Without groups, `merge_row_taps`
        # applies, and shrinks it.
        blurs_image = node.op.groups > 1 and node.inputs[0].shape[-1] <= FEW_CHANNELS
        if blurs_image and not supports_layer(node):
            node = _ungrouped(node, node.op)
        match node.op:
            case ops.Convolution(window, groups=1):
                return _in_blocks(node, window, width)
        return node

    return graph.rebuild(outputs, rule)


def merge_row_taps(x: Node, window: Window) -> tuple[Node, Window]:
    """The input and window with which a row of the old window is a single tap.

    Once the image's rows are padded with real zeros, the pixels under a row of the window are one
    contiguous run of floats. A kernel can read that run as one pixel with more channels.
    """
    across, channels = window.across, x.shape[-1]
    count = x.shape[0] * x.shape[1]
    rows = graph.reshape(x, (count, across.size * channels))
    zero = graph.literal(0, np.float32)
    before, after = (
        [graph.broadcast(zero, (count, pixels * channels), ())] if pixels else []
        for pixels in across.padding
    )
    padded = graph.concatenate([*before, rows, *after], 1) if before or after else rows
    merged = Axis(across.size + sum(across.padding), 1, across.stride, (0, 1 - across.taps))
    return padded, window._replace(across=merged)
