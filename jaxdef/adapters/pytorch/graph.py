"""A module's forward pass on one image, as a list of operators, and its value in JAX."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdef.adapters.pytorch.operators import OPERATORS
from jaxdef.adapters.pytorch.operators.elementwise import cast
from jaxdef.adapters.pytorch.operators.rounding import rounding_each_operation

# Operators whose float results jump. So do all that give integers or booleans.
_HARD_STEPS = {
    *("floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "fmod", "remainder"),
    *("floor_divide", "threshold", "hardshrink"),
}
_PRODUCTS = {"convolution", "linear", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"}


class UntraceableError(Exception):
    """The module must stay on the bridge. The message says why, in a line."""


@dataclasses.dataclass(frozen=True)
class Value:
    """The input, a weight, or an operator's result."""

    number: int


INPUT = Value(0)


class Result(NamedTuple):
    value: Value
    shape: tuple[int, ...]
    dtype: np.dtype


class Node(NamedTuple):
    operator: str
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    results: tuple[Result, ...]


def values_in(argument: Any) -> Iterator[Value]:
    if isinstance(argument, Value):
        yield argument
    elif isinstance(argument, tuple):
        for item in argument:
            yield from values_in(item)


def _substituted(argument: Any, known: dict[Value, Any]) -> Any:
    if isinstance(argument, Value):
        return known[argument]
    return tuple(_substituted(x, known) for x in argument) if type(argument) is tuple else argument


def needed_for(nodes: Sequence[Node], wanted: Iterable[Value]) -> tuple[list[Node], set[Value]]:
    """The nodes that lead to these values, and all the values that they read."""
    kept, read = [], set(wanted)
    for node in reversed(nodes):
        if any(result.value in read for result in node.results):
            kept.append(node)
            read.update(values_in((node.arguments, node.options)))
    return kept[::-1], read


def _is_hard_step(node: Node, used: set[Value]) -> bool:
    discrete = any(x.value in used and x.dtype.kind in "biu" for x in node.results)
    rounds = dict(node.options).get("rounding_mode") is not None
    return discrete or rounds or node.operator in _HARD_STEPS


def _deciding_hard_steps(nodes: Sequence[Node], used: set[Value]) -> set[Value]:
    """The results of the hard steps on the pixels, and of all the arithmetic before them.

    A hard step after a product is left out, since no two libraries sum a product alike.
    """
    after_product: set[Value] = set()
    steps = []
    for node in nodes:
        results = [result.value for result in node.results]
        if node.operator in _PRODUCTS or not after_product.isdisjoint(values_in(node.arguments)):
            after_product.update(results)
        elif _is_hard_step(node, used):
            steps += results
    return needed_for(nodes, steps)[1]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Equal by structure. It holds no weights, so other weights share its compiled programs."""

    input_shape: tuple[int, ...]
    """Of one input, as JAX sees it: NHWC without the N."""
    output_shape: tuple[int, ...]
    nodes: tuple[Node, ...]
    weights: tuple[Value, ...]
    output: Value
    layers: tuple[tuple[str, Value], ...]

    @cached_property
    def digest(self) -> str:
        # Text tells 1 from 1.0 and True, and finds NaN equal to itself.
        fields = [getattr(self, field.name) for field in dataclasses.fields(self)]
        return hashlib.sha256(repr(fields).encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Graph({len(self.nodes)} operators, {self.digest[:12]})"

    def renumbered(self) -> "Graph":
        """With values counted in order, so that work which was dropped leaves no mark."""
        results = (result.value for node in self.nodes for result in node.results)
        new = {old: Value(i) for i, old in enumerate((INPUT, *self.weights, *results))}
        nodes = tuple(
            Node(
                node.operator,
                _substituted(node.arguments, new),
                _substituted(node.options, new),
                tuple(result._replace(value=new[result.value]) for result in node.results),
            )
            for node in self.nodes
        )
        rest = _substituted((self.weights, self.output, self.layers), new)
        return Graph(self.input_shape, self.output_shape, nodes, *rest)

    def evaluate(self, weights: Sequence[Array], batch: Array, wanted: list[Value]) -> list[Array]:
        """`batch` holds one input, in PyTorch's layout."""
        known = {INPUT: batch, **dict(zip(self.weights, weights, strict=True))}
        nodes, used = needed_for(self.nodes, wanted)
        deciding = _deciding_hard_steps(nodes, used)
        for node in nodes:
            arguments, options = _substituted((node.arguments, node.options), known)
            compute = partial(OPERATORS[node.operator], *arguments, **dict(options))
            is_deciding = any(result.value in deciding for result in node.results)
            found = rounding_each_operation(compute) if is_deciding else compute()
            found = found if isinstance(found, tuple | list) else (found,)
            # Rules leave out results that only PyTorch's backward pass reads.
            if any(result.value in used for result in node.results[len(found) :]):
                raise UntraceableError(f"it reads a result of {node.operator} that has no rule")
            for (value, shape, dtype), array in zip(node.results, found, strict=False):
                if array.shape != shape:
                    raise UntraceableError(f"this use of {node.operator} has no rule")
                known[value] = cast(array, dtype)
        return [known[value] for value in wanted]
