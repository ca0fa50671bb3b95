"""Converts a tree to JSON plus named arrays, and back. The result holds no code.

None, booleans, numbers and strings stand for themselves. Every other node is a JSON object:

    {"array": name}                    an array, which is stored beside the JSON under that name
    {"empty": shape, "dtype": name}    an array with no elements
    {"tuple": [...]}, {"list": [...]}  a container
    {"dict": [[key, value], ...]}      a dict, whose keys need not be strings
    {"class": name, "fields": {...}}   a `Pytree` that was declared with `saved_as=name`
    {"key": array, "kind": name}       a JAX random key (format 2)
    {"hole": ...}                      a placeholder for an object that holds code (format 2)

What a placeholder contains is up to the caller's hooks. Released checkpoints use these keys, so
they must not change.
"""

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
"""Converts to or from a placeholder. Its second argument converts any ordinary part of it."""


def is_key(array: Any) -> bool:
    """Whether an array holds typed JAX random keys, which NumPy cannot represent."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def class_when_loaded(node: Pytree) -> type:
    """The class that `node` will have once it has been saved and loaded.

    A built-in subclass that is saved under its base's name comes back as the base.
    """
    kind = type(node)
    return SAVED_CLASSES.get(name_in_checkpoints(kind) or "", kind) if is_built_in(kind) else kind


def cannot_be_saved(node: Any) -> InputError:
    """The error for a node that is neither data nor an instance of a saveable class."""
    return InputError(
        f"a {type(node).__name__} cannot be saved, since checkpoints hold no code; build it "
        "from arrays and from classes declared with saved_as='a-name'"
    )


def _check_name(node: Pytree, name: str) -> None:
    """Refuse a node whose saved name has since been taken by an unrelated class."""
    holder = SAVED_CLASSES[name].__qualname__
    if all(kind.__qualname__ != holder for kind in type(node).__mro__):
        raise InputError(
            f"{type(node).__name__} and {holder} are both saved as {name!r}, so one would be "
            "loaded as the other; give each its own name"
        )


def encode(tree: Any, to_placeholder: Hook = lambda node, visit: None) -> tuple[Any, Arrays]:
    """Return the tree's JSON form, and the arrays that it refers to.

    `to_placeholder` sees each node first. It returns the placeholder's contents, or None to have
    the node encoded as usual.
    """
    arrays: Arrays = {}

    def visit(node: Any) -> Any:
        placeholder = to_placeholder(node, visit)
        if placeholder is not None:
            return {"hole": placeholder}
        match node:
            case jax.Array() if is_key(node):
                kind = str(jax.random.key_impl(node))
                return {"key": visit(jax.random.key_data(node)), "kind": kind}
            case np.ndarray() | np.generic() | jax.Array():
                if node.size == 0:  # Orbax cannot save an empty array.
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


def decode(structure: Any, arrays: Arrays, from_placeholder: Hook | None = None) -> Any:
    """The inverse of `encode`. `from_placeholder` gives the object for each placeholder."""

    def visit(node: Any) -> Any:
        match node:
            case {"hole": placeholder}:
                assert from_placeholder, "a tree with placeholders needs a hook to replace them"
                return from_placeholder(placeholder, visit)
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
                make = SAVED_CLASSES.get(name) or RETIRED_CLASSES.get(name)
                if make is None:
                    raise InputError(
                        f"it holds a {name!r}; import the module that defines that first"
                    )
                return make(**{key: visit(x) for key, x in fields.items()})
        return node

    return visit(structure)


def format_of(structure: Any) -> int:
    """The earliest format that can hold an encoded tree: 2 if it has placeholders or keys."""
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


def may_hold_secrets(structure: Any) -> bool:
    """Whether an encoded tree should be readable by its owner alone.

    Secrets are the classes marked `HoldsSecret`, random keys, and instances of a user's classes,
    whose fields jaxdef cannot judge.
    """
    match structure:
        # The second pattern is a stage's placeholder for an instance of a user's class.
        case {"key": _, "kind": _} | {"pytree": _, "with": _}:
            return True
        case {"class": str(name), "fields": dict(fields)}:
            kind = SAVED_CLASSES[name]
            is_secret = issubclass(kind, HoldsSecret) or not is_built_in(kind)
            return is_secret or may_hold_secrets([*fields.values()])
        case dict():
            return may_hold_secrets(list(structure.values()))
        case list():
            return any(map(may_hold_secrets, structure))
    return False
