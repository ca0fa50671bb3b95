"""Computing all that depends on the weights alone, once: on the host, or ahead of a loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdef.compiler.graph import Node, in_order
from jaxdef.core.threads import side_by_side


def _broadcast(params: Any, x: np.ndarray) -> np.ndarray:
    shape, axes = params
    return np.broadcast_to(
        np.expand_dims(x, [i for i in range(len(shape)) if i not in axes]), shape
    )


# JAX would compile a program for each operation and shape, which takes longer than the work.
_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast": _broadcast,
    "concatenate": lambda axis, *inputs: np.concatenate(inputs, axis),
    "reshape": lambda shape, x: x.reshape(shape),
    "rev": lambda axes, x: np.flip(x, axes),
    "slice": lambda bounds, x: x[tuple(map(slice, *bounds))],
    "transpose": lambda order, x: x.transpose(order),
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}

# What has been made of the latest weights, and from which: the next attack needs the same.
_latest: dict[Any, tuple[jax.Array, list[Any]]] = {}

Arrays = dict[str, Sequence[Any]]


def _compute(node: Node, inputs: list[Any]) -> Any:
    if node.op in _MOVES:
        return _MOVES[node.op](node.params, *map(np.asarray, inputs))
    if node.op in _ON_FLOATS and node.dtype == np.float32:
        return _ON_FLOATS[node.op](*map(np.asarray, inputs))
    return node.run(*(map(np.asarray, inputs) if node.op == "host" else inputs))


def _describe(node: Node, arrays: Arrays) -> tuple[Any, list[Any]]:
    """A key that is equal for equal values, and the arrays whose identities it holds."""
    numbers: dict[Node, int] = {}
    steps, sources = [], []
    for x in in_order([node]):
        numbers[x], params = len(numbers), x.params
        if x.op in arrays:
            sources.append(arrays[x.op][params])
            params = id(sources[-1])
        steps.append((x.op, params, x.shape, x.dtype, *map(numbers.get, x.inputs)))
    return tuple(steps), sources


def _evaluate(node: Node, arrays: Arrays) -> jax.Array:
    values: dict[Node, Any] = {}
    with np.errstate(all="ignore"):
        for x in in_order([node]):
            inputs = [values[y] for y in x.inputs]
            values[x] = arrays[x.op][x.params] if x.op in arrays else _compute(x, inputs)
    return jax.device_put(values[node])


def _cached(nodes: Sequence[Node], arrays: Arrays) -> dict[Node, jax.Array]:
    global _latest
    present = {id(x) for group in arrays.values() for x in group}
    described = {node: _describe(node, arrays) for node in nodes}
    known = {key: x for key, x in _latest.items() if present.issuperset(map(id, x[1]))}
    # Tables are made from no array, and go when the weights that they served do.
    _latest = known = known if any(sources for _, sources in known.values()) else {}
    missing = {key: node for node, (key, _) in described.items() if key not in known}
    values = side_by_side([partial(_evaluate, node, arrays) for node in missing.values()])
    for (key, node), value in zip(missing.items(), values, strict=True):
        known[key] = value, described[node][1]
    # A NumPy array may be changed in place, and so its identity says nothing of its values.
    _latest = {key: x for key, x in known.items() if all(isinstance(y, jax.Array) for y in x[1])}
    return {node: known[key][0] for node, (key, _) in described.items()}


def prepare(nodes: Sequence[Node], arrays: Arrays) -> list[jax.Array]:
    """The values of fixed nodes, from the `weight` and `constant` arrays."""
    computed = [node for node in nodes if node.op not in arrays]
    # A program with no weights leaves those of the latest model in the cache.
    keep = computed and arrays["weight"]
    values = _cached(computed, arrays) if keep else {x: _evaluate(x, arrays) for x in computed}
    return [values[x] if x in values else jnp.asarray(arrays[x.op][x.params]) for x in nodes]


def prepare_in_trace(nodes: Sequence[Node], arrays: Arrays) -> list[jax.Array]:
    """As `prepare`, for weights that are traced."""
    # Else XLA would fold constant weights while it compiles, which takes far longer.
    arrays = jax.lax.optimization_barrier(arrays)
    values: dict[Node, Any] = {}
    tables: dict[Any, jax.Array] = {}
    for x in in_order(nodes):
        if x.op in arrays:
            values[x] = arrays[x.op][x.params]
        elif x.op == "host" and not x.inputs:
            if x.params not in tables:
                tables[x.params] = jnp.asarray(x.run())
            values[x] = tables[x.params]
        else:
            values[x] = x.run(*(values[y] for y in x.inputs))
    # And here it would move some of the work into the loop.
    return jax.lax.optimization_barrier([values[x] for x in nodes])
