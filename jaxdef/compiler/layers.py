"""Convolutions, dense layers and pools in one form: channels last, over a `Window`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxdef.compiler import graph
from jaxdef.compiler.geometry import Axis, Window
from jaxdef.compiler.graph import Node
from jaxdef.compiler.kernels.batched import Course, Products
from jaxdef.compiler.limits import takes_layer
from jaxdef.compiler.views import View
from jaxdef.core.rewrite import perform

POOLS = {"reduce_window_sum": "sum", "reduce_window_max": "max", "select_and_scatter_add": "unpool"}
_MOST_TAPS = 121


class Convolution(NamedTuple):
    window: Window
    groups: int = 1
    precision: Any = None


def _convolve(settings: Convolution, x: Array, kernel: Array) -> Array:
    window, groups, precision = settings
    if groups == 1 and all(axis == Axis(axis.size) for axis in window[1:]):
        return jnp.matmul(x, kernel[0, 0], precision=precision)
    axes = [window.down, window.across]
    if min(*window.down.padding, *window.across.padding) < 0:
        # On a CPU, XLA's convolution reads out of bounds under negative padding.
        edges = [(*axis.padding, axis.spacing - 1) for axis in axes]
        x = lax.pad(x, np.float32(0), [(0, 0, 0), *edges, (0, 0, 0)])
        axes = [axis._replace(padding=(0, 0), spacing=1) for axis in axes]
    return lax.conv_general_dilated(
        x,
        kernel,
        window_strides=[axis.stride for axis in axes],
        padding=[axis.padding for axis in axes],
        lhs_dilation=[axis.spacing for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
        precision=precision,
    )


def convolution(x: Node, kernel: Node, settings: Convolution) -> Node:
    shape = *settings.window.output_shape, kernel.shape[-1]
    return graph.derive("convolution", [x, kernel], shape, partial(_convolve, settings), settings)


def _without_padding(x: Node, window: Window) -> tuple[Node, Window]:
    """Zeros that were put around or between the pixels become the window's own."""
    padded, axes = graph.unreshaped(x), [window.down, window.across]
    if padded.op != "pad" or graph.constant_of(padded.inputs[1]) != 0:
        return x, window
    if any(axis.spacing > 1 for axis in axes) or len(padded.shape) < 3:
        return x, window
    *before, down, across, last = padded.params
    if padded.shape[-3:] != x.shape[1:] or any(any(edges) for edges in (*before, last)):
        return x, window
    for i, (low, high, inner) in enumerate((down, across)):
        if min(low, high, *axes[i].padding) < 0:  # What is cut off must not be read.
            return x, window
        padding = axes[i].padding[0] + low, axes[i].padding[1] + high
        size = padded.inputs[0].shape[i - 3]
        axes[i] = axes[i]._replace(size=size, padding=padding, spacing=inner + 1)
    shape = window.images, axes[0].size, axes[1].size, x.shape[-1]
    return graph.reshape(padded.inputs[0], shape), Window(window.images, *axes)


def _axis(size: Any, taps: Any, stride: Any, padding: Any, spacing: Any, dilation: Any) -> Axis:
    edges = int(padding[0]), int(padding[1])
    return Axis(int(size), int(taps), int(stride), edges, int(spacing), int(dilation))


