"""The compiler's graph: its nodes, and functions to build, inspect and rewrite them.

A graph is just the list of its output nodes, since each node points to its inputs. Nodes are never
changed: a pass builds new ones, usually through `rebuild`.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxdef.compiler import ops
from jaxdef.compiler.ops import Shape


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node:
    """An operation applied to other nodes. Nodes are compared by identity."""

    op: ops.Op
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: Any
    fixed: bool = False
    """Whether it depends only on weights and constants, and so can be computed ahead of time."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def with_inputs(self, inputs: Sequence["Node"]) -> "Node":
        """The same operation on other inputs, or this very node if they are unchanged."""
        if tuple(inputs) == self.inputs:
            return self
        return Node(self.op, tuple(inputs), self.shape, self.dtype, self.fixed)


# Building nodes. These functions skip operations that would change nothing.


def apply(op: ops.Op, inputs: Sequence[Node], shape: Iterable[int], dtype: Any = None) -> Node:
    """A node for a pure operation. Its type is by default that of its first input."""
    dtype = inputs[0].dtype if dtype is None else dtype
    return Node(op, tuple(inputs), tuple(shape), dtype, fixed=all(x.fixed for x in inputs))


def literal(value: Any, dtype: Any) -> Node:
    array = np.asarray(value, dtype)
    return Node(ops.Literal(array, array.tobytes()), (), array.shape, array.dtype, fixed=True)


def precomputed(function: Callable[..., np.ndarray], *inputs: Node, shape: Shape = ()) -> Node:
    """`function(*inputs)` for fixed inputs. `shape` is needed only if a later pass reads it."""
    return Node(ops.Precomputed(function), inputs, shape, np.float32, fixed=True)


def result(call: Node, index: int, shape: Shape, dtype: Any) -> Node:
    """One of the results of an operation that has several."""
    return apply(ops.Result(index), [call], shape, dtype)


def reshape(node: Node, shape: Iterable[int]) -> Node:
    """Merges with an earlier reshape, so that a graph never has two in a row."""
    shape = tuple(shape)
    if node.shape == shape:
        return node
    source = skip_reshape(node)
    return source if source.shape == shape else apply(ops.Reshape(shape), [source], shape)


def transpose(node: Node, order: Iterable[int]) -> Node:
    order = tuple(order)
    if order == tuple(sorted(order)):
        return node
    return apply(ops.Transpose(order), [node], [node.shape[axis] for axis in order])


def broadcast(node: Node, shape: Shape, axes: Iterable[int]) -> Node:
    """`axes` says where each of the node's own axes lies in `shape`."""
    if node.size == math.prod(shape):
        return reshape(node, shape)
    return apply(ops.Broadcast(shape, tuple(axes)), [node], shape)


def filled(value: float, like: Node) -> Node:
    return broadcast(literal(value, like.dtype), like.shape, ())


def per_channel(vector: Node, shape: Shape) -> Node:
    """Broadcast a vector along the last axis of `shape`."""
    return broadcast(vector, shape, [len(shape) - 1])


def sliced(node: Node, starts: Shape, stops: Shape, steps: Shape | None = None) -> Node:
    steps = steps or (1,) * len(starts)
    shape = tuple(len(range(*bounds)) for bounds in zip(starts, stops, steps, strict=True))
    return node if shape == node.shape else apply(ops.Slice(starts, stops, steps), [node], shape)


def pad(node: Node, value: Node, edges: tuple[tuple[int, int, int], ...]) -> Node:
    sizes = zip(node.shape, edges, strict=True)
    shape = [n + low + high + max(n - 1, 0) * inner for n, (low, high, inner) in sizes]
    return apply(ops.Pad(edges), [node, value], shape)


def concatenate(nodes: Sequence[Node], axis: int) -> Node:
    shape = list(nodes[0].shape)
    shape[axis] = sum(node.shape[axis] for node in nodes)
    return apply(ops.Concatenate(axis), nodes, shape)


def reduce(name: str, node: Node, axes: Iterable[int]) -> Node:
    axes = tuple(axes)
    shape = [size for axis, size in enumerate(node.shape) if axis not in axes]
    return apply(ops.Reduce(name, axes), [node], shape)


def arithmetic(name: str, a: Node, b: Node) -> Node:
    """`add`, `sub`, `mul` or `div` of two nodes of one shape."""
    return apply(ops.Elementwise(name, getattr(lax, name)), [a, b], a.shape)


