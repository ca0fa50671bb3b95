"""Walks all the Python state that a module can reach, to see whether a call changes it.

A recording would freeze a counter or a random generator without noticing. So the recorder compares
this state before and after a call, and the bridge watches the generators in it. The walk follows
attributes, containers, closures and the globals that the user's own code names.
"""

import collections
import enum
import functools
import logging
import random
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

import jax
import numpy as np
import torch

from jaxdef.storage.fingerprints.digests import digest_of_array, is_library_file

_PLAIN = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype),
    *(enum.Enum, PurePath, torch.dtype, torch.device),
)
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator, torch.Generator
_Children = Iterable[tuple[str, Any]]


def _is_users(module_name: str | None) -> bool:
    """Whether a Python module is the user's own code, and not an installed library."""
    if (module_name or "").partition(".")[0] in (*sys.stdlib_module_names, "torch", "jaxdef"):
        return False
    return not is_library_file(getattr(sys.modules.get(module_name or ""), "__file__", None) or "")


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """A code object, and those of the functions and comprehensions nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _function_parts(function: types.FunctionType) -> _Children:
    """A function's closure, and for the user's own also its code and the globals it names."""
    code = function.__code__
    yield "", function.__qualname__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield f".{name}", cell.cell_contents
        except ValueError:  # Not yet assigned.
            continue
    if is_library_file(code.co_filename):
        return
    yield ".defaults", (function.__defaults__, function.__kwdefaults__, vars(function))
    codes = list(_codes(code))
    for part in codes:
        constants = [x for x in part.co_consts if not isinstance(x, types.CodeType)]
        yield ".code", (part.co_code, part.co_names, constants)
    names = list(dict.fromkeys(name for part in codes for name in part.co_names))
    for name in (name for name in names if name in function.__globals__):
        found = function.__globals__[name]
        yield f".{name}", found
        if isinstance(found, types.ModuleType) and _is_users(found.__name__):
            yield from ((f".{name}.{x}", vars(found)[x]) for x in names if x in vars(found))


def _class_parts(kind: type) -> _Children:
    """The methods and class attributes that come from the user's own classes."""
    yield "", kind.__qualname__
    for base in kind.__mro__:
        if not _is_users(base.__module__):
            continue
        for name, member in vars(base).items():
            if callable(member) or not name.startswith(("__", "_abc")):
                yield f".{name}", member


def _object_parts(item: Any) -> _Children:
    """An object's class and attributes. A module's `training` flag is left out."""
    yield "", type(item)
    if isinstance(item, torch.jit.ScriptModule):
        yield ".code", getattr(item, "code", None)
        yield ".state", (item.state_dict(), [*item.children()])
        if hasattr(item, "code_with_constants"):
            yield ".constants", item.code_with_constants[1].const_mapping
        return
    if isinstance(item, torch.ScriptObject):  # Such as a quantised layer's packed weights.
        yield ".state", item.__getstate__()
        return
    is_module = isinstance(item, torch.nn.Module)
    slots: Any = {x: getattr(item, x, None) for x in getattr(type(item), "__slots__", ())}
    for name, member in [*getattr(item, "__dict__", {}).items(), *slots.items()]:
        if not is_module:
            yield f".{name}", member
        elif name in ("_modules", "_parameters", "_buffers"):
            yield from ((f".{key}", x) for key, x in member.items())
        elif "_hooks" in name and isinstance(member, dict):
            if member:  # Leave out the keys, which count all the hooks in the process.
                yield f".{name}", list(member.values())
        elif name != "training":
            yield f".{name}", member


def _parts(item: Any) -> _Children:
    """What `item` refers to, each with the text that extends the path to it."""
    match item:
        case dict() | types.MappingProxyType():
            for place, (key, x) in enumerate(list(item.items())):
                if isinstance(key, _PLAIN):
                    yield f"[{key!r}]", x
                else:
                    yield f"[{place}]", (key, x)
        case list() | tuple() | collections.deque():
            yield from ((f"[{place}]", x) for place, x in enumerate(list(item)))
        case set() | frozenset():
            yield "", repr(sorted(repr(x) for x in item if isinstance(x, (*_PLAIN, tuple))))
        case np.ndarray():
            yield "", item.tolist()
        case jax.Array() if not isinstance(item, jax.core.Tracer):
            is_key = jax.dtypes.issubdtype(item.dtype, jax.dtypes.prng_key)
            yield "", np.asarray(jax.random.key_data(item) if is_key else item)
        case types.FunctionType():
            yield from _function_parts(item)
        case types.MethodType():
            yield "", (item.__func__, item.__self__)
        case types.BuiltinFunctionType():
            yield "", (item.__name__, item.__self__)
        case staticmethod() | classmethod():
            yield "", item.__func__
        case property():
            yield "", item.fget
        case functools.partial():
            yield "", (item.func, item.args, item.keywords)
        case type():
            yield from _class_parts(item)
        case types.ModuleType():
            yield "", item.__name__
        case logging.Logger():
            return
        case _:
            yield from _object_parts(item)


def _leaves(
    module: torch.nn.Module, seen: dict[int, tuple[str, Any]] | None = None
) -> Iterator[tuple[str, Any]]:
    """The plain values, arrays, tensors and generators that the module reaches, with their paths.

    An object that is met again yields the path where it was first met. `seen` fills with the other
    objects and their paths, by `id`.
    """
    seen = {} if seen is None else seen
    waiting: list[tuple[str, Any]] = [(type(module).__name__, module)]
    while waiting:
        path, item = waiting.pop()
        is_array = isinstance(item, np.ndarray) and item.dtype != object
        if is_array or isinstance(item, (*_PLAIN, torch.Tensor, *_GENERATORS)):
            yield path, item
        elif id(item) in seen and not isinstance(item, tuple):
            yield path, seen[id(item)][0]
        else:
            seen[id(item)] = path, item
            waiting += [(path + step, part) for step, part in _parts(item)][::-1]


def generator_state(generator: Any) -> str:
    """A text that changes whenever the generator is drawn from."""
    match generator:
        case random.SystemRandom():  # It has no state, so it always counts as changed.
            return repr(generator.random())
        case random.Random():
            return repr(generator.getstate())
        case np.random.Generator():
            return repr(generator.bit_generator.state)
        case torch.Generator():
            return digest_of_array(generator.get_state().numpy())
    return repr([x.tolist() if isinstance(x, np.ndarray) else x for x in generator.get_state()])


def python_state(module: torch.nn.Module) -> dict[str, str]:
    """A text for each part of the module's state, by a name that a message can show.

    Tensors are left out, since the recorder sees writes to those.
    """
    state = {
        "the state of Python's random generator": repr(random.getstate()),
        "the state of NumPy's random generator": generator_state(np.random),
    }
    for path, item in _leaves(module):
        if isinstance(item, _GENERATORS):
            state[f"the state of the random generator {path}"] = generator_state(item)
        elif not isinstance(item, torch.Tensor):
            text = digest_of_array(item) if isinstance(item, np.ndarray) else repr(item)
            state[path] = state.get(path, "") + text
    return state


def generators_of(module: torch.nn.Module) -> list[Any]:
    """The random generators that the module can reach."""
    return [item for _, item in _leaves(module) if isinstance(item, _GENERATORS)]


def modules_of(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules that this one can reach, registered as its submodules or not."""
    seen: dict[int, tuple[str, Any]] = {}
    collections.deque(_leaves(module, seen), maxlen=0)
    return [item for _, item in seen.values() if isinstance(item, torch.nn.Module)]
