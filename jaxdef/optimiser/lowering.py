"""A layer and its epilogue as a call of the kernel that suits it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxdef.optimiser import graph, thin
from jaxdef.optimiser.choice import prefers_winograd
from jaxdef.optimiser.graph import Node
from jaxdef.optimiser.kernels import channelwise, concatenation, direct, winograd
from jaxdef.optimiser.kernels.epilogue import Epilogue
from jaxdef.optimiser.kernels.layer import Call, Layer
from jaxdef.optimiser.kernels.machine import Machine
from jaxdef.optimiser.kernels.runtime import Access


def _in_place(node: Node, channels: int) -> tuple[Node, Access]:
    """A range of another array's channels is read where it lies."""
    inner = graph.unreshaped(node)
    if inner.op == "slice" and inner.shape[-1] == channels:
        whole, (starts, _, steps) = inner.inputs[0], inner.params
        if inner.shape[:-1] == whole.shape[:-1] and steps[-1] == 1:
            return graph.unreshaped(whole), Access(whole.shape[-1], starts[-1])
    return inner, Access(channels)


def _choose(machine: Machine, node: Node) -> tuple[Layer, list[tuple[Node, Access]]]:
    """The plan, and the kernel's sources."""
    channels = node.shape[-1]
    sources = [_in_place(x, x.shape[-1]) for x in node.inputs]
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
    elif x.shape[-1] > thin.THIN and prefers_winograd(machine, window, x.shape[-1], channels):
        layer = winograd.plan(machine, window, x.shape[-1], channels)
    else:
        padded, kernel, window = thin.merge_thin_inputs(x, kernel, window)
        sources[0] = _in_place(padded, x.shape[-1])
        layer = direct.plan(machine, window, kernel.shape[2], channels)
    assert layer.pack
    return layer, [sources[0], (graph.on_host(layer.pack, kernel), Access(0))]


def lower(
    machine: Machine, node: Node, epilogue: Epilogue, operands: Sequence[Node], kinds: Sequence[Any]
) -> Node:
    """A node with a result of the layer's shape for each of `kinds`."""
    (layer, sources), channels = _choose(machine, node), node.shape[-1]
    inputs = sources + [
        _in_place(x, channels) if kind.per_pixel else (x, Access(0))
        for x, kind in zip(operands, epilogue.operands, strict=True)
    ]
    settings = layer.settings(machine, [access for _, access in inputs], len(sources), channels)
    tables = Call(np.frombuffer, (settings.tobytes(), np.int32)), layer.table
    run = partial(layer.run, machine, epilogue, [(node.shape, kind) for kind in kinds])
    return Node(
        "kernel",
        (*map(graph.on_host, tables), *(x for x, _ in inputs)),
        (),
        None,
        run,
        (layer, node),
    )
