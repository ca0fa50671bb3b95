"""Chooses the kernel for a layer that `fusion` has grouped, and builds the node that calls it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels import (
    batched_matmul,
    concatenation,
    depthwise,
    direct,
    elementwise,
    gather,
    pooling,
    weight_gradient,
)
from jaxdef.compiler.kernels.autotune import plan_convolution
from jaxdef.compiler.kernels.epilogue import Epilogue
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import Partial, Plan
from jaxdef.compiler.kernels.runtime import FIRST_INPUT, Access
from jaxdef.compiler.limits import is_depthwise
from jaxdef.compiler.passes.few_channels import merge_row_taps
from jaxdef.compiler.passes.operands import Input, as_input
from jaxdef.compiler.windows import FEW_CHANNELS, Window, can_merge_row_taps

# A dense layer with no more inputs or outputs than this, such as a small head, stays in float32.
_NARROW = 32


def _inputs_of(node: Node) -> list[Input]:
    return [as_input(x, x.shape[-1]) for x in node.inputs]


def _with_merged_row_taps(machine: Machine, x: Node, window: Window) -> tuple[Input, Window]:
    """Apply `merge_row_taps`, and lower the concatenation with which it pads the rows."""
    rows, merged = merge_row_taps(x, window)
    if any(window.across.padding):
        (rows,) = lower_layer(machine, rows, Epilogue(), [], [rows.dtype])
    return Input(rows, Access(x.shape[-1])), merged


def _follows_a_layer(node: Node) -> bool:
    """Whether the node is computed from features, and not only from the image."""
    stack, seen = [node], set[Node]()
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


def _plan_convolution(
    machine: Machine, node: Node, op: ops.Convolution
) -> tuple[Plan, list[Input]]:
    (x, weights), window, groups = node.inputs, op.window, op.groups
    inputs, outputs = x.shape[-1], node.shape[-1]
    source = as_input(x, inputs)
    machine = machine._replace(bfloat16=machine.bfloat16 and _suits_bfloat16(node, window))
    if is_depthwise(node):
        plan = depthwise.plan(machine, window, outputs)
    elif groups > 1:
        plan = direct.plan(machine, window, weights.shape[2], outputs, groups)
    elif can_merge_row_taps(window, inputs):
        source, window = _with_merged_row_taps(machine, x, window)
        height, width, _, _ = weights.shape
        weights = graph.reshape(weights, (height, 1, width * inputs, outputs))
        plan = direct.plan(machine, window, width * inputs, outputs)
    else:
        plan = plan_convolution(machine, window, inputs, outputs, op.is_gradient)
    assert plan.pack
    return plan, [source, Input(graph.precomputed(plan.pack, weights), Access(stride=0))]


def _plan_layer(machine: Machine, node: Node) -> tuple[Plan, list[Input]]:
    """The plan of the kernel that computes the node, and the inputs that the kernel reads."""
    pixels, channels = math.prod(node.shape[:-1]), node.shape[-1]
    match node.op:
        case ops.Convolution() as op:
            return _plan_convolution(machine, node, op)
        case ops.Pool(reduction, window):
            return pooling.plan(machine, window, channels, reduction), _inputs_of(node)
        case ops.BatchedMatmul(layout, offsets):  # The layout already holds the strides.
            pairs = zip(node.inputs, offsets, strict=True)
            sources = [Input(graph.skip_reshape(x), Access(0, offset)) for x, offset in pairs]
            return batched_matmul.plan(machine, layout), sources
        case ops.Gather(places):
            sources = [Input(graph.skip_reshape(x), Access(0)) for x in node.inputs]
            return gather.plan(machine, places, channels, len(sources)), sources
        case ops.Concatenate():
            widths = tuple(x.shape[-1] for x in node.inputs)
            return concatenation.plan(machine, pixels, widths), _inputs_of(node)
        case ops.NoLayer():
            return elementwise.plan(machine, pixels, channels), []
    raise AssertionError(f"there is no kernel for {node.op}")


def _call(op: ops.KernelCall, settings: np.ndarray, inputs: Sequence[Input]) -> Node:
    """The node of a kernel call, whose buffers are the settings, the index table and the inputs."""
    tables = Partial(np.frombuffer, (settings.tobytes(), np.int32)), op.plan.table
    buffers = *map(graph.precomputed, tables), *(x.node for x in inputs)
    return Node(op, buffers, shape=(), dtype=None)


def lower_layer(
    machine: Machine,
    node: Node,
    epilogue: Epilogue,
    operands: Sequence[Input],
    dtypes: Sequence[Any],
) -> list[Node]:
    """The results of a kernel call that computes a layer and its epilogue.

    There is one for each of `dtypes`. All but the epilogue's statistics have the layer's shape.
    """
    plan, sources = _plan_layer(machine, node)
    channels, inputs = node.shape[-1], [*sources, *operands]
    epilogue = epilogue._replace(whole_vectors=channels % machine.width == 0)
    results = [
        ((node.size // channels, 1) if i in epilogue.statistics else node.shape, dtype)
        for i, dtype in enumerate(dtypes)
    ]

    # Find the first float map, and the first operand that is laid out like it, as a residual is.
    # The kernel prefetches both, and may later be allowed to write the one over the other.
    result = next((i for i, x in enumerate(results) if x == (node.shape, np.float32)), 0)
    result_buffer = FIRST_INPUT + len(inputs) + result
    operand_buffer, reusable = result_buffer, None
    for i, (x, access) in enumerate(operands, len(sources)):
        if access == Access(channels) and x.dtype == dtypes[result] and x.size == node.size:
            operand_buffer = FIRST_INPUT + i
            reusable = (operand_buffer, result) if x.shape == results[result][0] else None
            break

    accesses = [x.access for x in inputs]
    settings = plan.settings(
        machine, accesses, len(sources), channels, operand_buffer, result_buffer
    )
    call = _call(ops.KernelCall(plan, machine, epilogue, results, reusable), settings, inputs)
    return [graph.result(call, i, *x) for i, x in enumerate(results)]


def _sums(
    machine: Machine,
    plan: Plan,
    epilogue: Epilogue,
    inputs: list[Input],
    shape: ops.Shape,
    parts_axis: int,
) -> Node:
    """Call a kernel that writes partial sums in this shape, and add them up along one axis."""
    output, sources = FIRST_INPUT + len(inputs), len(inputs) - len(epilogue.operands)
    settings = plan.settings(
        machine, [x.access for x in inputs], sources, shape[-1], output, output
    )
    # The result is a column, so that no later pass takes it for a map and rounds it.
    column = (math.prod(shape), 1), np.dtype(np.float32)
    call = _call(ops.KernelCall(plan, machine, epilogue, [column]), settings, inputs)
    sums = graph.reshape(graph.result(call, 0, *column), shape)
    return graph.reduce("reduce_sum", sums, [parts_axis]) if shape[parts_axis] > 1 else sums


def lower_pixel_sums(machine: Machine, node: Node, op: ops.PixelSums) -> Node:
    """The value of a `PixelSums` node."""
    images, terms, channels = node.shape
    plan = elementwise.plan_sums(machine, images, op.pixels, channels, terms)
    inputs = [*map(Input, map(graph.skip_reshape, node.inputs), op.accesses)]
    shape = images, len(plan.tasks) // images, terms, channels
    return graph.reshape(_sums(machine, plan, op.terms, inputs, shape, 1), node.shape)


def lower_weight_gradient(machine: Machine, node: Node, window: Window) -> Node:
    """The value of a `WeightGradient` node."""
    inputs = _inputs_of(node)
    _, width, depth, outputs = node.shape
    if can_merge_row_taps(window, depth):
        inputs[0], window = _with_merged_row_taps(machine, node.inputs[0], window)
        depth *= width
    plan, partials = weight_gradient.plan(machine, window, depth, outputs)
    sums = _sums(machine, plan, Epilogue(), inputs, (partials, *node.shape), 0)
    return graph.reshape(sums, node.shape)
