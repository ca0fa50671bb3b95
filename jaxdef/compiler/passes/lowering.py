"""Chooses the kernel for a layer that `fusion` has grouped, and builds the node that calls it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels import (
    batched_matmul,
    channelwise,
    concatenation,
    direct,
    elementwise,
    weight_gradient,
)
from jaxdef.compiler.kernels.autotune import plan_convolution
from jaxdef.compiler.kernels.epilogue import Epilogue
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import Partial, Plan
from jaxdef.compiler.kernels.runtime import FIRST_INPUT, Access
from jaxdef.compiler.limits import supports_size
from jaxdef.compiler.passes.few_channels import merge_row_taps
from jaxdef.compiler.windows import FEW_CHANNELS, Window, can_merge_row_taps

# A dense layer with no more inputs or outputs than this, such as a small head, stays in float32.
_NARROW = 32


class _Input(NamedTuple):
    """A buffer that a kernel reads, and where in it each pixel's channels lie."""

    node: Node
    access: Access


def _as_input(node: Node, channels: int) -> _Input:
    """How to read a node. A broadcast vector or a slice of channels is read without a copy."""
    if vector := graph.channel_vector(node, channels):
        return _Input(vector, Access(stride=0))
    node = graph.skip_reshape(node)
    match node:
        case Node(ops.Slice(starts, _, [*_, 1]), [whole]):
            slices_channels = node.shape == (*whole.shape[:-1], channels)
            if slices_channels and supports_size(whole.size):
                return _Input(graph.skip_reshape(whole), Access(whole.shape[-1], starts[-1]))
    return _Input(node, Access(channels))


def _inputs_of(node: Node) -> list[_Input]:
    return [_as_input(x, x.shape[-1]) for x in node.inputs]


def _with_merged_row_taps(machine: Machine, x: Node, window: Window) -> tuple[_Input, Window]:
    """Apply `merge_row_taps`, and lower the concatenation with which it pads the rows."""
    rows, merged = merge_row_taps(x, window)
    if any(window.across.padding):
        call = lower_layer(machine, rows, Epilogue(), [], [rows.dtype])
        rows = graph.result(call, 0, rows.shape, rows.dtype)
    return _Input(rows, Access(x.shape[-1])), merged


def _follows_a_layer(node: Node) -> bool:
    """Whether the node is computed from features, and not only from the image."""
    stack, seen = [node], set()
    while stack:
        match stack.pop():
            case Node(ops.KernelCall(Plan(pack=Partial()), results=[((*_, channels), _), *_])) if (
                channels > FEW_CHANNELS
            ):
                return True
            case Node(inputs=inputs, fixed=False):
                stack += (x for x in inputs if x not in seen)
                seen.update(inputs)
    return False


def _suits_bfloat16(node: Node, window: Window) -> bool:
    """Whether a convolution may round its factors.

    The first layer may not: bfloat16's steps between 0.5 and 1 are as large as a radius of 1/255.
    """
    x = node.inputs[0]
    is_dense = window.down.size == window.across.size == 1
    is_narrow = is_dense and min(x.shape[-1], node.shape[-1]) <= _NARROW
    return x.shape[-1] > FEW_CHANNELS and not is_narrow and _follows_a_layer(x)


def _is_flipped(weights: Node) -> bool:
    """Whether the weights are reversed, as they are in a convolution's gradient."""
    return sum(isinstance(x.op, ops.Reverse) for x in graph.in_order([weights])) % 2 == 1


def _plan_convolution(
    machine: Machine, node: Node, window: Window, groups: int
) -> tuple[Plan, list[_Input]]:
    x, weights = node.inputs
    inputs, outputs = x.shape[-1], node.shape[-1]
    source = _as_input(x, inputs)
    machine = machine._replace(bfloat16=machine.bfloat16 and _suits_bfloat16(node, window))
    if groups > 1 and groups == inputs == outputs:
        plan = channelwise.plan(machine, window, outputs, "depthwise")
    elif groups > 1:
        plan = direct.plan(machine, window, weights.shape[2], outputs, groups)
    elif can_merge_row_taps(window, inputs):
        source, window = _with_merged_row_taps(machine, x, window)
        height, width, _, _ = weights.shape
        weights = graph.reshape(weights, (height, 1, width * inputs, outputs))
        plan = direct.plan(machine, window, width * inputs, outputs)
    else:
        plan = plan_convolution(machine, window, inputs, outputs, _is_flipped(weights))
    assert plan.pack
    return plan, [source, _Input(graph.precomputed(plan.pack, weights), Access(stride=0))]


