"""The rules that only move elements: reshaping, slicing, joining, padding and indexing."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdef.adapters.onnx.tensors import Tensor, UnsupportedError, call, tensors_in, whole_numbers

_PADS = {"reflect": "reflection_pad2d", "edge": "replication_pad2d"}


def _reshape(x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    sizes = enumerate(whole_numbers(shape))
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


def flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    dropped = range(x.ndim) if axes is None else [axis % x.ndim for axis in whole_numbers(axes)]
    return x.reshape([size for axis, size in enumerate(x.shape) if size > 1 or axis not in dropped])


def _unsqueeze(x: Any, axes: Any) -> Any:
    return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), whole_numbers(axes)).shape)


def _expand(x: Tensor, shape: Any) -> Tensor:
    return call("expand", x, np.broadcast_shapes(x.shape, tuple(whole_numbers(shape))))


def _taken(x: Tensor, axis: int, places: range) -> Tensor:
    """The elements at evenly spaced places along an axis."""
    if places.step < 0:
        return call("flip", _taken(x, axis, places[::-1]), axis)
    if places == range(x.shape[axis]):
        return x
    return call("slice", x, axis, places.start, places.stop, places.step)


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts, ends = whole_numbers(starts), whole_numbers(ends)
    axes = range(len(starts)) if axes is None else whole_numbers(axes)
    steps = [1] * len(starts) if steps is None else whole_numbers(steps)
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        x = _taken(x, axis, range(x.shape[axis])[slice(*bounds)])
    return x


def _pieces(x: Tensor, axis: int, sizes: int | Sequence[int]) -> list[Tensor]:
    total = x.shape[axis]
    cuts = range(sizes, total, sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1].tolist()
    return [_taken(x, axis, range(*ends)) for ends in itertools.pairwise([0, *cuts, total])]


def _split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int) -> tuple[Tensor, ...]:
    sizes = -(-x.shape[axis] // num_outputs) if split is None else whole_numbers(split)
    return tuple(_pieces(x, axis, sizes))


def _split_to_sequence(x: Tensor, split: Any = None, axis: int = 0, keepdims: int = 1) -> list[Any]:
    if split is None:
        return [part if keepdims else _squeeze(part, axis) for part in _pieces(x, axis, 1)]
    return _pieces(x, axis, whole_numbers(split) if split.ndim else int(split))


def _inserted(parts: list[Any], part: Any, position: Any = None) -> list[Any]:
    place = len(parts) if position is None else whole_numbers(position)[0]
    return [*parts[:place], part, *parts[place:]]


def concatenate(*parts: Any, axis: int, new_axis: int = 0) -> Any:
    parts = tuple(_unsqueeze(x, axis) for x in parts) if new_axis else parts
    if not any(tensors_in(parts)):
        return np.concatenate(parts, axis)
    return call("cat", [x for x in parts if x.size], axis)


def _pad(
    x: Tensor,
    pads: Any,
    value: Any = None,
    axes: Any = None,
    mode: str = "constant",
) -> Tensor:
    edges = np.zeros((x.ndim, 2), int)
    edges[slice(None) if axes is None else whole_numbers(axes)] = np.reshape(
        whole_numbers(pads), (2, -1)
    ).T
    if not edges.any():
        return x
    from_last_axis = edges[::-1].ravel().tolist()
    if mode == "constant":
        filling = 0 if value is None or not np.size(value) else np.asarray(value).item()
        return call("constant_pad_nd", x, from_last_axis, filling)
    if mode in _PADS:
        return call(_PADS[mode], x, from_last_axis)
    for axis in np.flatnonzero(edges.any(1)).tolist():  # The mode is "wrap".
        (before, after), size = edges[axis], x.shape[axis]
        x = _gather(x, np.arange(-before, size + after) % size, axis)
    return x


def _gather(x: Any, indices: Any, axis: int = 0) -> Tensor:
    axis %= x.ndim
    if isinstance(indices, np.ndarray) and indices.size:
        places = (indices.ravel() % x.shape[axis]).tolist()
        if not indices.ndim:
            return call("select", x, axis, places[0])
        step = places[1] - places[0] if len(places) > 1 else 1
        evenly = range(places[0], places[0] + step * len(places), step or 1)
        if indices.ndim == 1 and places == list(evenly):
            return _taken(x, axis, evenly)
    return call("index", x, [*[None] * axis, indices])


def _by_axis(indices: Any) -> list[Any]:
    """Indices whose last axis runs over a tensor's axes, as one array for each."""
    if isinstance(indices, Tensor):
        return [call("select", indices, -1, axis) for axis in range(indices.shape[-1])]
    return [np.asarray(x) for x in np.moveaxis(indices, -1, 0)]


def _gather_points(x: Any, indices: Any, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise UnsupportedError("it has batch axes")
    return call("index", x, _by_axis(indices))


def _scatter_points(x: Any, indices: Any, updates: Any, reduction: str = "none") -> Tensor:
    if reduction not in ("none", "add"):
        raise UnsupportedError(f"it reduces by {reduction}")
    x = x if isinstance(x, Tensor) else call("_to_copy", x)
    return call("index_put", x, _by_axis(indices), updates, reduction == "add")


def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "CRD":
        return call("pixel_shuffle", x, blocksize)
    count, _, height, width = x.shape
    x = x.reshape((count, blocksize, blocksize, -1, height, width)).transpose((0, 3, 4, 1, 5, 2))
    return x.reshape((count, -1, height * blocksize, width * blocksize))


def _space_to_depth(x: Tensor, blocksize: int) -> Tensor:
    count, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    x = x.reshape((count, channels, rows, blocksize, columns, blocksize))
    return x.transpose((0, 3, 5, 1, 2, 4)).reshape((count, -1, rows, columns))


def _triangle(x: Tensor, k: Any = None, upper: int = 1) -> Tensor:
    return call("triu" if upper else "tril", x, 0 if k is None else whole_numbers(k)[0])


RULES: dict[str, Callable[..., Any]] = {
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(x.size, np.int64),
    "Reshape": _reshape,
    "Flatten": flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: x.transpose(perm or [*reversed(range(x.ndim))]),
    "Expand": _expand,
    "Tile": lambda x, repeats: call("repeat", x, whole_numbers(repeats)),
    "Slice": _slice,
    "Split": _split,
    "Concat": concatenate,
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: call("gather", x, axis, indices),
    "GatherND": _gather_points,
    "ScatterND": _scatter_points,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "Trilu": _triangle,
    "SplitToSequence": _split_to_sequence,
    "SequenceEmpty": lambda dtype=None: [],
    "SequenceConstruct": lambda *parts: [*parts],
    "SequenceInsert": _inserted,
    "SequenceAt": lambda parts, position: parts[whole_numbers(position)[0]],
    "ConcatFromSequence": lambda parts, **attributes: concatenate(*parts, **attributes),
}
