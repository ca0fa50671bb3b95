"""Convolutions with too few channels to fill a vector, as at a network's input."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from jaxdef.optimiser import graph, layers
from jaxdef.optimiser.geometry import Axis, Window
from jaxdef.optimiser.graph import Node
from jaxdef.optimiser.kernels import winograd
from jaxdef.optimiser.kernels.layer import Call

THIN = 4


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


def _block_kernel(window: Window, blocks: tuple[int, int], kernel: np.ndarray) -> np.ndarray:
    down, across = (taps for _, taps in map(_block_taps, window[1:], blocks))
    padded = np.pad(kernel, ((0, 1), (0, 1), (0, 0), (0, 0)))  # Tap −1 is now zero.
    blocked = padded[down[:, None, :, None], across[None, :, None, :]].transpose(0, 1, 4, 2, 3, 5)
    return blocked.reshape(*blocked.shape[:3], -1)


def _in_blocks(width: int, _: Node, layer: Node) -> Node:
    if layer.op != "convolution" or layer.shape[-1] > THIN:
        return layer
    (x, kernel), (window, groups, _) = layer.inputs, layer.params
    if groups > 1 or window.taps == 1 or winograd.applies(window):
        return layer
    channels, rows, columns = layer.shape[-1], window.down.spacing, window.across.spacing
    columns *= int(np.clip(width // (channels * rows * columns), 1, THIN))
    (down, _), (across, _) = map(_block_taps, window[1:], (rows, columns))
    shape = down.taps, across.taps, kernel.shape[2], rows * columns * channels
    kernel = graph.on_host(Call(_block_kernel, (window, (rows, columns))), kernel, shape=shape)
    y = layers.convolution(x, kernel, layers.Convolution(Window(window.images, down, across)))
    y = graph.transpose(graph.reshape(y, (*y.shape[:3], rows, columns * channels)), (0, 1, 3, 2, 4))
    y = graph.reshape(y, (window.images, down.outputs * rows, across.outputs * columns, channels))
    return graph.cut(y, (0, 0, 0, 0), layer.shape)


def block_thin_outputs(outputs: Sequence[Node], width: int) -> list[Node]:
    """Compute a block of output pixels at each position, as if they were channels."""
    return graph.rebuild(outputs, partial(_in_blocks, width))


def merge_thin_inputs(x: Node, kernel: Node, window: Window) -> tuple[Node, Node, Window]:
    """Once the rows are padded, a row of the kernel reads one run of floats, and is one tap."""
    across, (height, width, channels, outputs) = window.across, kernel.shape
    if channels > THIN or width == 1 or (across.spacing, across.dilation) != (1, 1):
        return x, kernel, window
    edges = (0, 0, 0), (0, 0, 0), (*across.padding, 0), (0, 0, 0)
    x = graph.pad(x, graph.literal(0, np.float32), edges)
    merged = Axis(x.shape[2], 1, across.stride, (0, 1 - width))
    kernel = graph.reshape(kernel, (height, 1, width * channels, outputs))
    return x, kernel, window._replace(across=merged)
