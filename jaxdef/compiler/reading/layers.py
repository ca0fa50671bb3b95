"""The reader's rules for convolutions, matrix products and pools.

Each rule brings its layer into one standard form, with NHWC maps and a `Window`, whatever order of
axes the model used. It returns None for a layer that does not fit, which is then left to XLA.
`backward` says that the equation belongs to a backward pass.
"""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels.batched_matmul import MatmulAxis, MatmulLayout
from jaxdef.compiler.kernels.pooling import Reduction
from jaxdef.compiler.limits import supports_layer
from jaxdef.compiler.reading.views import View
from jaxdef.compiler.windows import Axis, Window

POOLS: dict[str, Reduction] = {
    "reduce_window_sum": "sum",
    "reduce_window_max": "max",
    "select_and_scatter_add": "unpool",
}
# The largest window, 11×11, whose weight gradient is recognised.
_MOST_TAPS = 121
# The label of a matrix product's contracted axis. The others are labelled as axes of the result.
_CONTRACTED = -1


def _result_shape(equation: JaxprEqn) -> tuple[int, ...]:
    aval: Any = equation.outvars[0].aval
    return aval.shape


def _axis(size: Any, taps: Any, stride: Any, padding: Any, spacing: Any, dilation: Any) -> Axis:
    """An `Axis` of Python integers, from a jaxpr's parameters, which may be NumPy's."""
    edges = int(padding[0]), int(padding[1])
    return Axis(int(size), int(taps), int(stride), edges, int(spacing), int(dilation))


def _absorb_padding(x: Node, window: Window) -> tuple[Node, Window]:
    """If `x` is a map that was padded with zeros, the unpadded map and a window that pads it."""
    padded = graph.skip_reshape(x)
    match padded:
        case Node(ops.Pad([*batch, down, across, channels]), [source, value]):
            pads_only_pixels = not any(any(edges) for edges in (*batch, channels))
            is_same_map = padded.shape[-3:] == x.shape[1:]
            if not (pads_only_pixels and is_same_map and graph.literal_value(value) == 0):
                return x, window
        case _:
            return x, window
    axes = []
    sizes = source.shape[-3:-1]
    for axis, size, (low, high, inner) in zip(window.axes, sizes, (down, across), strict=True):
        # Negative padding crops pixels, which a sum of the two paddings could bring back.
        if axis.spacing > 1 or min(low, high, *axis.padding) < 0:
            return x, window
        padding = axis.padding[0] + low, axis.padding[1] + high
        axes.append(axis._replace(size=size, padding=padding, spacing=inner + 1))
    return graph.reshape(source, (window.images, *sizes, x.shape[-1])), Window(window.images, *axes)


def read_convolution(
    equation: JaxprEqn, x: View, weights: View, backward: bool = False
) -> View | None:
    """A two-dimensional convolution with fixed weights."""
    params = equation.params
    if len(x.shape) != 4 or params["batch_group_count"] != 1 or not weights.node.fixed:
        return None
    (n, c, *sides), (o, i, *taps), (out_n, out_c, *out_sides) = params["dimension_numbers"]
    nhwc, hwio = x.as_node([n, *sides, c]), weights.as_node([*taps, i, o])
    options = (
        params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    )
    window = Window(x.shape[n], *map(_axis, nhwc.shape[1:3], hwio.shape[:2], *options))
    nhwc, window = _absorb_padding(nhwc, window)
    op = ops.Convolution(window, params["feature_group_count"], params["precision"], backward)
    return View.of(graph.convolution(op, nhwc, hwio), [out_n, *out_sides, out_c])


