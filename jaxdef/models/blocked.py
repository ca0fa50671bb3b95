"""The same convolution, rearranged for XLA's CPU kernels.

Those are slow on few channels, as in a network's first layer. Moving blocks of pixels into the
channels gives an equal convolution with more of them. From 32 channels on it gains nothing.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.core.backend import on_cpu, searches_with_onednn

_THIN, _NARROW = 4, 16
_LAYOUT = "NHWC", "HWIO", "NHWC"
_COLUMNS_AT_ONCE = 4


def _to_blocks(x: Array, rows: int, columns: int) -> Array:
    count, height, width, channels = x.shape
    x = x.reshape(count, height // rows, rows, width // columns, columns * channels)
    return x.swapaxes(2, 3).reshape(count, height // rows, width // columns, -1)


def blocked_conv(x: Array, kernel: Array, stride: int, pad: int, group: int) -> Array:
    """An NHWC convolution that computes `group` output columns at each position."""
    size = len(kernel)
    height, width = ((side + 2 * pad - size) // stride + 1 for side in x.shape[1:3])
    block = stride, stride * group
    taps = -(-size // block[0]), -(-(size + stride * (group - 1)) // block[1])
    spare = [count * side - size for count, side in zip(taps, block, strict=True)]
    shifted = [
        jnp.pad(kernel, ((0, spare[0]), (shift, spare[1] - shift), (0, 0), (0, 0)))
        for shift in range(0, block[1], stride)
    ]
    filters = _to_blocks(jnp.concatenate(shifted, -1).transpose(3, 0, 1, 2), *block)

    positions = height, -(-width // group)
    edges = [
        (pad, (positions[i] + taps[i] - 1) * block[i] - x.shape[i + 1] - pad, 0) for i in (0, 1)
    ]
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    y = _plain(_to_blocks(x, *block), filters.transpose(1, 2, 3, 0), 1, 0)
    return y.reshape(len(y), height, -1, kernel.shape[-1])[:, :, :width]


def _plain(x: Array, kernel: Array, stride: int, pad: int) -> Array:
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), [(pad, pad)] * 2, dimension_numbers=_LAYOUT
    )


def _pairs(x: Array, kernel: Array) -> Array:
    shifted = [jnp.pad(kernel, ((0, 0), edges, (0, 0), (0, 0))) for edges in ((0, 1), (1, 0))]
    y = jax.lax.conv_general_dilated(
        x, jnp.concatenate(shifted, -1), (1, 2), [(1, 1)] * 2, dimension_numbers=_LAYOUT
    )
    return y.reshape(*x.shape[:3], -1)


def _pairs_tangent(tangent: Array, y: Array, x: Array, kernel: Array) -> Array:
    # Reverse mode transposes this once more, which gives `_pairs` and not a slow, dilated form.
    backwards = partial(_pairs, kernel=kernel[::-1, ::-1].swapaxes(2, 3))
    return jax.linear_transpose(backwards, y)(tangent)[0]


@jax.custom_jvp
def paired_conv(x: Array, kernel: Array) -> Array:
    """A padded 3×3 convolution over an even width, two output columns at a time."""
    return _pairs(x, kernel)


paired_conv.defjvps(_pairs_tangent, lambda tangent, y, x, kernel: _plain(x, tangent, 1, 1))


def convolve(
    x: Array, kernel: Array, strides: Sequence[int], padding: Sequence[Any], **_: Any
) -> Array:
    """Flax's hook, for square kernels with equal strides and padding."""
    stride, pad = strides[0], padding[0][0]
    if on_cpu() and x.shape[-1] <= _THIN:
        return blocked_conv(x, kernel, stride, pad, max(1, _COLUMNS_AT_ONCE // stride))
    narrow = kernel.shape == (3, 3, _NARROW, _NARROW) and (stride, pad, x.shape[2] % 2) == (1, 1, 0)
    if on_cpu() and narrow and not searches_with_onednn():
        return paired_conv(x, kernel)
    return _plain(x, kernel, stride, pad)