def _plan_layer(machine: Machine, node: Node) -> tuple[Plan, list[_Input]]:
    """The plan of the kernel that computes the node, and the inputs that the kernel reads."""
    pixels, channels = math.prod(node.shape[:-1]), node.shape[-1]
    match node.op:
        case ops.Convolution(window, groups):
            return _plan_convolution(machine, node, window, groups)
        case ops.Pool(reduction, window):
            return channelwise.plan(machine, window, channels, reduction), _inputs_of(node)
        case ops.BatchedMatmul(layout):  # The layout already holds the operands' strides.
            return batched_matmul.plan(machine, layout), [_Input(x, Access(0)) for x in node.inputs]
        case ops.Concatenate():
            widths = tuple(x.shape[-1] for x in node.inputs)
            return concatenation.plan(machine, pixels, widths), _inputs_of(node)
        case ops.NoLayer():
            return elementwise.plan(machine, pixels, channels), []
    raise AssertionError(f"there is no kernel for {node.op}")


def _call(op: ops.KernelCall, settings: np.ndarray, inputs: Sequence[_Input]) -> Node:
    """The node of a kernel call, whose buffers are the settings, the index table and the inputs."""
    tables = Partial(np.frombuffer, (settings.tobytes(), np.int32)), op.plan.table
    buffers = *map(graph.precomputed, tables), *(x.node for x in inputs)
    return Node(op, buffers, shape=(), dtype=None)


def lower_layer(
    machine: Machine,
    node: Node,
    epilogue: Epilogue,
    operands: Sequence[Node],
    dtypes: Sequence[Any],
) -> Node:
    """A kernel call that computes a layer and its epilogue.

    It has one result for each of `dtypes`, all in the layer's shape.
    """
    plan, sources = _plan_layer(machine, node)
    channels = node.shape[-1]
    inputs = sources + [_as_input(x, channels) for x in operands]

    # Find the first float result, and the first operand that is laid out like it, as a residual
    # is. The kernel prefetches both, and may later be allowed to write the one over the other.
    result = next((i for i, dtype in enumerate(dtypes) if dtype == np.float32), 0)
    result_buffer = FIRST_INPUT + len(inputs) + result
    operand_buffer, reusable = result_buffer, None
    for i, (x, access) in enumerate(inputs[len(sources) :], len(sources)):
        if access == Access(channels) and x.dtype == dtypes[result] and x.size == node.size:
            operand_buffer = FIRST_INPUT + i
            reusable = (operand_buffer, result) if x.shape == node.shape else None
            break

    accesses = [x.access for x in inputs]
    settings = plan.settings(
        machine, accesses, len(sources), channels, operand_buffer, result_buffer
    )
    results = [(node.shape, dtype) for dtype in dtypes]
    return _call(ops.KernelCall(plan, machine, epilogue, results, reusable), settings, inputs)


def _sum_of_partials(
    machine: Machine, node: Node, plan: Plan, inputs: list[_Input], sources: int, partials: int
) -> Node:
    """Call a kernel that writes `partials` partial sums in the node's shape, and add them up."""
    output = FIRST_INPUT + len(inputs)
    accesses = [x.access for x in inputs]
    settings = plan.settings(machine, accesses, sources, node.shape[-1], output, output)
    shape = partials, *node.shape
    call = _call(ops.KernelCall(plan, machine, Epilogue(), [(shape, node.dtype)]), settings, inputs)
    return graph.reduce("reduce_sum", graph.result(call, 0, shape, node.dtype), [0])


def lower_pixel_sums(machine: Machine, node: Node, terms: Epilogue, pixels: int) -> Node:
    """The value of a `PixelSums` node, all of whose inputs are operands of `terms`."""
    plan = elementwise.plan(machine, pixels, node.shape[-1], summed=terms)
    return _sum_of_partials(machine, node, plan, _inputs_of(node), 0, len(plan.tasks))


def lower_weight_gradient(machine: Machine, node: Node, window: Window) -> Node:
    """The value of a `WeightGradient` node."""
    inputs = _inputs_of(node)
    _, width, depth, outputs = node.shape
    if can_merge_row_taps(window, depth):
        inputs[0], window = _with_merged_row_taps(machine, node.inputs[0], window)
        depth *= width
    plan, partials = weight_gradient.plan(machine, window, depth, outputs)
    return _sum_of_partials(machine, node, plan, inputs, len(inputs), partials)
