"""Stores a stage's result even though it holds a user's objects, which a checkpoint cannot.

A user's model, class or function in the result nearly always comes from the stage's inputs. So it
is stored as a placeholder that holds its digest, and a later run takes the object with that digest
from its own inputs. A placeholder has one of these forms:

    {"input": digest}                     an object among the inputs
    {"method": function, "of": owner}     a bound method
    {"pytree": class, "with": fields}     a new instance of a `Pytree` class that has no saved name
    {"dataclass": class, "with": fields}  a new linen module or named tuple
"""

import contextlib
import json
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxdef.core.pytree import Pytree, is_built_in
from jaxdef.storage.checkpoints.codec import Arrays, decode, encode, format_of
from jaxdef.storage.fingerprints.contents import is_from, linen_fields
from jaxdef.storage.fingerprints.objects import Identity

_JSON_TYPES = type(None), bool, int, float, str


class PlaceholderError(Exception):
    """A part of the result cannot be recovered from the inputs. The text names that part."""


def _subclasses(kind: type[Pytree]) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _is_data(node: Any) -> bool:
    """Whether the codec can store this node, its children aside, and read it back unchanged."""
    if isinstance(node, np.ndarray | np.generic | jax.Array):
        # Orbax stores no objects or strings. A random key's dtype has no `kind`.
        return getattr(node.dtype, "kind", None) not in ("O", "S", "U")
    if type(node) is dict:
        return all(type(key) in _JSON_TYPES for key in node)
    if is_built_in(type(node)):
        return isinstance(node, tuple) or bool(getattr(node, "_saved_name", None))
    return type(node) in (*_JSON_TYPES, tuple, list)


def _is_record_class(kind: type) -> bool:
    """Whether a "dataclass" placeholder may call this class. A stored file may name any input."""
    from flax import linen

    return issubclass(kind, tuple | linen.Module)


class Placeholders:
    """Encodes and decodes one stage's result.

    Args:
        inputs: the `Identity` that hashed the stage's inputs, and so knows them by digest.
        as_defense: wraps a user's model as a defense, in the way that the stage itself would.
    """

    def __init__(self, inputs: Identity, as_defense: Callable[[Any], Any]) -> None:
        self._inputs = inputs
        self._as_defense = as_defense
        self._known = inputs.by_digest()
        self._models = list(inputs.models)
        self._knows_derived_objects = False

    def encode(self, result: Any) -> tuple[Any, Arrays]:
        """As `codec.encode`. It raises `PlaceholderError` unless decoding restores the result."""
        structure, arrays = encode(result, self._to_placeholder)
        if format_of(structure) > 1:
            restored = self.decode(json.loads(json.dumps(structure)), arrays)
            if Identity().of(restored) != Identity().of(result):
                raise PlaceholderError("parts that would not be read back as they are")
        return structure, arrays

    def decode(self, structure: Any, arrays: Arrays) -> Any:
        """As `codec.decode`. It raises `PlaceholderError` if the inputs lack a needed object."""
        return decode(structure, arrays, self._from_placeholder)

    def _add_derived_objects(self) -> None:
        """Learn the objects that jaxdef's own code may derive from the inputs.

        They are jaxdef's classes, and the defenses and copies that it makes of a user's models.
        Making them takes time, so it waits until a digest is not found among the inputs.
        """
        from flax import linen

        derived: list[Any] = [kind for kind in _subclasses(Pytree) if is_built_in(kind)]
        derived.append(linen.Module.apply)
        for model in self._models:
            if is_from("flax.nnx", "Module", model):
                from flax import nnx

                derived.append(nnx.clone(model))  # Training works on such a clone.
            with contextlib.suppress(Exception):  # Most callables are not models.
                derived.append(self._as_defense(model))
        self._known = {self._inputs.of(x): x for x in derived} | self._known
        self._knows_derived_objects = True

    def _has(self, digest: str) -> bool:
        if digest not in self._known and not self._knows_derived_objects:
            self._add_derived_objects()
        return digest in self._known

    def _to_placeholder(self, node: Any, visit: Callable[[Any], Any]) -> Any:
        if _is_data(node):
            return None
        digest = self._inputs.of(node)
        if self._has(digest):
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
        raise PlaceholderError(
            f"{name}, made inside it" if name else f"a new {type(node).__name__}"
        )

    def _from_placeholder(self, placeholder: Any, visit: Callable[[Any], Any]) -> Any:
        match placeholder:
            case {"input": digest} if self._has(digest):
                return self._known[digest]
            case {"method": function, "of": owner}:
                return types.MethodType(visit(function), visit(owner))
            case {"pytree": encoded_class, "with": fields}:
                kind = visit(encoded_class)
                if issubclass(kind, Pytree):
                    # Bypass `__init__`, since `__post_init__` has already processed these values.
                    node = object.__new__(kind)
                    vars(node).update(visit(fields))
                    return node
            case {"dataclass": encoded_class, "with": fields}:
                kind = visit(encoded_class)
                if _is_record_class(kind):
                    return kind(**visit(fields))
        raise PlaceholderError("a part that its inputs lack")