def convolution(op: ops.Convolution, x: Node, weights: Node) -> Node:
    return apply(op, [x, weights], (*op.window.output_shape, weights.shape[-1]))


# Looking at nodes.


def skip_reshape(node: Node) -> Node:
    """The input of a reshape, or any other node itself."""
    return node.inputs[0] if isinstance(node.op, ops.Reshape) else node


def is_broadcast(node: Node) -> bool:
    """Whether it is a broadcast, or a reshape of one."""
    return isinstance(skip_reshape(node).op, ops.Broadcast)


def literal_value(node: Node) -> Any:
    """The number in every element of the node, or None if that is not known while compiling."""
    match node:
        case Node(ops.Reshape() | ops.Broadcast(), [source]):
            return literal_value(source)
        case Node(ops.Literal(value)) if node.size == 1:
            return value.item()
    return None


def channel_vector(node: Node, channels: int) -> Node | None:
    """The vector of `channels` values that the node repeats for every pixel, or None.

    The vector may be fixed, as a bias is, or computed at each call, as a batch's statistics are.
    """
    match skip_reshape(node):
        case Node(ops.Broadcast(shape, axes), [source]):
            last_axis = len(shape) - 1
        case _ if node.fixed:
            source, axes = node, tuple(range(len(node.shape)))
            last_axis = len(node.shape) - 1
        case _:
            return None
    if source.size == 1:
        is_fixed = skip_reshape(node).fixed
        return broadcast(reshape(source, ()), (channels,), ()) if is_fixed else None
    long_axes = [axis for axis, size in zip(axes, source.shape, strict=True) if size > 1]
    if source.size == channels and long_axes == [last_axis]:
        return reshape(source, (channels,))
    return None


def fixed_channel_vector(node: Node, channels: int) -> Node | None:
    """As `channel_vector`, but only if the vector is fixed."""
    return channel_vector(node, channels) if node.fixed else None


# Walking and rewriting a graph.


def in_order(outputs: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """All the nodes that the outputs need, each after its inputs.

    A node for which `stop` is true is listed, but its inputs are not visited.
    """
    seen: dict[Node, None] = {}
    for output in outputs:
        stack = [output]
        while stack:
            node = stack[-1]
            inputs = () if stop(node) else node.inputs
            unseen = next((x for x in inputs if x not in seen), None)
            if unseen is None:
                seen[stack.pop()] = None
            else:
                stack.append(unseen)
    return list(seen)


def per_call_nodes(outputs: Iterable[Node]) -> list[Node]:
    """In order, the nodes that are computed at each call and the fixed nodes that they read."""
    return in_order(outputs, stop=lambda node: node.fixed)


def between_layers(outputs: Iterable[Node]) -> set[Node]:
    """The nodes that both depend on a layer and feed one.

    These are the model's hidden features and their gradients, and not the attack's own arithmetic.
    """
    nodes = [x for x in per_call_nodes(outputs) if not x.fixed]
    layers = {x for x in nodes if isinstance(x.op, ops.Layer | ops.WeightGradient)}
    after = set(layers)
    for node in nodes:
        if not after.isdisjoint(node.inputs):
            after.add(node)
    return after.intersection(per_call_nodes(x for layer in layers for x in layer.inputs))


def users_of(nodes: Iterable[Node], outputs: Iterable[Node]) -> dict[Node, list[Node | None]]:
    """The nodes that read each node. None stands for the program's caller, which reads outputs."""
    users: dict[Node, list[Node | None]] = defaultdict(list)
    for node in nodes:
        for source in node.inputs:
            users[source].append(node)
    for output in outputs:
        users[output].append(None)
    return users


def rebuild(outputs: Sequence[Node], rule: Callable[[Node, Node], Node]) -> list[Node]:
    """A new graph in which each node that is not fixed is replaced by `rule(old, new)`.

    `old` is the node in the given graph, and `new` is the same operation on the replaced inputs.
    """
    replaced: dict[Node, Node] = {}
    for node in per_call_nodes(outputs):
        if node.fixed:
            replaced[node] = node
        else:
            replaced[node] = rule(node, node.with_inputs([replaced[x] for x in node.inputs]))
    return [replaced[output] for output in outputs]
