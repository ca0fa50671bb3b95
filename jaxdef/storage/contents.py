"""What Python's, JAX's, Flax's and PyTorch's objects consist of, less their counters and caches."""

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

from jaxdef.storage.digests import digest_of_array

_INERT = (
    *(logging.Logger, contextvars.ContextVar, type(threading.Lock()), type(threading.RLock())),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)
_POINTER = tuple.__itemsize__


class UnidentifiedError(Exception):
    """Something's state cannot be seen. The text says what it is."""


def is_from(library: str, name: str, item: Any) -> bool:
    """A library that has not been imported cannot have made the item."""
    return isinstance(item, getattr(sys.modules.get(library), name, ()))


def is_module(item: Any) -> bool:
    return any(is_from(x, "Module", item) for x in ("torch.nn", "flax.linen", "flax.nnx"))


def linen_fields(module: Any) -> dict[str, Any]:
    fields = (x.name for x in dataclasses.fields(module) if x.name != "parent" and x.init)
    return {name: vars(module)[name] for name in fields}


def _tensor(tensor: Any) -> list[Any]:
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return ["unset"]
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    content = dense.cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy()
    form = f"{tensor.dtype}{tensor.shape}{tensor.requires_grad}"
    return [form + digest_of_array(content)]


def _torch_module(module: Any) -> list[Any]:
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
        # The keys count all the hooks that the process has made.
        found += (
            name,
            [*member.values()] if "_hooks" in name and isinstance(member, dict) else member,
        )
    return found


def _attributes(item: Any) -> list[Any] | None:
    """None if the object also has state that lives in C."""
    kind, slots = type(item), copyreg._slotnames(type(item))  # type: ignore[attr-defined]
    pointers = len(slots) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    if kind.__itemsize__ or kind.__basicsize__ > object.__basicsize__ + _POINTER * pointers:
        return None
    return [getattr(item, "__dict__", None), [getattr(item, x, None) for x in slots]]


def _as_pickled(item: Any) -> list[Any]:
    reducer = copyreg.dispatch_table.get(type(item))
    try:
        recipe = reducer(item) if reducer else item.__reduce_ex__(4)
    except Exception as error:
        raise UnidentifiedError(f"a {type(item).__name__}") from error
    if isinstance(recipe, str):
        return [recipe]
    return [*recipe[:3], *(x and list(x) for x in recipe[3:5])]


def contents_of(item: Any) -> list[Any]:
    """All that decides what an object does, beside its class."""
    match item:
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
        case np.ndarray():  # Of objects.
            return [item.tolist()]
        case jax.core.Tracer():
            raise UnidentifiedError("a traced value")
        case jax.tree_util.PyTreeDef():
            return [item.node_data(), item.children()]
        case UnidentifiedError():
            raise item
        case jax.Device():
            return []
    if isinstance(item, _INERT) or is_from("flax.nnx.tracers", "TraceState", item):
        return []
    if is_from("jaxdef.adapters.identity", "Behaviour", item):
        return [item.identity]
    if is_from("jaxdef.adapters.pytorch.bridge", "Bridge", item):
        return [item.module]
    if is_from("torch", "Tensor", item):
        return _tensor(item)
    if is_from("torch.nn", "Module", item):
        return _torch_module(item)
    if is_from("torch", "Generator", item):
        return [item.get_state()]
    if is_from("flax.linen", "Module", item):
        bound = item.scope and [item.scope.variables(), item.scope.rngs]
        return [linen_fields(item), bound]
    if (attributes := _attributes(item)) is not None:
        return attributes
    # `jax.jit` and `functools.cache` answer as the function inside them does.
    return [item.__wrapped__] if hasattr(item, "__wrapped__") else _as_pickled(item)