def read_convolution(operation: JaxprEqn, x: View, kernel: View) -> View | None:
    params = operation.params
    if len(x.shape) != 4 or params["batch_group_count"] != 1 or not kernel.node.fixed:
        return None
    (n, c, *sides), (o, i, *taps), (out_n, out_c, *out_sides) = params["dimension_numbers"]
    images, weights = x.arranged([n, *sides, c]), kernel.arranged([*taps, i, o])
    options = (params[x] for x in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
    window = Window(x.shape[n], *map(_axis, images.shape[1:3], weights.shape[:2], *options))
    images, window = _without_padding(images, window)
    settings = Convolution(window, params["feature_group_count"], params["precision"])
    return View.of(convolution(images, weights, settings), [out_n, *out_sides, out_c])


def read_weight_gradient(operation: JaxprEqn, x: View, gradient: View) -> View | None:
    """The convolution that sums over images and pixels. Only a kernel can run the node."""
    params = operation.params
    if gradient.node.fixed:
        return read_convolution(operation, x, gradient)
    if len(x.shape) != 4 or (params["batch_group_count"], params["feature_group_count"]) != (1, 1):
        return None
    (c, n, *sides), (o, images, *places), (out_c, out_o, *out_taps) = params["dimension_numbers"]
    shape: Any = operation.outvars[0].aval.shape  # type: ignore[attr-defined]
    axes = []
    for i in range(2):
        size, taps, before = x.shape[sides[i]], shape[out_taps[i]], params["padding"][i][0]
        stride, spacing = params["rhs_dilation"][i], params["lhs_dilation"][i]
        reach = (gradient.shape[places[i]] - 1) * stride + (taps - 1) * params["window_strides"][i]
        padding = before, reach - before - (size - 1) * spacing
        axes.append(_axis(size, taps, stride, padding, spacing, params["window_strides"][i]))
    # A convolution with a computed kernel reads the same, but has as many taps as pixels.
    if (window := Window(x.shape[n], *axes)).taps > _MOST_TAPS:
        return None
    inputs, window = _without_padding(x.arranged([n, *sides, c]), window)
    nodes = inputs, gradient.arranged([images, *places, o])
    order = [*out_taps, out_c, out_o]
    node = Node(
        "weight_gradient", nodes, tuple(shape[i] for i in order), inputs.dtype, None, window
    )
    return View.of(node, order) if takes_layer(node) else None


def perform_channels_last(operation: JaxprEqn, inputs: Sequence[Any]) -> list[Array]:
    """On a CPU, XLA's fast convolution needs this layout, and makes it only outside loops."""
    if operation.primitive.name != "conv_general_dilated":
        return perform(operation, inputs)
    (n, c, *sides), (o, i, *taps), (out_n, out_c, *out_sides) = operation.params[
        "dimension_numbers"
    ]
    x, kernel = lax.transpose(inputs[0], (n, *sides, c)), lax.transpose(inputs[1], (*taps, i, o))
    last = x.ndim - 1
    maps = 0, last, *range(1, last)
    numbers = lax.ConvDimensionNumbers(maps, (last, last - 1, *range(last - 1)), maps)
    (y,) = perform(operation, [x, kernel], dimension_numbers=numbers)
    return [jnp.moveaxis(y, range(y.ndim), (out_n, *out_sides, out_c))]


def read_dense(operation: JaxprEqn, left: View, right: View) -> View | None:
    summed, batch = operation.params["dimension_numbers"]
    if len(batch[0]) or not len(summed[0]) or left.node.fixed == right.node.fixed:
        return None
    sides, own = (left, right), int(left.node.fixed)
    x, kernel = sides[own], sides[1 - own]
    pairs = sorted(
        zip(summed[own], summed[1 - own], strict=True), key=lambda p: x.order().index(p[0])
    )
    inner, kernel_inner = ([int(axis) for axis in axes] for axes in zip(*pairs, strict=True))
    rows = [axis for axis in x.order() if axis not in inner]
    columns = [axis for axis in kernel.order() if axis not in kernel_inner]
    row_sizes, column_sizes = [x.shape[i] for i in rows], [kernel.shape[i] for i in columns]
    count, depth = math.prod(row_sizes), math.prod(x.shape[i] for i in inner)
    product = convolution(
        graph.reshape(x.arranged(rows + inner), (count, 1, 1, depth)),
        graph.reshape(
            kernel.arranged(kernel_inner + columns), (1, 1, depth, math.prod(column_sizes))
        ),
        Convolution(Window(count, Axis(1), Axis(1)), 1, operation.params["precision"]),
    )
    # The result has the left operand's free axes first.
    row_start, column_start = (len(columns), 0) if own else (0, len(rows))
    order = [row_start + sorted(rows).index(axis) for axis in rows]
    order += [column_start + sorted(columns).index(axis) for axis in columns]
    return View.of(graph.reshape(product, row_sizes + column_sizes), order)


def read_products(operation: JaxprEqn, *sides: View) -> View | None:
    """A batch of matrix products of two variables. Only a kernel can run the node."""
    summed, batch = operation.params["dimension_numbers"]
    if not len(batch[0]):
        return read_dense(operation, *sides)
    shape: Any = operation.outvars[0].aval.shape  # type: ignore[attr-defined]
    # Each side's axes as the result's, with −1 for the one that is summed.
    names: list[dict[int, int]] = []
    for x, own_summed, own_batch in zip(sides, summed, batch, strict=True):
        free = [i for i in range(len(x.shape)) if i not in (*own_summed, *own_batch)]
        start = len(shape) - len(free) if names else len(own_batch)
        named = {axis: i for i, axis in enumerate(own_batch)} | {
            x: start + i for i, x in enumerate(free)
        }
        names.append({named.get(i, -1): i for i in x.order() if x.shape[i] > 1})
        if (
            len(own_summed) != 1
            or -1 not in names[-1]
            or sum(i >= len(own_batch) for i in names[-1]) != 1
        ):
            return None
    # Heads that were split off the channels, as in attention's values, stay so in the result.
    split_off = [[*x][-1] == max(x) and [*x][-2] != -1 for x in names]
    left, right = (1, 0) if split_off[0] and not split_off[1] else (0, 1)
    row, column = max(names[left]), max(names[right])
    order = [row if i == -1 else i for i in names[right]]
    if not split_off[right]:
        order = [*sorted(set(order) - {row, column}), row, column]

    def course(axis: int) -> Course:
        size = sides[0].shape[names[0][-1]] if axis == -1 else shape[axis]
        in_left, in_right = (sides[i].stride(names[i].get(axis, -1)) for i in (left, right))
        later = order[order.index(axis) + 1 : -1] if axis in order else []
        return Course(size, in_left, in_right, math.prod(shape[i] for i in later))

    shared = tuple(course(axis) for axis in order if axis not in (row, column))
    products = Products(shared, course(row), course(-1), course(column))
    nodes = tuple(graph.unreshaped(sides[i].node) for i in (left, right))
    node = Node("batched", nodes, tuple(shape[i] for i in order), nodes[0].dtype, None, products)
    return View(node, shape, tuple(order)) if takes_layer(node) else None


def _pool(how: str, sources: Sequence[Node], window: Window) -> Node:
    shape = *window.output_shape, sources[0].shape[-1]
    return Node("pool", tuple(sources), shape, sources[0].dtype, None, (how, window))


def read_pool(operation: JaxprEqn, *inputs: View) -> View | None:
    """Only a kernel can run the node that this makes."""
    params, x, how = operation.params, inputs[-1], POOLS[operation.primitive.name]
    ones = (1,) * len(x.shape)
    options = [params[x] for x in ("window_dimensions", "window_strides", "padding")]
    options += [params.get(x, ones) for x in ("base_dilation", "window_dilation")]
    axes = [*map(_axis, x.shape, *options)]
    sides = [i for i in x.order() if axes[i] != Axis(x.shape[i])]
    others = [i for i in x.order() if i not in sides]
    if len(sides) != 2 or not others or (how == "unpool" and params["select_prim"].name != "ge"):
        return None
    order = [*others[:-1], *sides, others[-1]]
    window = Window(math.prod(x.shape[i] for i in others[:-1]), *(axes[i] for i in sides))
    *gradient, images = (
        graph.reshape(y.arranged(order), [window.images, *(y.shape[i] for i in order[-3:])])
        for y in inputs
    )
    if how == "unpool":
        backward = Window(window.images, window.down.transposed(), window.across.transposed())
        node = _pool(how, [*gradient, _pool("argmax", [images], window)], backward)
    else:
        images, window = _without_padding(images, window) if how == "sum" else (images, window)
        node = _pool(how, [images], window)
    shape = [*(x.shape[i] for i in others[:-1]), *node.shape[1:]]
    return View.of(graph.reshape(node, shape), order) if takes_layer(node) else None
