"""A user's objects in a stage's result. They are left out, and taken again from its inputs."""

import contextlib
import importlib
import json
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxdef.core.pytree import Pytree, is_built_in
from jaxdef.storage.codec import Arrays, decode, encode, format_of
from jaxdef.storage.contents import is_from, linen_fields
from jaxdef.storage.identity import Identity

_JSON = type(None), bool, int, float, str


class HoleError(Exception):
    """The inputs cannot give a part of the result. The text names it."""


def as_defense(model: Any) -> Any:
    """`adapters` saves checkpoints, and so lies in a layer above this one."""
    return importlib.import_module("jaxdef.adapters").as_defense(model)


def _subclasses(kind: type[Pytree]) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _is_data(node: Any) -> bool:
    """Whether the codec gives it back as it was."""
    if isinstance(node, np.ndarray | np.generic | jax.Array):
        return getattr(node.dtype, "kind", "key") not in "OSU"
    if type(node) is dict:
        return all(type(key) in _JSON for key in node)
    is_ours = is_built_in(type(node)) and (
        isinstance(node, tuple) or getattr(node, "_saved_name", None)
    )
    return type(node) in (*_JSON, tuple, list) or bool(is_ours)


class Holes:
    """Names objects by their digests in the walk that identified a stage's inputs."""

    def __init__(self, inputs: Identity) -> None:
        self._inputs, self._known, self._models = inputs, inputs.by_digest(), inputs.models[:]
        self._has_adopted = False

    def _adopt(self) -> None:
        """Add what a stage makes of its inputs with no code of the user's: defenses of models."""
        made: list[Any] = [x for x in _subclasses(Pytree) if is_built_in(x)]
        made.append(importlib.import_module("flax.linen").Module.apply)
        for model in self._models:
            if is_from("flax.nnx", "Module", model):  # As the trainers copy it.
                made.append(importlib.import_module("flax.nnx").clone(model))
            with contextlib.suppress(Exception):  # Most functions are no models.
                made.append(as_defense(model))
        self._known = {self._inputs.of(x): x for x in made} | self._known
        self._has_adopted = True

    def _has(self, digest: str) -> bool:
        if digest not in self._known and not self._has_adopted:
            self._adopt()
        return digest in self._known

    def _leave_out(self, node: Any, visit: Callable[[Any], Any]) -> Any:
        if _is_data(node):
            return None
        if self._has(digest := self._inputs.of(node)):
            return {"input": digest}
        if isinstance(node, types.MethodType):
            return {"method": visit(node.__func__), "of": visit(node.__self__)}
        if isinstance(node, Pytree):
            return {"pytree": visit(type(node)), "with": visit(vars(node))}
        if is_from("flax.linen", "Module", node) and node.scope is None:
            return {"dataclass": visit(type(node)), "with": visit(linen_fields(node))}
        if isinstance(node, tuple) and hasattr(node, "_asdict"):
            return {"dataclass": visit(type(node)), "with": visit(node._asdict())}
        name = getattr(node, "__name__", None)
        raise HoleError(f"{name}, made inside it" if name else f"a new {type(node).__name__}")

    def fill(self, hole: Any, visit: Callable[[Any], Any]) -> Any:
        match hole:
            case {"input": digest} if self._has(digest):
                return self._known[digest]
            case {"method": function, "of": owner}:
                return types.MethodType(visit(function), visit(owner))
            case {"pytree": kind, "with": fields} if issubclass(kind := visit(kind), Pytree):
                # As JAX does, since `__post_init__` has already been through these values.
                node = object.__new__(kind)
                vars(node).update(visit(fields))
                return node
            case {"dataclass": kind, "with": fields} if _is_record(kind := visit(kind)):
                return kind(**visit(fields))
        raise HoleError("a part that its inputs lack")

    def encode(self, result: Any) -> tuple[Any, Arrays]:
        structure, arrays = encode(result, self._leave_out)
        if format_of(structure) > 1:
            again = decode(json.loads(json.dumps(structure)), arrays, self.fill)
            if Identity().of(again) != Identity().of(result):
                raise HoleError("parts that would not be read back as they are")
        return structure, arrays


def _is_record(kind: type) -> bool:
    return issubclass(kind, tuple | importlib.import_module("flax.linen").Module)
