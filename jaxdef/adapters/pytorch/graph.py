"""A module's forward pass on one image, as a list of ATen operators.

`recording` writes a graph and `conversion` runs it. It is plain data, with no PyTorch objects and
no weights.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]


class UntraceableError(Exception):
    """The module cannot be compiled, and stays on the bridge. The message says why, in a line."""


@dataclasses.dataclass(frozen=True)
class Value:
    """Names a tensor: the input, a weight, or an operator's result."""

    number: int


INPUT = Value(0)


class Layout(NamedTuple):
    """Where a tensor's elements lie in its memory. It is an argument of the operators on views."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def addresses(self) -> np.ndarray:
        """The position in memory of each element."""
        steps = zip(np.indices(self.shape, sparse=True), self.strides, strict=True)
        return sum((index * stride for index, stride in steps), np.full(self.shape, self.offset))

    def order(self) -> list[int]:
        """Its axes, from the longest stride to the shortest."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])


class Result(NamedTuple):
    """One result of an operator, with the shape and type that PyTorch gave it."""

    value: Value
    shape: tuple[int, ...]
    dtype: np.dtype


class Node(NamedTuple):
    """One call of an operator. Its arguments are `Value`s, Python constants, or tuples of those."""

    operator: str
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    results: tuple[Result, ...]


def values_in(argument: Any) -> Iterator[Value]:
    """The values in an argument, at any depth."""
    if isinstance(argument, Value):
        yield argument
    elif isinstance(argument, tuple):
        for item in argument:
            yield from values_in(item)


def substitute(argument: Any, known: dict[Value, Any]) -> Any:
    """An argument with each `Value` replaced by its entry in `known`."""
    if isinstance(argument, Value):
        return known[argument]
    return tuple(substitute(x, known) for x in argument) if type(argument) is tuple else argument


def needed_for(nodes: Sequence[Node], wanted: Iterable[Value]) -> tuple[list[Node], set[Value]]:
    """The nodes that lead to the `wanted` values, and all the values that are read or wanted."""
    kept, read = [], set(wanted)
    for node in reversed(nodes):
        if any(result.value in read for result in node.results):
            kept.append(node)
            read.update(values_in((node.arguments, node.options)))
    return kept[::-1], read


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A recording. Graphs are equal by structure, so new weights reuse the compiled programs."""

    input_shape: tuple[int, ...]
    """The shape of one input on JAX's side, which for an image is (height, width, channels)."""
    output_shape: tuple[int, ...]
    nodes: tuple[Node, ...]
    weights: tuple[Value, ...]
    output: Value
    layers: tuple[tuple[str, Value], ...]
    """Each submodule's path and output, in the order in which they finished."""

    @cached_property
    def digest(self) -> str:
        # Hash the text, in which 1, 1.0 and True all differ, and NaN equals itself.
        fields = [getattr(self, field.name) for field in dataclasses.fields(self)]
        return hashlib.sha256(repr(fields).encode()).hexdigest()

    @property
    def disk_key(self) -> str:
        """What identifies it in the key of a saved program."""
        return self.digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Graph({len(self.nodes)} operators, {self.digest[:12]})"

    def renumbered(self) -> "Graph":
        """The graph with its values numbered in order, so that pruned nodes leave no gaps."""
        results = (result.value for node in self.nodes for result in node.results)
        new = {old: Value(i) for i, old in enumerate((INPUT, *self.weights, *results))}
        nodes = tuple(
            Node(
                node.operator,
                substitute(node.arguments, new),
                substitute(node.options, new),
                tuple(result._replace(value=new[result.value]) for result in node.results),
            )
            for node in self.nodes
        )
        rest = substitute((self.weights, self.output, self.layers), new)
        return Graph(self.input_shape, self.output_shape, nodes, *rest)
