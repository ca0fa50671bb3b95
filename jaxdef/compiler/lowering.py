"""A layer and its epilogue as a call of the kernel that suits it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxdef.compiler import graph, thin
from jaxdef.compiler.choice import plan_convolution
from jaxdef.compiler.geometry import Window, has_thin_inputs
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels import (
    batched,
    channelwise,
    concatenation,
    direct,
    sweep,
    weight_gradient,
)
from jaxdef.compiler.kernels.epilogue import Epilogue
from jaxdef.compiler.kernels.layer import Call, Layer
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.runtime import Access
from jaxdef.compiler.limits import takes_size

_TABLES = 2
# Kernels that add up over the pixels, and so have no epilogue.
TOTALS = "sums", "weight_gradient"


def _in_place(node: Node, channels: int) -> tuple[Node, Access]:
    """A range of another array's channels is read where it lies, and so is a vector."""
    if vector := graph.repeated_vector(node, channels):
        return vector, Access(0)
    inner = graph.unreshaped(node)
    if inner.op == "slice" and inner.shape[-1] == channels:
        whole, (starts, _, steps) = inner.inputs[0], inner.params
        if inner.shape[:-1] == whole.shape[:-1] and steps[-1] == 1 and takes_size(whole.size):
            return graph.unreshaped(whole), Access(whole.shape[-1], starts[-1])
    return inner, Access(channels)


def _merged(machine: Machine, x: Node, window: Window) -> tuple[tuple[Node, Access], Window]:
    rows, merged = thin.merge_thin_inputs(x, window)
    if any(window.across.padding):
        joined = lower(machine, rows, Epilogue(), [], [rows.dtype])
        rows = graph.part(joined, 0, rows.shape, rows.dtype)
    return (rows, Access(x.shape[-1])), merged


def _choose(machine: Machine, node: Node) -> tuple[Layer, list[tuple[Node, Access]]]:
    """The plan, and the kernel's sources."""
    if node.op == "batched":
        return batched.plan(machine, node.params), [(x, Access(0)) for x in node.inputs]
    channels = node.shape[-1]
    sources = [_in_place(x, x.shape[-1]) for x in node.inputs]
    if node.op == "sweep":
        return sweep.plan(machine, math.prod(node.shape[:-1]), channels), sources
    if node.op == "concatenate":
        widths = tuple(x.shape[-1] for x in node.inputs)
        return concatenation.plan(machine, math.prod(node.shape[:-1]), widths), sources
    if node.op == "pool":
        return channelwise.plan(machine, node.params[1], channels, node.params[0]), sources
    (x, kernel), (window, groups, _) = node.inputs, node.params
    if groups == channels == x.shape[-1] > 1:
        layer = channelwise.plan(machine, window, channels, "depthwise")
    elif groups > 1:
        layer = direct.plan(machine, window, kernel.shape[2], channels, groups)
    elif has_thin_inputs(window, x.shape[-1]):
        sources[0], window = _merged(machine, x, window)
        kernel = graph.reshape(kernel, (kernel.shape[0], 1, math.prod(kernel.shape[1:3]), channels))
        layer = direct.plan(machine, window, kernel.shape[2], channels)
    else:
        layer = plan_convolution(machine, window, x.shape[-1], channels)
    assert layer.pack
    return layer, [sources[0], (graph.on_host(layer.pack, kernel), Access(0))]


def _buffers(
    layer: Layer, settings: np.ndarray, inputs: Sequence[tuple[Node, Access]]
) -> tuple[Node, ...]:
    tables = Call(np.frombuffer, (settings.tobytes(), np.int32)), layer.table
    return *map(graph.on_host, tables), *(x for x, _ in inputs)


def lower_total(machine: Machine, node: Node) -> Node:
    """One of `TOTALS`: a kernel whose tasks each write a partial result, and their sum."""
    channels, inputs = node.shape[-1], [_in_place(x, x.shape[-1]) for x in node.inputs]
    if node.op == "sums":
        epilogue, pixels = node.params
        layer, sources = sweep.plan(machine, pixels, channels, epilogue), 0
        parts = len(layer.tasks)
    else:
        window, depth = node.params, node.shape[2]
        if has_thin_inputs(window, depth):
            inputs[0], window = _merged(machine, node.inputs[0], window)
            depth *= node.shape[1]
        layer, parts = weight_gradient.plan(machine, window, depth, channels)
        sources = len(inputs)
    accesses, output = [access for _, access in inputs], _TABLES + len(inputs)
    settings = layer.settings(machine, accesses, sources, channels, (output, output))
    shape = parts, *node.shape
    run = partial(layer.run, machine, Epilogue(), [(shape, node.dtype)])
    kernel = Node("kernel", _buffers(layer, settings, inputs), (), None, run)
    return graph.reduce("reduce_sum", graph.part(kernel, 0, shape, node.dtype), [0])


def lower(
    machine: Machine, node: Node, epilogue: Epilogue, operands: Sequence[Node], kinds: Sequence[Any]
) -> Node:
    """A node with a result of the layer's shape for each of `kinds`.

    Its parameters are an operand that it may write over, and the result that would take its place.
    """
    (layer, sources), channels = _choose(machine, node), node.shape[-1]
    inputs = sources + [_in_place(x, channels) for x in operands]
    # The first float output, and the first operand that is laid out like it, by buffer number.
    output = next((i for i, kind in enumerate(kinds) if kind == np.float32), 0)
    alike = [
        _TABLES + i
        for i, (x, access) in enumerate(inputs)
        if i >= len(sources)
        and access == Access(channels)
        and (x.dtype, x.size) == (kinds[output], node.size)
    ]
    fetched = [*alike[:1], *[_TABLES + len(inputs) + output] * 2][:2]
    settings = layer.settings(
        machine, [access for _, access in inputs], len(sources), channels, fetched
    )
    buffers = _buffers(layer, settings, inputs)
    run = partial(layer.run, machine, epilogue, [(node.shape, kind) for kind in kinds])
    same_shape = alike and buffers[alike[0]].shape == node.shape
    return Node("kernel", buffers, (), None, run, (alike[0], output) if same_shape else None)
