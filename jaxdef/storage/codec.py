"""Trees as JSON plus named arrays: a form that can be stored, and holds no code."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.core.pytree import (
    RETIRED_CLASSES,
    SAVED_CLASSES,
    Pytree,
    is_built_in,
    name_in_checkpoints,
)
from jaxdef.core.secrecy import HoldsSecret

Arrays = dict[str, np.ndarray]
Hook = Callable[[Any, Callable[[Any], Any]], Any]
"""It is given a node, and the function that converts the node's parts."""


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def class_when_loaded(node: Pytree) -> type:
    """A built-in subclass that is saved under its base's name comes back as the base."""
    kind = type(node)
    return SAVED_CLASSES.get(name_in_checkpoints(kind) or "", kind) if is_built_in(kind) else kind


def cannot_be_saved(node: Any) -> InputError:
    return InputError(
        f"a {type(node).__name__} cannot be saved, since checkpoints hold no code; build it "
        "from arrays and from classes declared with saved_as='a-name'"
    )


def _check_name(node: Pytree, name: str) -> None:
    holder = SAVED_CLASSES[name].__qualname__
    if all(kind.__qualname__ != holder for kind in type(node).__mro__):
        raise InputError(
            f"{type(node).__name__} and {holder} are both saved as {name!r}, so one would be "
            "loaded as the other; give each its own name"
        )


def encode(tree: Any, leave_out: Hook = lambda node, visit: None) -> tuple[Any, Arrays]:
    """`leave_out` sees each node first, and may give what is to stand in its place: a hole."""
    arrays: Arrays = {}

    def visit(node: Any) -> Any:
        if (hole := leave_out(node, visit)) is not None:
            return {"hole": hole}
        match node:
            case jax.Array() if is_key(node):
                kind = str(jax.random.key_impl(node))
                return {"key": visit(jax.random.key_data(node)), "kind": kind}
            case np.ndarray() | np.generic() | jax.Array():
                if node.size == 0:  # Orbax refuses these.
                    return {"empty": node.shape, "dtype": node.dtype.name}
                name = f"a{len(arrays)}"
                arrays[name] = np.asarray(node)
                return {"array": name}
            case None | bool() | int() | float() | str():
                return node
            case tuple() | list():
                return {"list" if isinstance(node, list) else "tuple": [visit(x) for x in node]}
            case dict():
                return {"dict": [[key, visit(node[key])] for key in sorted(node)]}
            case Pytree() if saved := name_in_checkpoints(type(node)):
                _check_name(node, saved)
                fields = sorted(vars(node).items())
                return {"class": saved, "fields": {key: visit(value) for key, value in fields}}
        raise cannot_be_saved(node)

    return visit(tree), arrays


def decode(structure: Any, arrays: Arrays, fill: Hook | None = None) -> Any:
    def visit(node: Any) -> Any:
        match node:
            case {"hole": hole}:
                assert fill, "a tree with holes needs something to fill them"
                return fill(hole, visit)
            case {"key": data, "kind": kind}:
                return jax.random.wrap_key_data(visit(data), impl=kind)
            case {"array": name}:
                return np.asarray(arrays[name])
            case {"empty": shape, "dtype": dtype}:
                return np.zeros(shape, dtype)
            case {"tuple": items}:
                return tuple(map(visit, items))
            case {"list": items}:
                return [visit(item) for item in items]
            case {"dict": items}:
                return {key: visit(item) for key, item in items}
            case {"class": name, "fields": fields}:
                if not (make := SAVED_CLASSES.get(name) or RETIRED_CLASSES.get(name)):
                    raise InputError(
                        f"it holds a {name!r}; import the module that defines that first"
                    )
                return make(**{key: visit(x) for key, x in fields.items()})
        return node

    return visit(structure)


def format_of(structure: Any) -> int:
    """The earliest that can hold it. Format 2 adds holes and random keys."""
    match structure:
        case {"hole": _} | {"key": _, "kind": _}:
            return 2
        case {"fields": dict(children)}:
            return format_of(list(children.values()))
        case dict():
            return format_of(list(structure.values()))
        case list():
            return max(map(format_of, structure), default=1)
    return 1


def holds_secrets(structure: Any) -> bool:
    """Whether it may. A random key, or an object of a user's class, is taken for a secret."""
    match structure:
        case {"key": _, "kind": _} | {"pytree": _, "with": _}:
            return True
        case {"class": str(name), "fields": dict(fields)}:
            kind = SAVED_CLASSES[name]
            is_secret = issubclass(kind, HoldsSecret) or not is_built_in(kind)
            return is_secret or holds_secrets([*fields.values()])
        case dict():
            return holds_secrets(list(structure.values()))
        case list():
            return any(map(holds_secrets, structure))
    return False
