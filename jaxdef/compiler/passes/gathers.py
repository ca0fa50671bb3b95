"""Replaces each run of transposes, slices, pads and concatenations of a map by one `Gather`.

This works while rows of channels stay whole, as they do in a roll, in a shuffle into windows and in
the split of attention's heads. The pass applies each operation to a table of where the rows come
from. The gradient of several slices is a sum of pads, which becomes one gather too.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdef.compiler import graph, limits, ops
from jaxdef.compiler.graph import Node, skip_reshape
from jaxdef.compiler.kernels.gather import ZEROS

# The kernel has a loop for each source.
_MOST_SOURCES = 8
# A row's (source, offset) is handled as one 64-bit number, which NumPy moves far faster than pairs.
_NO_ROW, _ONE_ELEMENT = np.array([ZEROS, 0, 0, 1], np.int32).view(np.int64)


class _Tables(NamedTuple):
    """Where the rows of some nodes come from."""

    arrays: list[np.ndarray]
    """For each node, the (source, offset) of each row, in its shape counted in rows."""
    sources: list[Node]
    length: int
    """The elements in a row."""


def _tables(nodes: Sequence[Node], length: int, width: int) -> _Tables:
    """The nodes' tables, in rows that divide `length`. They reach through earlier gathers."""
    arrays = [*map(skip_reshape, nodes)]
    gathers = {}
    for x in arrays:
        if isinstance(x.op, ops.Gather) and math.gcd(length, x.shape[1]) >= width:
            gathers[x], length = x.op.places, math.gcd(length, x.shape[1])
    sources = list(dict.fromkeys(y for x in arrays for y in (x.inputs if x in gathers else [x])))
    tables = []
    for node, x in zip(nodes, arrays, strict=True):
        own, places = (x.inputs, gathers[x]) if x in gathers else ([x], np.zeros((1, 2), np.int32))
        if (numbers := [*map(sources.index, own)]) != [*range(len(own))]:
            places = places.copy()
            places[:, 0] = np.array([*numbers, ZEROS])[places[:, 0]]
        rows = places.view(np.int64)
        if (size := x.size // len(rows)) > length:
            parts = rows + np.arange(0, size, length) * _ONE_ELEMENT
            rows = np.where(rows == _NO_ROW, rows, parts)
        tables.append(rows.reshape(*node.shape[:-1], -1))
    return _Tables(tables, sources, length)


def _row_length(node: Node) -> int:
    """The longest rows that a node moves whole, or 0 if it is not to become a gather."""
    match node:
        case Node(ops.Transpose(order)) if order[-1] == len(order) - 1:
            return node.shape[-1]
        case Node(ops.Slice(), [x]) if x.shape[-1] == node.shape[-1]:
            return node.shape[-1]
        case Node(ops.Concatenate(axis)) if axis < len(node.shape) - 1:
            return node.shape[-1]
        case Node(ops.Pad(edges), [x, value]) if graph.literal_value(value) == 0:
            is_plain = np.min(edges) >= 0 and not edges[-1][2]
            return math.gcd(x.shape[-1], *edges[-1]) if is_plain else 0
        case Node(ops.Elementwise("add"), parts):
            if all(isinstance(skip_reshape(x).op, ops.Gather) for x in parts):
                return node.shape[-1]
    return 0


def _moved(node: Node, tables: _Tables) -> np.ndarray | None:
    """The node's table, from those of its inputs. It is None for a sum of rows that overlap."""
    first = tables.arrays[0]
    match node.op:
        case ops.Transpose(order):
            return first.transpose(order)
        case ops.Slice(starts, stops, steps):
            return first[tuple(map(slice, starts[:-1], stops, steps))]
        case ops.Concatenate(axis):
            return np.concatenate(tables.arrays, axis)
        case ops.Pad([*edges, (before, _, _)]):
            padded = np.full((*node.shape[:-1], node.shape[-1] // tables.length), _NO_ROW)
            spans = zip([*edges, (before // tables.length, 0, 0)], first.shape, strict=True)
            inside = (slice(low, low + n * (gap + 1) - gap, gap + 1) for (low, _, gap), n in spans)
            padded[tuple(inside)] = first
            return padded
    first_is_zero, second_is_zero = (x == _NO_ROW for x in tables.arrays)
    is_disjoint = (first_is_zero | second_is_zero).all()
    return np.where(first_is_zero, tables.arrays[1], first) if is_disjoint else None


def _as_gather(node: Node, width: int) -> Node:
    length = _row_length(node)
    if not (length and limits.is_map((node.size // length, length), width)):
        return node
    inputs = node.inputs[:1] if isinstance(node.op, ops.Pad) else node.inputs
    if not all(x.dtype == np.float32 and limits.supports_size(x.size) for x in (node, *inputs)):
        return node
    tables = _tables(inputs, length, width)
    moved = _moved(node, tables)
    if moved is None or len(tables.sources) > _MOST_SOURCES:
        return node
    places = np.ascontiguousarray(moved).reshape(-1, 1).view(np.int32)
    gather = Node(ops.Gather(places), (*tables.sources,), (len(places), tables.length), node.dtype)
    return graph.reshape(gather, node.shape)


def find_gathers(outputs: Sequence[Node], width: int) -> list[Node]:
    """Rewrite the movement of maps between layers. `width` is the floats in a vector."""
    features = graph.between_layers(outputs)

    def rule(old: Node, new: Node) -> Node:
        if isinstance(new.op, ops.Reshape):  # Merge it with a reshape that this pass has made.
            return graph.reshape(new.inputs[0], new.shape)
        return _as_gather(new, width) if old in features else new

    return graph.rebuild(outputs, rule)
