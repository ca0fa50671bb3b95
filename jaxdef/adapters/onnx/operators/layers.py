"""The rules for products, convolutions, pools, normalisation and resizing."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdef.adapters.onnx import runtime
from jaxdef.adapters.onnx.tensors import Tensor, UnsupportedError, call, whole_numbers

Sizes = Sequence[int]

# The first version of Resize that has `axes` and `antialias`.
_RESIZE_VERSION = 18


class _Window(NamedTuple):
    """A convolution's or a pool's window, with an entry for each axis of the map."""

    size: Sizes
    strides: Sizes
    edges: Sequence[tuple[int, int]]
    dilations: Sizes


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    """Padding split between the two ends. The odd pixel goes where `auto_pad` says."""
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _window(
    x: Tensor,
    kernel_shape: Sizes,
    strides: Sizes = (),
    pads: Sizes = (),
    dilations: Sizes = (),
    auto_pad: str = "NOTSET",
) -> _Window:
    rank = len(kernel_shape)
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    edges = list(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], kernel_shape, strides, dilations, strict=True)
        totals = [(n - 1) // s * s + (k - 1) * d + 1 - n for n, k, s, d in axes]
        edges = [_halves(max(total, 0), auto_pad) for total in totals]
    return _Window(kernel_shape, strides, edges, dilations)


def convolution(
    x: Tensor,
    kernel: Any,
    bias: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    **window: Any,
) -> Tensor:
    _, strides, edges, dilations = _window(x, kernel.shape[2:], **window)
    return call("convolution", x, kernel, bias, strides, edges, dilations, False, [0], group)


def _transposed_convolution(
    x: Tensor,
    kernel: Any,
    bias: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    auto_pad: str = "NOTSET",
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    **window: Any,
) -> Tensor:
    size, strides, edges, dilations = _window(x, kernel.shape[2:], **window)
    extra = output_padding or [0] * len(size)
    if auto_pad.startswith("SAME") and not output_shape:
        output_shape = [n * s for n, s in zip(x.shape[2:], strides, strict=True)]
    if output_shape:
        wanted = output_shape[-len(size) :]
        axes = zip(x.shape[2:], size, strides, dilations, extra, wanted, strict=True)
        totals = [(n - 1) * s + (k - 1) * d + 1 + e - m for n, k, s, d, e, m in axes]
        edges = [_halves(total, auto_pad) if total > 0 else (0, total) for total in totals]
    return call("convolution", x, kernel, bias, strides, edges, dilations, True, extra, group)


def _pooled(x: Tensor, window: _Window, pool: Callable[[Tensor, _Window], Tensor]) -> Tensor:
    """Apply a two-dimensional pool. A row is pooled as a map of one row."""
    if x.ndim == 4:
        return pool(x, window)
    if x.ndim != 3:
        raise UnsupportedError("it pools over more than two axes")
    size, strides, edges, dilations = window
    window = _Window([1, *size], [1, *strides], [(0, 0), *edges], [1, *dilations])
    return call("squeeze", pool(call("unsqueeze", x, 2), window), 2)


def _max_pool(x: Tensor, ceil_mode: int = 0, storage_order: int = 0, **window: Any) -> Tensor:
    def pool(x: Tensor, window: _Window) -> Tensor:
        return call("max_pool2d_with_indices", x, *window, bool(ceil_mode))

    return _pooled(x, _window(x, **window), pool)


def average_pool(
    x: Tensor, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Tensor:
    def pool(x: Tensor, window: _Window) -> Tensor:
        if max(window.dilations) > 1:
            raise UnsupportedError("it is dilated")
        return call("avg_pool2d", x, *window[:3], bool(ceil_mode), bool(count_include_pad))

    return _pooled(x, _window(x, **window), pool)


def general_product(
    a: Any,
    b: Any,
    c: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a = a.swapaxes(-1, -2) if transA else a
    if transB and b.ndim == 2:
        product = call("linear", a, b)
    else:
        product = call("mm", a, b.swapaxes(-1, -2) if transB else b)
    product = product if alpha == 1 else product * alpha
    return product if c is None else product + (c if beta == 1 else c * beta)


def _batch_norm(
    x: Tensor,
    scale: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Tensor:
    is_training = bool(training_mode)
    return call("native_batch_norm", x, scale, bias, mean, variance, is_training, 0.0, epsilon)


def _group_norm(
    x: Tensor,
    scale: Any,
    bias: Any,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """Before version 21, there was one scale for each group, and not for each channel."""
    count, channels, *size = x.shape
    scale, bias = (
        y if y.shape == (channels,) else y.repeat(channels // num_groups) for y in (scale, bias)
    )
    sizes = count, channels, math.prod(size), num_groups
    return call("native_group_norm", x, scale, bias, *sizes, epsilon)


def _instance_norm(x: Tensor, scale: Any, bias: Any, epsilon: float = 1e-5) -> Tensor:
    """PyTorch exports a group norm as this, on a reshaped map. The kernels need the map itself."""
    groups, source = x.shape[1], x.arguments[0] if x.operator == "view" else x
    if source.ndim < 3 or source.shape[0] != x.shape[0] or source.shape[1] % groups:
        source = x
    return _group_norm(source, scale, bias, groups, epsilon).reshape(x.shape)


def layer_norm(
    x: Tensor,
    scale: Any,
    bias: Any = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return call("native_layer_norm", x, x.shape[axis:], scale, bias, epsilon)


def _local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    edges = [0, 0] * (x.ndim - 2) + [(size - 1) // 2, size // 2]
    squares = call("constant_pad_nd", x * x, edges)
    shifted = (call("slice", squares, 1, start, start + x.shape[1]) for start in range(size))
    return x * call("pow", functools.reduce(operator.add, shifted) * (alpha / size) + bias, -beta)


def _resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    axes: Sizes = (),
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: Any,
) -> Tensor:
    """Along each axis, resizing is a matrix product. ONNX Runtime's own way gives the matrix."""
    crops = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or keep_aspect_ratio_policy != "stretch":
        raise UnsupportedError("it crops, or keeps the aspect ratio")
    by_size = sizes is not None and sizes.size > 0
    whole_numbers(sizes if by_size else scales)  # Refuse those that depend on the image.
    for axis, wanted in zip(axes or range(x.ndim), sizes if by_size else scales, strict=True):
        length = x.shape[axis]
        if wanted == (length if by_size else 1):
            continue
        # Each channel holds one pixel's indicator, as a single row.
        identity = np.eye(length, dtype=np.float32)[None, :, None]
        if by_size:
            inputs = [identity, None, None, np.array([1, length, 1, wanted], np.int64)]
        else:
            inputs = [identity, None, np.array([1, 1, 1, wanted], np.float32)]
        (matrix,) = runtime.evaluate("Resize", inputs, attributes, _RESIZE_VERSION)
        x = call("mm", x.swapaxes(axis, -1), matrix[0, :, 0]).swapaxes(axis, -1)
    return x


def upsample(x: Tensor, scales: Any, mode: str = "nearest") -> Tensor:
    """Resizing as it was before version 11."""
    scales = np.asarray(scales, np.float32)
    return _resize(
        x,
        scales=scales,
        mode=mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="ceil" if scales.min() < 1 else "floor",
    )


RULES: dict[str, Callable[..., Any]] = {
    "Conv": convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": _max_pool,
    "AveragePool": average_pool,
    "MatMul": general_product,
    "Gemm": general_product,
    "Einsum": lambda *inputs, equation: call("einsum", equation.replace(" ", ""), inputs),
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": layer_norm,
    "LRN": _local_response_norm,
    "Resize": _resize,
    "Upsample": upsample,
}
