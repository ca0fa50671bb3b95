"""Lists the parts of an object that `objects.Identity` should hash.

It knows the usual types of Python, JAX, Flax and PyTorch, and leaves out their internal counters
and caches, which change without affecting what the object does.
"""

import collections
import contextvars
import copyreg
import dataclasses
import enum
import functools
import logging
import sys
import threading
import types
import weakref
from typing import Any

import jax
import numpy as np

from jaxdef.storage.fingerprints.digests import digest_of_array

_WITHOUT_CONTENTS = (
    logging.Logger,
    contextvars.ContextVar,
    type(threading.Lock()),
    type(threading.RLock()),
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
_POINTER_BYTES = tuple.__itemsize__


class UnidentifiedError(Exception):
    """An object cannot be inspected, so it has no fingerprint. The text names the object."""


class ChoosesFingerprint:
    """Base of jaxdef's classes whose fingerprint is not simply that of their attributes."""

    def _fingerprinted(self) -> dict[str, Any]:
        """The values to hash, by name. It may raise `UnidentifiedError`."""
        raise NotImplementedError


def is_from(library: str, name: str, item: Any) -> bool:
    """`isinstance(item, library.name)`, without importing the library.

    A library that has not been imported cannot have made the item.
    """
    return isinstance(item, getattr(sys.modules.get(library), name, ()))


def is_module(item: Any) -> bool:
    """Whether it is a PyTorch, Flax linen or Flax NNX module."""
    return any(is_from(x, "Module", item) for x in ("torch.nn", "flax.linen", "flax.nnx"))


def linen_fields(module: Any) -> dict[str, Any]:
    """The arguments that would construct an equal, unbound linen module."""
    fields = (x.name for x in dataclasses.fields(module) if x.name != "parent" and x.init)
    return {name: vars(module)[name] for name in fields}


def _tensor_contents(tensor: Any) -> list[Any]:
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return ["unset"]
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    content = dense.cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy()
    form = f"{tensor.dtype}{tensor.shape}{tensor.requires_grad}"
    return [form + digest_of_array(content)]


def _torch_module_contents(module: Any) -> list[Any]:
    """A module's attributes, which include its weights, children and hooks."""
    if is_from("torch.jit", "ScriptModule", module):
        has_code = hasattr(module, "code_with_constants")
        code, constants = module.code_with_constants if has_code else (None, None)
        tensors = [*module.state_dict().items()]
        return [code, constants and constants.const_mapping, tensors, [*module.children()]]
    if "_orig_mod" in module._modules:  # From torch.compile.
        return [module._orig_mod]
    found: list[Any] = []
    for name, member in vars(module).items():
        if isinstance(member, dict | set) and not member:
            continue
        if "_hooks" in name and isinstance(member, dict):
            # Drop the keys, which come from a counter of all the hooks in the process.
            member = list(member.values())
        found += [name, member]
    return found


def _attributes(item: Any) -> list[Any] | None:
    """An object's `__dict__` and slots, or None if it also has state that lives in C."""
    kind = type(item)
    slots = copyreg._slotnames(kind)  # type: ignore[attr-defined]
    # An object has hidden state if it is larger than these pointers account for. Pickle does this.
    pointers = len(slots) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    if kind.__itemsize__ or kind.__basicsize__ > object.__basicsize__ + _POINTER_BYTES * pointers:
        return None
    return [getattr(item, "__dict__", None), [getattr(item, x, None) for x in slots]]


def _as_pickled(item: Any) -> list[Any]:
    """The parts from which pickle would rebuild the object."""
    reducer = copyreg.dispatch_table.get(type(item))
    try:
        recipe = reducer(item) if reducer else item.__reduce_ex__(4)
    except Exception as error:
        raise UnidentifiedError(f"a {type(item).__name__}") from error
    if isinstance(recipe, str):
        return [recipe]
    # The constructor, its arguments and the state; then iterators over any list and dict items.
    return [*recipe[:3], *(x and list(x) for x in recipe[3:5])]


def contents_of(item: Any) -> list[Any]:
    """The values that, together with its class, decide what an object does."""
    match item:
        case ChoosesFingerprint():
            return list(item._fingerprinted().values())
        case dict() | types.MappingProxyType():
            extra = getattr(item, "__dict__", None), getattr(item, "default_factory", None)
            return [*(x for pair in item.items() for x in pair), *extra]
        case tuple() | list() | collections.deque():
            return [*item, getattr(item, "__dict__", None)]
        case types.MethodType():
            return [item.__func__, item.__self__]
        case staticmethod() | classmethod():
            return [item.__func__]
        case types.ClassMethodDescriptorType():
            return [item.__objclass__, item.__name__]
        case property():
            return [item.fget, item.fset]
        case functools.cached_property():
            return [item.func]
        case functools.partial():
            return [item.func, item.args, item.keywords]
        case enum.Enum():
            return [item.name, item.value]
        case weakref.ref():
            return [item()]
        case np.ndarray():  # Only arrays of Python objects get here.
            return [item.tolist()]
        case jax.core.Tracer():
            raise UnidentifiedError("a traced value")
        case jax.tree_util.PyTreeDef():
            return [item.node_data(), item.children()]
        case jax.Device():
            return []
    if isinstance(item, _WITHOUT_CONTENTS) or is_from("flax.nnx.tracers", "TraceState", item):
        return []
    if is_from("torch", "Tensor", item):
        return _tensor_contents(item)
    if is_from("torch.nn", "Module", item):
        return _torch_module_contents(item)
    if is_from("torch", "Generator", item):
        return [item.get_state()]
    if is_from("flax.linen", "Module", item):
        bound = item.scope and [item.scope.variables(), item.scope.rngs]
        return [linen_fields(item), bound]
    attributes = _attributes(item)
    if attributes is not None:
        return attributes
    # A wrapper such as `jax.jit` or `functools.cache` computes what its function does.
    return [item.__wrapped__] if hasattr(item, "__wrapped__") else _as_pickled(item)
