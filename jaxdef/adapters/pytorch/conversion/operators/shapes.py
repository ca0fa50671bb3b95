"""The rules that only move elements: reshaping, slicing, joining, padding and indexing."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Sizes = Sequence[int]


def _expand(x: Array, shape: Sizes, implicit: bool = False) -> Array:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return jnp.broadcast_to(x, [a if b == -1 else b for a, b in zip(own, shape, strict=True)])


def _squeeze(x: Array, axes: Sizes | int | None = None) -> Array:
    if axes is None:
        axes = range(x.ndim)
    elif isinstance(axes, int):
        axes = (axes,)
    return lax.squeeze(x, [axis for axis in axes if x.ndim and x.shape[axis] == 1])


def _slice(
    x: Array, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[axis])
    if (start, end, step) == (0, x.shape[axis], 1):
        return x
    return lax.slice_in_dim(x, start, max(start, end), step, axis % x.ndim)


def _split(x: Array, sizes: Sizes | int, axis: int = 0) -> list[Array]:
    total = x.shape[axis]
    cuts = range(sizes, total, sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1].tolist()
    return [_slice(x, axis, *ends) for ends in itertools.pairwise([0, *cuts, total])]


def _select(x: Array, axis: int, index: int) -> Array:
    return lax.index_in_dim(x, index, axis % x.ndim, keepdims=False)


def _concatenate(parts: Sequence[Array], axis: int = 0) -> Array:
    # PyTorch skips an empty vector whatever the others' shape.
    return jnp.concatenate([x for x in parts if x.shape != (0,)] or parts, axis)


def _edges(x: Array, sizes: Sizes) -> list[tuple[int, int]]:
    """The padding of each axis, from PyTorch's flat list, which starts at the last axis."""
    pairs = list(zip(sizes[::2], sizes[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


def _pad(x: Array, sizes: Sizes, value: Any = 0) -> Array:
    return lax.pad(x, np.asarray(value, x.dtype), [(*edge, 0) for edge in _edges(x, sizes)])


def _extend(mode: str, x: Array, sizes: Sizes) -> Array:
    """Pad by reflecting or repeating the edges. Negative sizes crop."""
    x = jnp.pad(x, _edges(x, [max(size, 0) for size in sizes]), mode)
    return _pad(x, [min(size, 0) for size in sizes]) if min(sizes) < 0 else x


def _windows(x: Array, axis: int, size: int, step: int) -> Array:
    """`Tensor.unfold`: sliding windows along an axis, stacked on a new last axis."""
    last = x.shape[axis] - size
    return jnp.stack([_slice(x, axis, i, last + i + 1, step) for i in range(size)], -1)


def _as_index(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _put(x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False) -> Array:
    place = x.at[_as_index(indices)]
    return place.add(values) if accumulate else place.set(values)


def _along(axis: int, index: Array) -> tuple[Any, ...]:
    """The index of the elements that `gather` reads and `scatter` writes."""
    places: list[Any] = list(np.indices(index.shape, sparse=True))
    places[axis] = index
    return tuple(places)


def _scatter(x: Array, axis: int, index: Array, source: Any, accumulate: bool = False) -> Array:
    source = source[tuple(map(slice, index.shape))] if jnp.ndim(source) else source
    return _put(x, _along(axis, index), jnp.asarray(source, x.dtype), accumulate)


def _pixel_shuffle(x: Array, factor: int) -> Array:
    *batch, _, height, width = x.shape
    x = x.reshape(-1, factor, factor, height, width).transpose(0, 3, 1, 4, 2)
    return x.reshape(*batch, -1, height * factor, width * factor)


def _pixel_unshuffle(x: Array, factor: int) -> Array:
    *batch, _, height, width = x.shape
    x = x.reshape(-1, height // factor, factor, width // factor, factor).transpose(0, 2, 4, 1, 3)
    return x.reshape(*batch, -1, height // factor, width // factor)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "clone", "lift_fresh"), lambda x: x),
    **dict.fromkeys(("view", "_unsafe_view"), lambda x, shape: x.reshape(shape)),
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split"), _split),
    **{f"reflection_pad{rank}d": partial(_extend, "reflect") for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": partial(_extend, "edge") for rank in (1, 2, 3)},
    "_reshape_alias": lambda x, shape, strides: x.reshape(shape),
    "permute": lambda x, order: x.transpose(order),
    "transpose": jnp.swapaxes,
    "t": lambda x: x.T,
    "expand": _expand,
    "repeat": jnp.tile,
    "squeeze": _squeeze,
    "unsqueeze": jnp.expand_dims,
    "slice": _slice,
    "select": _select,
    "unbind": lambda x, axis=0: [_select(x, axis, i) for i in range(x.shape[axis])],
    "cat": _concatenate,
    "stack": lambda parts, axis=0: jnp.stack(parts, axis),
    "flip": jnp.flip,
    "roll": lambda x, shifts, axes=(): jnp.roll(x, shifts, axes or None),
    "constant_pad_nd": _pad,
    "unfold": _windows,
    "diagonal": lambda x, offset=0, first=0, second=1: jnp.diagonal(x, offset, first, second),
    "tril": jnp.tril,
    "triu": jnp.triu,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
    "index": lambda x, indices: x[_as_index(indices)],
    "_unsafe_index": lambda x, indices: x[_as_index(indices)],
    "index_put": _put,
    "index_select": lambda x, axis, index: jnp.take(x, index.reshape(-1), axis, mode="clip"),
    "embedding": lambda table, index, *_: table[index],
    "gather": lambda x, axis, index, sparse_grad=False: x[_along(axis, index)],
    "scatter": _scatter,
    "scatter_add": partial(_scatter, accumulate=True),
    "view_as_real": lambda x: jnp.stack([x.real, x.imag], -1),
    "view_as_complex": lambda x: lax.complex(x[..., 0], x[..., 1]),
}
