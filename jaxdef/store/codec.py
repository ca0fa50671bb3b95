"""Trees as JSON plus named arrays: a form that can be stored and hashed, and holds no code."""

import hashlib
import json
from typing import Any

import jax
import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.core.pytree import RETIRED_CLASSES, SAVED_CLASSES, Pytree

Arrays = dict[str, np.ndarray]


def _is_stored(node: Pytree, field: str, value: Any) -> bool:
    if field not in node._later_fields:
        return True
    default = getattr(type(node), field)
    return type(value) is not type(default) or value != default


def encode(tree: Any) -> tuple[Any, Arrays]:
    arrays: Arrays = {}

    def visit(node: Any) -> Any:
        match node:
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
            case Pytree(_saved_name=str(name)):
                fields = sorted(item for item in vars(node).items() if _is_stored(node, *item))
                return {"class": name, "fields": {key: visit(value) for key, value in fields}}
        raise InputError(
            f"a {type(node).__name__} cannot be saved, since checkpoints hold no code; build it "
            "from arrays and from classes declared with saved_as='a-name'"
        )

    return visit(tree), arrays


def decode(node: Any, arrays: Arrays) -> Any:
    match node:
        case {"array": name}:
            return np.asarray(arrays[name])
        case {"empty": shape, "dtype": dtype}:
            return np.zeros(shape, dtype)
        case {"tuple": items}:
            return tuple(decode(item, arrays) for item in items)
        case {"list": items}:
            return [decode(item, arrays) for item in items]
        case {"dict": items}:
            return {key: decode(item, arrays) for key, item in items}
        case {"class": name, "fields": fields}:
            if not (make := SAVED_CLASSES.get(name) or RETIRED_CLASSES.get(name)):
                raise InputError(f"it holds a {name!r}; import the module that defines that first")
            return make(**{key: decode(x, arrays) for key, x in fields.items()})
    return node


def fingerprint(tree: Any) -> str:
    """A digest that changes with any setting, weight or pixel in `tree`."""
    structure, arrays = encode(tree)
    digest = hashlib.sha256(json.dumps(structure).encode())
    for array in arrays.values():
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
