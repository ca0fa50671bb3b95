"""Evaluates the fixed nodes of a graph, which depend only on the weights, once for many calls.

With concrete weights this happens on the host, mostly in NumPy, and the results for the latest
model are cached, since the next attack needs the same. With traced weights it happens inside the
caller's program, ahead of the loop.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxdef.compiler import ops
from jaxdef.compiler.graph import Node, in_order
from jaxdef.core.runtime.threads import run_in_threads

_NUMPY_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "square": np.square,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
}
_NUMPY_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "reduce_sum": np.sum,
    "reduce_max": np.max,
    "reduce_min": np.min,
}


class Arrays(NamedTuple):
    """The values of a graph's `Constant` and `Weight` nodes."""

    constants: Sequence[Any]
    weights: Sequence[Any]

    def lookup(self, node: Node) -> Any:
        """The node's value, or None if it has to be computed."""
        match node.op:
            case ops.Constant(index):
                return self.constants[index]
            case ops.Weight(index):
                return self.weights[index]
        return None


class _Entry(NamedTuple):
    """A cached value."""

    value: jax.Array
    sources: list[Any]
    """The arrays that it was computed from. Holding them keeps the `id`s in its key valid."""


_cache: dict[Any, _Entry] = {}
_using_cache = threading.Lock()


def _numpy_equation(equation: JaxprEqn, dtypes: list[Any]) -> Callable[..., list[Any]] | None:
    """As `_numpy_function`, for a reshape or a plain matrix product that the reader has left."""
    match equation.primitive.name, equation.params:
        case "reshape", {"new_sizes": shape, "dimensions": None}:
            return lambda x: [x.reshape(shape)]
        case "dot_general", {"dimension_numbers": (summed, ((), ()))}:
            preferred = equation.params["preferred_element_type"]
            if all(x == np.float32 for x in (dtypes if preferred is None else [preferred])):
                return lambda x, y: [
                    np.tensordot(x.astype(np.float32), y.astype(np.float32), summed)
                ]
    return None


def _numpy_function(node: Node) -> Callable[..., Any] | None:
    """The node's operation in NumPy, if it is a common one.

    JAX would compile a program for each operation and shape, which takes longer than the work.
    """
    match node.op:
        case ops.Broadcast(shape, axes):
            new_axes = [axis for axis in range(len(shape)) if axis not in axes]
            return lambda x: np.broadcast_to(np.expand_dims(x, new_axes), shape)
        case ops.Concatenate(axis):
            return lambda *parts: np.concatenate(parts, axis)
        case ops.Reshape(shape):
            return lambda x: x.reshape(shape)
        case ops.Reverse(axes):
            return lambda x: np.flip(x, axes)
        case ops.Slice(starts, stops, steps):
            return lambda x: x[tuple(map(slice, starts, stops, steps))]
        case ops.Transpose(order):
            return lambda x: x.transpose(order)
        case ops.Pad(edges) if all(min(low, high) >= inner == 0 for low, high, inner in edges):
            return lambda x, value: np.pad(x, [x[:2] for x in edges], constant_values=value)
        case ops.Reduce(name, axes) if node.dtype == np.float32 and name in _NUMPY_REDUCTIONS:
            return partial(_NUMPY_REDUCTIONS[name], axis=axes)
        case ops.Elementwise("convert_element_type") if node.dtype == np.float32:
            return lambda x: x.astype(np.float32)
        case ops.Opaque(equation):
            return _numpy_equation(equation, [x.dtype for x in node.inputs])
        case ops.Elementwise(name) if node.dtype == np.float32:
            return _NUMPY_ARITHMETIC.get(name)
        case ops.Precomputed(function):
            return function
    return None


def _evaluate(target: Node, arrays: Arrays) -> jax.Array:
    values: dict[Node, Any] = {}
    with np.errstate(all="ignore"):
        for node in in_order([target]):
            inputs = [values[x] for x in node.inputs]
            given, in_numpy = arrays.lookup(node), _numpy_function(node)
            if given is not None:
                values[node] = given
            elif in_numpy:
                values[node] = in_numpy(*map(np.asarray, inputs))
            else:
                values[node] = node.op.run(*inputs)
    return jax.device_put(values[target])


def _cache_key(target: Node, arrays: Arrays) -> tuple[Any, list[Any]]:
    """A key that lists each step towards the node's value, and the arrays that it names by `id`."""
    positions: dict[Node, int] = {}
    steps, sources = [], []
    for node in in_order([target]):
        positions[node] = len(positions)
        given = arrays.lookup(node)
        if given is not None:
            sources.append(given)
        what = node.op if given is None else id(given)
        steps.append((what, node.shape, node.dtype, *(positions[x] for x in node.inputs)))
    return tuple(steps), sources


def _evaluate_cached(nodes: Sequence[Node], arrays: Arrays) -> dict[Node, jax.Array]:
    """The nodes' values. Entries for other weights are dropped first, to free their memory."""
    global _cache
    present = {id(x) for x in (*arrays.weights, *arrays.constants)}
    kept = {key: x for key, x in _cache.items() if present.issuperset(map(id, x.sources))}
    # Index tables have no sources. Drop them along with the last weights that they served.
    if not any(entry.sources for entry in kept.values()):
        kept = {}
    _cache = kept

    keys = {node: _cache_key(node, arrays) for node in nodes}
    missing = {key: (node, sources) for node, (key, sources) in keys.items() if key not in kept}
    values = run_in_threads([partial(_evaluate, node, arrays) for node, _ in missing.values()])
    for (key, (_, sources)), value in zip(missing.items(), values, strict=True):
        kept[key] = _Entry(value, sources)
    # Keep nothing that came from a NumPy array, which may be changed in place under the same `id`.
    _cache = {
        key: entry
        for key, entry in kept.items()
        if all(isinstance(source, jax.Array) for source in entry.sources)
    }
    return {node: kept[key].value for node, (key, _) in keys.items()}


def _on_device(array: Any) -> jax.Array:
    """As `jnp.asarray`, which would compile a program for a NumPy scalar."""
    return jax.device_put(array) if isinstance(array, np.generic) else jnp.asarray(array)


def prepare(nodes: Sequence[Node], arrays: Arrays) -> list[jax.Array]:
    """The values of fixed nodes, computed on the host."""
    computed = [node for node in nodes if arrays.lookup(node) is None]
    if computed and arrays.weights:
        with _using_cache:
            values = _evaluate_cached(computed, arrays)
    else:  # Bypass the cache, so that a program with no weights does not evict the latest model.
        values = {node: _evaluate(node, arrays) for node in computed}
    return [values[x] if x in values else _on_device(arrays.lookup(x)) for x in nodes]


def prepare_in_trace(nodes: Sequence[Node], arrays: Arrays) -> list[jax.Array]:
    """The values of fixed nodes, computed by the program that is being traced."""
    # Without a barrier XLA would fold constant weights while it compiles, which takes far longer.
    arrays = jax.lax.optimization_barrier(arrays)
    values: dict[Node, Any] = {}
    tables: dict[ops.Op, jax.Array] = {}
    for node in in_order(nodes):
        match node:
            case Node(ops.Weight() | ops.Constant()):
                values[node] = arrays.lookup(node)
            case Node(ops.Precomputed(), []):  # An index table, which layers of one shape share.
                if node.op not in tables:
                    tables[node.op] = jnp.asarray(node.op.run())
                values[node] = tables[node.op]
            case _:
                values[node] = node.op.run(*(values[x] for x in node.inputs))
    # This barrier keeps XLA from moving some of the work into the loop that follows.
    return jax.lax.optimization_barrier([values[node] for node in nodes])
