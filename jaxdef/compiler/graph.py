"""A traced program as a graph that is cheap to rewrite."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax import lax

Shape = tuple[int, ...]

ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "neg", "max", "min", "clamp", "abs", "sign"),
    *("square", "integer_pow", "pow", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p"),
    *("logistic", "tanh", "erf", "erfc", "sin", "cos", "floor", "ceil", "round", "is_finite"),
    *("gt", "ge", "lt", "le", "eq", "ne", "and", "or", "not", "select_n", "convert_element_type"),
    *("cube", "bool_to_float", "erf_inv", "xor", "shift_right_logical", "bitcast_convert_type"),
}
REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"}
_ARITHMETIC = {"add": lax.add, "sub": lax.sub, "mul": lax.mul, "div": lax.div}


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node:
    op: str
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: Any
    run: Any = None
    """Computes it in JAX from the inputs' values."""
    params: Any = None
    """Hashable. With `op` and the inputs, it determines a fixed node's value."""
    fixed: bool = False
    """Whether it depends on weights and constants alone, and so is computed only once."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def on(self, inputs: Sequence["Node"]) -> "Node":
        """The same operation on other inputs."""
        if (inputs := tuple(inputs)) == self.inputs:
            return self
        return Node(self.op, inputs, self.shape, self.dtype, self.run, self.params, self.fixed)


def derive(
    op: str,
    inputs: Sequence[Node],
    shape: Iterable[int],
    run: Any,
    params: Any = None,
    dtype: Any = None,
) -> Node:
    """A pure operation. Its type is by default that of its first input."""
    dtype = inputs[0].dtype if dtype is None else dtype
    return Node(op, tuple(inputs), tuple(shape), dtype, run, params, all(x.fixed for x in inputs))


def literal(value: Any, dtype: Any) -> Node:
    array = np.asarray(value, dtype)
    return Node("literal", (), array.shape, array.dtype, lambda: array, array.tobytes(), True)


def on_host(function: Callable[..., np.ndarray], *inputs: Node, shape: Shape = ()) -> Node:
    """A function of fixed nodes, as NumPy or traced arrays. Equal functions must compare equal."""
    return Node("host", inputs, shape, np.float32, function, function, True)


def part(whole: Node, number: int, shape: Shape, dtype: Any) -> Node:
    """One of the results of an operation that has several."""
    return derive("part", [whole], shape, lambda results: results[number], number, dtype)


def unreshaped(node: Node) -> Node:
    return node.inputs[0] if node.op == "reshape" else node


def reshape(node: Node, shape: Iterable[int]) -> Node:
    if node.shape == (shape := tuple(shape)):
        return node
    if (node := unreshaped(node)).shape == shape:
        return node
    return derive("reshape", [node], shape, lambda x: lax.reshape(x, shape), shape)


def transpose(node: Node, order: Iterable[int]) -> Node:
    if (order := tuple(order)) == tuple(sorted(order)):
        return node
    shape = [node.shape[i] for i in order]
    return derive("transpose", [node], shape, lambda x: lax.transpose(x, order), order)


def broadcast(node: Node, shape: Shape, axes: Iterable[int]) -> Node:
    """`axes` are the places that the node's own axes take."""
    if node.size == math.prod(shape):
        return reshape(node, shape)
    params = shape, tuple(axes)
    return derive("broadcast", [node], shape, lambda x: lax.broadcast_in_dim(x, *params), params)


def cut(node: Node, starts: Shape, stops: Shape, steps: Shape | None = None) -> Node:
    params = starts, stops, steps or (1,) * len(starts)
    if (shape := tuple(len(range(*x)) for x in zip(*params, strict=True))) == node.shape:
        return node
    return derive("slice", [node], shape, lambda x: lax.slice(x, *params), params)


def pad(node: Node, value: Node, edges: tuple[tuple[int, int, int], ...]) -> Node:
    sizes = zip(node.shape, edges, strict=True)
    shape = [n + low + high + max(n - 1, 0) * inner for n, (low, high, inner) in sizes]
    return derive("pad", [node, value], shape, lambda x, y: lax.pad(x, y, edges), edges)


def concatenate(nodes: Sequence[Node], axis: int) -> Node:
    shape = list(nodes[0].shape)
    shape[axis] = sum(node.shape[axis] for node in nodes)
    return derive("concatenate", nodes, shape, lambda *x: lax.concatenate(x, axis), axis)


def reduce(op: str, node: Node, axes: Iterable[int]) -> Node:
    axes = tuple(axes)
    shape = [size for axis, size in enumerate(node.shape) if axis not in axes]
    return derive(op, [node], shape, lambda x: getattr(lax, op)(x, axes), axes)


def arithmetic(op: str, a: Node, b: Node) -> Node:
    return derive(op, [a, b], a.shape, _ARITHMETIC[op], ())


def per_channel(vector: Node, shape: Shape) -> Node:
    return broadcast(vector, shape, [len(shape) - 1])


def constant_of(node: Node) -> Any:
    """The number that fills a node, if the program spells it out."""
    while node.op in ("reshape", "broadcast"):
        node = node.inputs[0]
    return node.run().item() if node.op == "literal" and node.size == 1 else None


def channel_vector(node: Node, channels: int) -> Node | None:
    """The fixed vector that a node repeats for every pixel, if it does."""
    return repeated_vector(node, channels) if node.fixed else None


def repeated_vector(node: Node, channels: int) -> Node | None:
    """As `channel_vector`, but the vector may also vary, as a batch's statistics do."""
    if not node.fixed and unreshaped(node).op != "broadcast":
        return None
    source, axes = node, tuple(range(len(node.shape)))
    if (inner := unreshaped(node)).op == "broadcast":
        node, source, axes = inner, inner.inputs[0], inner.params[1]
    if source.size == 1:
        return broadcast(reshape(source, ()), (channels,), ()) if node.fixed else None
    lengthy = [axis for axis, size in zip(axes, source.shape, strict=True) if size > 1]
    if source.size == channels and lengthy == [len(node.shape) - 1]:
        return reshape(source, (channels,))
    return None


def in_order(outputs: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """All that the outputs need, inputs first. It does not look behind a node that is a `stop`."""
    seen: dict[Node, None] = {}
    for output in outputs:
        stack = [output]
        while stack:
            node = stack[-1]
            waiting = (x for x in (() if stop(node) else node.inputs) if x not in seen)
            if (needed := next(waiting, None)) is None:
                seen[stack.pop()] = None
            else:
                stack.append(needed)
    return list(seen)


def users_of(nodes: Iterable[Node], outputs: Iterable[Node]) -> dict[Node, list[Node | None]]:
    """None stands for the program's caller."""
    users: dict[Node, list[Node | None]] = defaultdict(list)
    for node in nodes:
        for source in node.inputs:
            users[source].append(node)
    for output in outputs:
        users[output].append(None)
    return users


def rebuild(outputs: Sequence[Node], rule: Callable[[Node, Node], Node]) -> list[Node]:
    """Replace each node that is not fixed by `rule(node, node on its inputs' replacements)`."""
    new: dict[Node, Node] = {}
    for node in in_order(outputs, lambda node: node.fixed):
        new[node] = node if node.fixed else rule(node, node.on([new[x] for x in node.inputs]))
    return [new[output] for output in outputs]
