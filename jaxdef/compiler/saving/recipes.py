"""Turns a program's fixed nodes, which say how its weights are prepared, into bytes and back."""

import functools
import io
import pickle
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxdef.compiler.graph import Node, in_order


@functools.cache
def _primitives() -> dict[str, core.Primitive]:
    found = (x for module in (jax.lax, core.primitives) for x in vars(module).values())
    return {x.name: x for x in found if isinstance(x, core.Primitive)}


def _equation(name: str, parameters: dict[str, Any]) -> core.JaxprEqn:
    """An equation with no variables, which is enough for `perform`."""
    return core.new_jaxpr_eqn([], [], _primitives()[name], parameters, core.no_effects)


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if not isinstance(item, core.JaxprEqn):
            return NotImplemented
        if _primitives().get(item.primitive.name) is not item.primitive:
            raise pickle.PicklingError(f"{item.primitive} is not one of JAX's primitives")
        return _equation, (item.primitive.name, item.params)


def to_bytes(nodes: Sequence[Node], constants: Sequence[Any]) -> bytes | None:
    """The nodes and all that they are computed from, or None if some of it cannot be pickled.

    Equal graphs give equal bytes.
    """
    places = {node: place for place, node in enumerate(in_order(nodes))}
    steps = [(x.op, [places[y] for y in x.inputs], x.shape, x.dtype) for x in places]
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.fast = True  # With no memo, the bytes do not show which objects are shared.
    try:
        pickler.dump((steps, [places[x] for x in nodes], [*map(np.asarray, constants)]))
    except Exception:  # Each kind of object refuses in its own way.
        return None
    return file.getvalue()


def from_bytes(recipe: bytes) -> tuple[list[Node], list[Any]]:
    """The nodes and the constants that `to_bytes` was given."""
    steps, wanted, constants = pickle.loads(recipe)
    nodes: list[Node] = []
    for op, inputs, shape, dtype in steps:
        nodes.append(Node(op, tuple(nodes[x] for x in inputs), shape, dtype, fixed=True))
    return [nodes[x] for x in wanted], constants
