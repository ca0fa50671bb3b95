"""The rules for products, convolutions, pools, normalisation and attention."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Sizes = Sequence[int]
Padding = Sizes | Sequence[tuple[int, int]] | int


def _each(sizes: Sizes | int, rank: int) -> tuple[int, ...]:
    """One size for each of `rank` axes, where PyTorch allows a single size for all."""
    sizes = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return sizes * rank if len(sizes) == 1 else sizes


def _pairs(padding: Padding, rank: int) -> list[tuple[int, int]]:
    """The padding before and after each axis. Only ONNX gives two numbers for an axis."""
    sizes: Any = padding
    return [p if isinstance(p, tuple) else (p, p) for p in _each(sizes, rank)]


def _by_channel(vector: Array, like: Array) -> Array:
    """A vector, shaped to broadcast along axis 1 of `like`."""
    return lax.broadcast_in_dim(vector, (1, len(vector)) + (1,) * (like.ndim - 2), (1,))


def _convolution(
    x: Array,
    kernel: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Array:
    """A convolution of any rank. A transposed one is a convolution of the dilated input."""
    size = kernel.shape[2:]
    stride, dilation, output_padding = (
        _each(sizes, len(size)) for sizes in (stride, dilation, output_padding)
    )
    edges, input_dilation = _pairs(padding, len(size)), None
    if transposed:
        kernel = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
        kernel = lax.rev(kernel.reshape(-1, *kernel.shape[2:]), range(2, x.ndim))
        axes = zip(dilation, size, edges, output_padding, strict=True)
        edges = [(d * (k - 1) - low, d * (k - 1) - high + e) for d, k, (low, high), e in axes]
        stride, input_dilation = (1,) * len(size), stride
    y = lax.conv_general_dilated(
        x, kernel, stride, edges, input_dilation, dilation, feature_group_count=groups
    )
    return y if bias is None else y + _by_channel(bias, y)


def _edges(
    shape: Sizes, reach: Sizes, stride: Sizes, padding: Padding, ceil_mode: bool
) -> list[tuple[int, int]]:
    """A pool's padding on each axis, with the extra at the end that `ceil_mode` needs."""
    edges, pairs = [], _pairs(padding, len(shape))
    for size, window, step, (low, high) in zip(shape, reach, stride, pairs, strict=True):
        span = low + size + high - window
        # A window that is added by rounding up must start inside the image.
        added = ceil_mode and span % step and (span // step + 1) * step < size + low
        edges.append((low, high + (-span % step if added else 0)))
    return edges


def _max_pool(
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Padding = 0,
    dilation: Sizes | int = 1,
    ceil_mode: bool = False,
) -> Array:
    size, stride, dilation = (_each(sizes, 2) for sizes in (size, stride or size, dilation))
    reach = [d * (k - 1) + 1 for d, k in zip(dilation, size, strict=True)]
    ones = (1,) * (x.ndim - 2)
    edges = [(0, 0)] * len(ones) + _edges(x.shape[-2:], reach, stride, padding, ceil_mode)
    if dilation == (1, 1):
        return lax.reduce_window(x, -np.inf, lax.max, ones + size, ones + stride, edges)
    # JAX cannot differentiate a dilated max pool, so stack a slice for each tap.
    x = jnp.pad(x, edges, constant_values=-np.inf)
    rows, columns = (
        [slice(i * d, n - r + i * d + 1, s) for i in range(k)]
        for n, r, k, s, d in zip(x.shape[-2:], reach, size, stride, dilation, strict=True)
    )
    windows = jnp.stack([x[..., i, j] for i in rows for j in columns])
    return jnp.take_along_axis(windows, windows.argmax(0, keepdims=True), 0)[0]


def _average_pool(
    rank: int,
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Array:
    """Window sums, divided by how many pixels each window counts at its position."""
    size, stride, pairs = _each(size, rank), _each(stride or size, rank), _pairs(padding, rank)
    shape, ones = x.shape[-rank:], (1,) * (x.ndim - rank)
    edges = [(0, 0)] * len(ones) + _edges(shape, size, stride, padding, ceil_mode)
    if size == shape and not np.any(edges):
        return x.sum(tuple(range(-rank, 0)), keepdims=True) / (divisor or math.prod(size))
    sums = lax.reduce_window(x, 0.0, lax.add, ones + size, ones + stride, edges)
    areas = np.ones((), np.float32)
    for n, outputs, k, s, p in zip(shape, sums.shape[-rank:], size, stride, pairs, strict=True):
        starts, (low, high) = np.arange(outputs) * s - p[0], p if count_padding else (0, 0)
        counts = np.minimum(starts + k, n + high) - np.maximum(starts, -low)
        areas = areas[..., None] * counts.astype(np.float32)
    return sums / (divisor or (float(areas.flat[0]) if np.ptp(areas) == 0 else areas))


def _adaptive_max_pool(x: Array, size: Sizes) -> Array:
    if all(n % k == 0 for n, k in zip(x.shape[-2:], size, strict=True)):
        return _max_pool(x, [n // k for n, k in zip(x.shape[-2:], size, strict=True)])
    # Pool within rows first, so that a tie goes to the pixel that PyTorch meets first.
    for axis in (-1, -2):
        n, count, bins = x.shape[axis], size[axis], []
        for i in range(count):
            part = lax.slice_in_dim(x, i * n // count, -(-(i + 1) * n // count), axis=x.ndim + axis)
            bins.append(_max_pool(part, (1, part.shape[-1]) if axis == -1 else (part.shape[-2], 1)))
        x = jnp.concatenate(bins, axis)
    return x


def _standardised(x: Array, axes: Sizes, eps: float) -> Array:
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(axes, keepdims=True) + eps)


def _affine(x: Array, scale: Array | None, shift: Array | None) -> Array:
    x = x if scale is None else x * _by_channel(scale, x)
    return x if shift is None else x + _by_channel(shift, x)


def _batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> Array:
    if training:  # Instance norm calls it in this way, even in evaluation mode.
        return _affine(_standardised(x, (0, *range(2, x.ndim)), eps), weight, bias)
    scale = lax.rsqrt(variance + eps)
    scale = scale if weight is None else scale * weight
    return _affine(x, scale, -mean * scale if bias is None else bias - mean * scale)


def _layer_norm(
    x: Array, shape: Sizes, weight: Array | None, bias: Array | None, eps: float
) -> Array:
    x = _standardised(x, tuple(range(x.ndim - len(shape), x.ndim)), eps)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _group_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    count: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Array:
    def group_mean(y: Array) -> Array:
        """Over the pixels first, so that the map keeps its shape, and the kernels can sum it."""
        means = y.mean(tuple(range(2, y.ndim))).reshape(len(y), groups, -1).mean(2, keepdims=True)
        repeated = jnp.broadcast_to(means, (len(y), groups, channels // groups))
        return repeated.reshape(len(y), channels, *(1,) * (y.ndim - 2))

    centred = x - group_mean(x)
    return _affine(centred * lax.rsqrt(group_mean(centred * centred) + eps), weight, bias)


def _safe_softmax(x: Array, axis: int, dtype: Any = None) -> Array:
    """A softmax that gives zeros, and not NaN, for a row that is masked throughout."""
    masked = jnp.isneginf(x).all(axis, keepdims=True)
    return jnp.where(masked, 0, jax.nn.softmax(jnp.where(masked, 0, x), axis))


def _attention(
    query: Array,
    key: Array,
    value: Array,
    dropout: float = 0,
    causal: bool = False,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> Array:
    """Scaled dot-product attention. Several query heads may share a key and value head."""
    if (shared := query.shape[-3] // key.shape[-3]) > 1:
        key, value = (jnp.repeat(x, shared, -3) for x in (key, value))
    query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    heads, last = tuple(range(query.ndim - 2)), query.ndim - 1
    scores = lax.dot_general(query, key, (((last,), (last,)), (heads, heads)))
    if causal:
        scores = jnp.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)
    if attn_mask is None:
        return jax.nn.softmax(scores) @ value
    masked = jnp.isneginf(attn_mask).all(-1, keepdims=True)
    return jnp.where(masked, 0, jax.nn.softmax(scores + jnp.where(masked, 0, attn_mask)) @ value)


def _attention_on_cuda(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    keep_sums: bool,
    dropout: float = 0,
    causal: bool = False,
    scale: float | None = None,
) -> Array:
    return _attention(query, key, value, dropout, causal, mask, scale)


def _add_product(bias: Array, x: Array, y: Array, beta: float = 1, alpha: float = 1) -> Array:
    """`beta * bias + alpha * (x @ y)`."""
    product = x @ y if alpha == 1 else alpha * (x @ y)
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = lax.dot_general(x, weight, (((x.ndim - 1,), (weight.ndim - 1,)), ((), ())))
    return y if bias is None else y + bias


def _unfold(x: Array, size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Array:
    edges = [(p, p) for p in padding]
    patches = lax.conv_general_dilated_patches(x, size, stride, edges, rhs_dilation=dilation)
    return patches.reshape(*patches.shape[:2], -1)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), jnp.matmul),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _add_product),
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm"), _batch_norm),
    "linear": _linear,
    "einsum": lambda equation, operands: jnp.einsum(equation, *operands),
    "convolution": _convolution,
    "im2col": _unfold,
    "max_pool2d_with_indices": _max_pool,
    "avg_pool2d": partial(_average_pool, 2),
    "avg_pool3d": partial(_average_pool, 3),
    "adaptive_max_pool2d": _adaptive_max_pool,
    "resample": lambda x, rows, columns: jnp.einsum("...hw,hy,wx->...yx", x, rows, columns),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_softmax": lambda x, axis, widen: jax.nn.softmax(x, axis),
    "_log_softmax": lambda x, axis, widen: jax.nn.log_softmax(x, axis),
    "_safe_softmax": _safe_softmax,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_efficient_attention": _attention_on_cuda,
}
