"""Symbolic tensors, on which the rules for ONNX's operators build a graph of ATen's.

A value that does not depend on the image is a NumPy array, and one that does is a `Tensor`. Both
have the usual arithmetic, so a rule seldom needs to know which it has. A `Tensor` holds float32,
int32 or booleans. Quantised levels are whole floats, so that gradients can pass through them.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxdef.adapters.pytorch.conversion.operators import OPERATORS
from jaxdef.adapters.pytorch.graph import INPUT, Graph, Node, Result, Value

Shape = tuple[int, ...]

_numbers = itertools.count()


class UnsupportedError(Exception):
    """A rule does not cover this use of its operator."""


def stored_as(dtype: Any) -> np.dtype:
    """The type in which the search copy holds values of one of ONNX's types."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu" and dtype.itemsize >= 4:
        return np.dtype(np.int32)
    return dtype if dtype.kind == "b" else np.dtype(np.float32)


def mapped(change: Callable[[Any], Any], argument: Any) -> Any:
    """An argument with each array and tensor changed, at any depth, and its lists as tuples."""
    if isinstance(argument, tuple | list):
        return tuple(mapped(change, x) for x in argument)
    return change(argument) if isinstance(argument, Tensor | np.ndarray) else argument


def tensors_in(argument: Any) -> Iterator["Tensor"]:
    """The tensors in an argument, at any depth."""
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, tuple | list):
        for item in argument:
            yield from tensors_in(item)


def _arithmetic(operator: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A binary operator's method, and the one for its reflection."""
    return (lambda x, y: pointwise(operator, x, y)), (lambda x, y: pointwise(operator, y, x))


class Tensor:
    """A value that depends on the image, with the call that makes it."""

    __array_ufunc__ = None  # So that NumPy leaves `array + tensor` to this class.

    def __init__(
        self, shape: Shape, dtype: Any, operator: str = "", arguments: tuple[Any, ...] = ()
    ) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.ndim, self.size = len(shape), math.prod(shape)
        self.operator, self.arguments, self.number = operator, arguments, next(_numbers)

    __add__, __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("sub")
    __mul__, __rmul__ = _arithmetic("mul")
    __truediv__, __rtruediv__ = _arithmetic("div")

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        if self.operator == "view":
            return self.arguments[0].reshape(shape)
        result = call("view", self, shape)
        return self if result.shape == self.shape else result

    def transpose(self, order: Sequence[int]) -> "Tensor":
        return self if list(order) == sorted(order) else call("permute", self, order)

    def swapaxes(self, first: int, second: int) -> "Tensor":
        return call("transpose", self, first, second)

    def astype(self, dtype: Any) -> "Tensor":
        dtype = stored_as(dtype)
        return self if dtype == self.dtype else Tensor(self.shape, dtype, "_to_copy", (self,))


@functools.lru_cache(maxsize=4096)
def _result_type(operator: str, arguments: tuple[Any, ...], text: str) -> Any:
    """The type of a call's first result. `text` keeps 1, 1.0 and True apart in the cache."""
    leaves, structure = jax.tree.flatten(arguments)
    is_array = [isinstance(x, jax.ShapeDtypeStruct) for x in leaves]

    def run(*arrays: Any) -> Any:
        given = iter(arrays)
        filled = (next(given) if wanted else x for x, wanted in zip(leaves, is_array, strict=True))
        return OPERATORS[operator](*jax.tree.unflatten(structure, filled))

    return jax.tree.leaves(jax.eval_shape(run, *itertools.compress(leaves, is_array)))[0]


def call(operator: str, *arguments: Any) -> Tensor:
    """The first result of an ATen operator."""
    types = mapped(lambda x: jax.ShapeDtypeStruct(x.shape, stored_as(x.dtype)), arguments)
    result = _result_type(operator, types, repr(types))
    return Tensor(result.shape, stored_as(result.dtype), operator, mapped(lambda x: x, arguments))


def pointwise(operator: str, *arguments: Any) -> Tensor:
    """As `call`, with single numbers as literals, which the compiler can recognise."""
    rank = max((x.ndim for x in tensors_in(arguments)), default=-1)

    def literal(x: Any) -> Any:
        is_single = isinstance(x, np.ndarray | np.generic) and x.size == 1 and x.ndim <= rank
        return _stored(x).item() if is_single else x

    return call(operator, *map(literal, arguments))


def whole_numbers(value: Any) -> list[int]:
    """Sizes, axes or indices that must be known in advance, from an attribute or an input."""
    if isinstance(value, Tensor):
        raise UnsupportedError("a shape depends on the image")
    return [int(x) for x in np.ravel(value)]


def _stored(array: Any) -> np.ndarray:
    dtype = stored_as(array.dtype)
    if dtype == np.int32:
        array = np.clip(array.astype(np.int64), -(2**31), 2**31 - 1)
    return np.asarray(array, dtype)


def in_order(output: Tensor) -> list[Tensor]:
    """The tensors that lead to `output`, and itself, in the order in which they were made."""
    found, stack = {output}, [output]
    while stack:
        new = set(tensors_in(stack.pop().arguments)) - found
        found |= new
        stack += new
    return sorted(found, key=lambda x: x.number)


def as_graph(output: Tensor) -> tuple[Graph, list[np.ndarray]]:
    """The graph and the weights that give `output` from one NCHW image, which no call makes."""
    image, *tensors = in_order(output)
    values = {id(image): INPUT}
    weights: dict[Value, np.ndarray] = {}

    def value_of(x: Any) -> Value:
        if id(x) not in values:
            values[id(x)] = Value(len(values))
            if isinstance(x, np.ndarray):
                weights[values[id(x)]] = _stored(x)
        return values[id(x)]

    nodes = tuple(
        Node(
            x.operator, mapped(value_of, x.arguments), (), (Result(value_of(x), x.shape, x.dtype),)
        )
        for x in tensors
    )
    _, channels, *size = image.shape
    graph = Graph((*size, channels), output.shape[1:], nodes, (*weights,), value_of(output), ())
    return graph, [*weights.values()]