def read_weight_gradient(equation: JaxprEqn, x: View, gradient: View) -> View | None:
    """Any convolution of a training step: a gradient for the weights, or else an ordinary one.

    JAX writes that gradient as a convolution of the layer's input with its output's gradient, in
    which the batch and the channels have swapped roles, as have the stride and the dilation. This
    recovers the window of the layer itself.
    """
    params = equation.params
    if gradient.node.fixed:
        return read_convolution(equation, x, gradient)
    if len(x.shape) != 4 or (params["batch_group_count"], params["feature_group_count"]) != (1, 1):
        return None
    (c, n, *sides), (o, images, *pixels), (out_c, out_o, *out_taps) = params["dimension_numbers"]
    shape = _result_shape(equation)
    axes = []
    for i in range(2):
        size, taps, before = x.shape[sides[i]], shape[out_taps[i]], params["padding"][i][0]
        stride, dilation = params["rhs_dilation"][i], params["window_strides"][i]
        spacing = params["lhs_dilation"][i]
        reach = (gradient.shape[pixels[i]] - 1) * stride + (taps - 1) * dilation
        padding = before, reach - before - (size - 1) * spacing
        axes.append(_axis(size, taps, stride, padding, spacing, dilation))
    window = Window(x.shape[n], *axes)
    # A convolution with computed weights looks the same, but would have as many taps as pixels.
    if window.taps > _MOST_TAPS:
        return None
    nhwc, window = _absorb_padding(x.as_node([n, *sides, c]), window)
    inputs = nhwc, gradient.as_node([images, *pixels, o])
    order = [*out_taps, out_c, out_o]
    node = Node(ops.WeightGradient(window), inputs, tuple(shape[i] for i in order), nhwc.dtype)
    return View.of(node, order) if supports_layer(node) else None


def read_dense(equation: JaxprEqn, left: View, right: View, backward: bool = False) -> View | None:
    """An unbatched product with one fixed operand, as a 1×1 convolution."""
    (left_summed, right_summed), (batch, _) = equation.params["dimension_numbers"]
    if len(batch) or not len(left_summed) or left.node.fixed == right.node.fixed:
        return None
    if left.node.fixed:
        x, weights, pairs = right, left, zip(right_summed, left_summed, strict=True)
    else:
        x, weights, pairs = left, right, zip(left_summed, right_summed, strict=True)
    # Take the contracted axes in the order in which x stores them, to spare it a transpose.
    summed = sorted(pairs, key=lambda pair: x.order().index(pair[0]))
    x_summed = [int(axis) for axis, _ in summed]
    weights_summed = [int(axis) for _, axis in summed]
    rows = [axis for axis in x.order() if axis not in x_summed]
    columns = [axis for axis in weights.order() if axis not in weights_summed]
    row_sizes, column_sizes = [x.shape[i] for i in rows], [weights.shape[i] for i in columns]
    count, depth = math.prod(row_sizes), math.prod(x.shape[i] for i in x_summed)
    product = graph.convolution(
        ops.Convolution(Window(count, Axis(1), Axis(1)), 1, equation.params["precision"], backward),
        graph.reshape(x.as_node(rows + x_summed), (count, 1, 1, depth)),
        graph.reshape(
            weights.as_node(weights_summed + columns), (1, 1, depth, math.prod(column_sizes))
        ),
    )
    # In the equation's result, the left operand's free axes come first.
    row_start, column_start = (len(columns), 0) if left.node.fixed else (0, len(rows))
    order = [row_start + sorted(rows).index(axis) for axis in rows]
    order += [column_start + sorted(columns).index(axis) for axis in columns]
    return View.of(graph.reshape(product, row_sizes + column_sizes), order)


def _label_axes(
    x: View, summed: Sequence[int], batch: Sequence[int], first_free: int
) -> dict[int, int] | None:
    """An operand's axes by their labels, in storage order, without those of length 1.

    An axis's label is its place in the result, or `_CONTRACTED`. The operand's free axes start at
    `first_free` in the result. Returns None unless the operand is a batch of matrices.
    """
    free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *batch)]
    labels = {axis: i for i, axis in enumerate(batch)}
    labels |= {axis: first_free + i for i, axis in enumerate(free)}
    axes = {labels.get(axis, _CONTRACTED): axis for axis in x.order() if x.shape[axis] > 1}
    has_one_free_axis = sum(label >= len(batch) for label in axes) == 1
    return axes if len(summed) == 1 and _CONTRACTED in axes and has_one_free_axis else None


def _has_split_heads(axes: dict[int, int]) -> bool:
    """Whether an operand is stored with a batch axis and then its free axis last.

    Attention's values are: their heads were split off the channels.
    """
    *_, second_last, last = axes
    return last == max(axes) and second_last != _CONTRACTED


def _fitness_for_columns(x: View, axes: dict[int, int]) -> tuple[bool, bool, bool, int]:
    """Larger for the operand whose free axis is more likely to be a head's channels than tokens."""
    size, depth = x.shape[axes[max(axes)]], x.shape[axes[_CONTRACTED]]
    return _has_split_heads(axes), size != depth, size % 8 == 0, -size


