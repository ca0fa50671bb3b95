"""Computes a transformer's last layers only for the tokens that its head reads.

A ViT classifies by one token. After the last attention, each token is treated alone, so the others
are computed for nothing, and their gradients are zero. The pass finds both kinds of node, and runs
them on the *kept* tokens only, as arrays of shape (kept tokens, channels).
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxdef.compiler import graph, ops
from jaxdef.compiler.graph import Node
from jaxdef.compiler.windows import Axis, Window

# A slice that keeps a larger share of the tokens is left alone.
_MOST_KEPT = 1 / 4


class _Cut(NamedTuple):
    """The tokens from `start` to `stop`, in arrays viewed as (images, tokens, channels)."""

    images: int
    tokens: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.images * self.tokens

    def kept_shape(self, node: Node) -> ops.Shape:
        return self.images * (self.stop - self.start), node.size // self.rows

    def take(self, node: Node) -> Node:
        """The kept tokens of a node that is computed in full."""
        shape = _, channels = self.kept_shape(node)
        if vector := graph.fixed_channel_vector(node, channels):
            return graph.per_channel(vector, shape)
        whole = graph.reshape(node, (self.images, self.tokens, channels))
        kept = graph.sliced(whole, (0, self.start, 0), (self.images, self.stop, channels))
        return graph.reshape(kept, shape)

    def among_zeros(self, kept: Node, shape: ops.Shape) -> Node:
        """Undo `take`, with zeros for the other tokens."""
        kept = graph.reshape(kept, (self.images, self.stop - self.start, kept.shape[-1]))
        edges = (0, 0, 0), (self.start, self.tokens - self.stop, 0), (0, 0, 0)
        return graph.reshape(graph.pad(kept, graph.literal(0, kept.dtype), edges), shape)


def _cut_of(node: Node) -> _Cut | None:
    """The tokens that a slice takes or a pad of zeros places, along the axis before the last."""
    match node:
        case Node(ops.Slice([*_, start, _], _, steps), [whole]) if max(steps) == 1:
            part = node
        case Node(ops.Pad([*_, (start, _, _), _] as edges), [part, value]):
            is_plain = all(min(low, high) >= inner == 0 for low, high, inner in edges)
            if not is_plain or graph.literal_value(value) != 0:
                return None
            whole = node
        case _:
            return None
    *batch, tokens, channels = whole.shape
    kept = part.shape[-2]
    if part.shape != (*batch, kept, channels) or kept > _MOST_KEPT * tokens:
        return None
    return _Cut(math.prod(batch), tokens, start, start + kept)


def _treats_tokens_alone(node: Node, cut: _Cut) -> bool:
    """Whether each token of the node depends only on the same token of its inputs."""
    if node.fixed or node.size % cut.rows:
        return False
    match node:
        case Node(ops.Elementwise() | ops.Reshape()):
            return True
        case Node(ops.Convolution(window, groups=1), [x, _]):
            is_dense = all(axis == Axis(axis.size) for axis in window.axes)
            return is_dense and math.prod(x.shape[:-1]) == cut.rows
        case Node(ops.Reduce(_, axes), [x]) if axes:
            return node.size == cut.rows == math.prod(x.shape[: min(axes)])
        case Node(ops.Broadcast(shape, axes), [x]) if x.size == cut.rows:
            last = max(axis for axis, size in zip(axes, x.shape, strict=True) if size > 1)
            return math.prod(shape[: last + 1]) == cut.rows
    return False


def _keeps_zeros(node: Node, zero: set[Node]) -> bool:
    """Whether a token of the node is zero wherever that token of the nodes in `zero` is."""
    is_zero = [x in zero or graph.literal_value(x) == 0 for x in node.inputs]
    match node.op:
        case ops.Elementwise("mul"):
            return any(is_zero)
        case ops.Elementwise("add" | "sub" | "neg"):
            return all(is_zero)
        case ops.Elementwise("select_n"):
            return all(is_zero[1:])
        case ops.Elementwise(name) | ops.Reduce(name):
            return name in ("div", "reduce_sum") and is_zero[0]
    return is_zero[0]


def _on_kept_tokens(node: Node, inputs: list[Node], shape: ops.Shape) -> Node:
    """A node that treats its tokens alone, given the kept tokens of its inputs."""
    x, rows = inputs[0], shape[0]
    match node.op:
        case ops.Convolution() as op:
            op = dataclasses.replace(op, window=Window(rows, Axis(1), Axis(1)))
            x = graph.convolution(op, graph.reshape(x, (rows, 1, 1, x.shape[1])), node.inputs[1])
        case ops.Reduce(name):
            x = graph.reduce(name, x, [1])
        case ops.Broadcast():
            x = graph.broadcast(graph.reshape(x, [rows]), shape, [0])
        case ops.Elementwise() as op:
            x = graph.apply(op, inputs, shape, node.dtype)
    return graph.reshape(x, shape)


def _with_cut(outputs: Sequence[Node], cut: _Cut) -> list[Node]:
    nodes = graph.per_call_nodes(outputs)
    ends = {x for x in nodes if not x.fixed and _cut_of(x) == cut}
    # The nodes whose other tokens are zero.
    zero = {x for x in ends if isinstance(x.op, ops.Pad)}
    for node in (x for x in nodes if not zero.isdisjoint(x.inputs)):
        if _treats_tokens_alone(node, cut) and _keeps_zeros(node, zero):
            zero.add(node)
    # The nodes that read only their inputs' kept tokens: the slices, all of `zero` but the pads,
    # and whatever only these read.
    readers, users = ends ^ zero, graph.users_of(nodes, outputs)
    for node in reversed(nodes):
        if readers.issuperset(users[node]) and node not in ends and _treats_tokens_alone(node, cut):
            readers.add(node)
    if not any(isinstance(x.op, ops.Convolution) for x in readers):
        return list(outputs)
    kept: dict[Node, Node] = {}

    def tokens_of(old: Node, new: Node) -> Node:
        if old not in kept:
            kept[old] = cut.take(new)
        return kept[old]

    def rule(old: Node, new: Node) -> Node:
        if old in ends and old in zero:
            kept[old] = graph.reshape(new.inputs[0], cut.kept_shape(old))
        elif old in ends:
            return graph.reshape(tokens_of(old.inputs[0], new.inputs[0]), old.shape)
        elif old in readers:
            count = 1 if isinstance(old.op, ops.Convolution) else None
            inputs = [*map(tokens_of, old.inputs[:count], new.inputs)]
            kept[old] = _on_kept_tokens(old, inputs, cut.kept_shape(old))
        if old in zero:
            return cut.among_zeros(kept[old], old.shape)
        return graph.reshape(new.inputs[0], new.shape) if isinstance(new.op, ops.Reshape) else new

    return graph.rebuild(outputs, rule)


def drop_unused_tokens(outputs: Sequence[Node]) -> list[Node]:
    """Apply each cut that saves some dense layer most of its work."""
    slices = (x for x in graph.per_call_nodes(outputs) if isinstance(x.op, ops.Slice))
    for cut in dict.fromkeys(filter(None, map(_cut_of, slices))):
        outputs = _with_cut(outputs, cut)
    return list(outputs)