def read_matmul(equation: JaxprEqn, left: View, right: View, backward: bool = False) -> View | None:
    """Any matrix product where there are kernels: a batched one, or else a dense layer."""
    (left_summed, right_summed), (left_batch, right_batch) = equation.params["dimension_numbers"]
    if not len(left_batch):
        return read_dense(equation, left, right, backward)
    shape = _result_shape(equation)
    right_free = len(right.shape) - len(right_summed) - len(right_batch)
    left_axes = _label_axes(left, left_summed, left_batch, len(left_batch))
    right_axes = _label_axes(right, right_summed, right_batch, len(shape) - right_free)
    if left_axes is None or right_axes is None:
        return None

    # Choose the result's layout. If an operand has split heads, it becomes the kernel's right
    # operand and the result is laid out like it, so that merging the heads needs no transpose.
    # Where both could give the columns, as in the gradients of keys and values, the channels do.
    pairs = (left, left_axes), (right, right_axes)
    left_fitness, right_fitness = (_fitness_for_columns(*x) for x in pairs)
    is_free_axis_last = [*left_axes][-1] == max(left_axes)
    if is_free_axis_last and left_fitness > right_fitness:
        left, right = right, left
        left_axes, right_axes = right_axes, left_axes
    row, column = max(left_axes), max(right_axes)
    order = [row if label == _CONTRACTED else label for label in right_axes]
    if not _has_split_heads(right_axes):
        order = [*sorted(set(order) - {row, column}), row, column]

    def describe(label: int) -> MatmulAxis:
        # The result's stride is counted in rows, and so leaves out the last axis.
        inner = order[order.index(label) + 1 : -1] if label in order else []
        return MatmulAxis(
            size=left.shape[left_axes[label]] if label == _CONTRACTED else shape[label],
            left=left.stride(left_axes[label]) if label in left_axes else 0,
            right=right.stride(right_axes[label]) if label in right_axes else 0,
            result=math.prod(shape[i] for i in inner),
        )

    batch = tuple(describe(label) for label in order if label not in (row, column))
    op = ops.BatchedMatmul(
        MatmulLayout(batch, describe(row), describe(_CONTRACTED), describe(column))
    )
    inputs = graph.skip_reshape(left.node), graph.skip_reshape(right.node)
    node = Node(op, inputs, tuple(shape[i] for i in order), inputs[0].dtype)
    return View(node, shape, tuple(order)) if supports_layer(node) else None


def _pool(reduction: Reduction, inputs: Sequence[Node], window: Window) -> Node:
    shape = *window.output_shape, inputs[0].shape[-1]
    return Node(ops.Pool(reduction, window), tuple(inputs), shape, inputs[0].dtype)


def read_pool(equation: JaxprEqn, *inputs: View) -> View | None:
    """A sum or max pool over two axes, or a max pool's gradient.

    The pooled array is the last input. For a gradient, the first is that of the pool's result.
    """
    params, x, reduction = equation.params, inputs[-1], POOLS[equation.primitive.name]
    ones = (1,) * len(x.shape)
    options = [params[name] for name in ("window_dimensions", "window_strides", "padding")]
    options += [params.get(name, ones) for name in ("base_dilation", "window_dilation")]
    axes = [*map(_axis, x.shape, *options)]
    pooled = [i for i in x.order() if axes[i] != Axis(x.shape[i])]
    others = [i for i in x.order() if i not in pooled]
    if len(pooled) != 2 or not others:
        return None
    if reduction == "unpool" and params["select_prim"].name != "ge":
        return None
    # Of the other axes, the innermost serves as the channels, and the rest as the batch.
    *batch, channels = others
    order = [*batch, *pooled, channels]
    window = Window(math.prod(x.shape[i] for i in batch), *(axes[i] for i in pooled))
    *gradient, nhwc = (
        graph.reshape(y.as_node(order), [window.images, *(y.shape[i] for i in order[-3:])])
        for y in inputs
    )
    if reduction == "unpool":
        backward = Window(window.images, window.down.transposed(), window.across.transposed())
        node = _pool("unpool", [*gradient, _pool("argmax", [nhwc], window)], backward)
    else:
        if reduction == "sum":
            nhwc, window = _absorb_padding(nhwc, window)
        node = _pool(reduction, [nhwc], window)
    shape = [*(x.shape[i] for i in batch), *node.shape[1:]]
    return View.of(graph.reshape(node, shape), order) if supports_layer(node) else None
