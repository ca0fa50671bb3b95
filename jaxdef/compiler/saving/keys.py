"""Names a computation without tracing it, where all of its code is jaxdef's own."""

import dataclasses
import enum
import functools
import hashlib
import os
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxdef.compiler.kernels import libraries, machine
from jaxdef.core.runtime import disk_cache
from jaxdef.core.runtime.backend import on_cpu
from jaxdef.core.runtime.policy import policy
from jaxdef.core.runtime.threads import usable_cores

T = TypeVar("T")

_PLAIN = type(None), bool, int, float, str, bytes
_ARRAYS = np.ndarray, np.generic, jax.Array, jax.ShapeDtypeStruct
# The packages whose code the disk cache's own key covers. Attacks hold Optax's states.
_KNOWN_PACKAGES = "jaxdef.", "optax."


class _UnknownCodeError(Exception):
    """A value may hold a user's code, which only a trace can show."""


def can_save() -> bool:
    """Whether programs are kept on disk. They are not under JAX's aids to debugging."""
    if disk_cache.folder() is None or not on_cpu() or jax.device_count() > 1:
        return False
    return not any(map(disk_cache.jax_setting, ("disable_jit", "debug_nans", "debug_infs")))


def _is_foreign_function(member: Any) -> bool:
    function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    if not isinstance(function, types.FunctionType):
        return False
    home = function.__globals__.get("__name__", "")
    is_standard = home.startswith("namedtuple_") or home.split(".")[0] in sys.stdlib_module_names
    return not (is_standard or home.startswith(_KNOWN_PACKAGES))


def _name_of(code: Any) -> str:
    """The name of a known package's function or class, if no user has replaced any of it."""
    module, name = code.__module__ or "", code.__qualname__
    if not module.startswith(_KNOWN_PACKAGES) or "<" in name:
        raise _UnknownCodeError
    bases = code.__mro__ if isinstance(code, type) else ()
    members = [code, *(member for base in bases for member in vars(base).values())]
    if any(map(_is_foreign_function, members)):
        raise _UnknownCodeError
    return f"{module}.{name}"


def _describe(value: Any, is_static: bool = False) -> Any:
    """The value as plain data. An array counts by its shape and type, and may not be static."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, np.dtype):
        return repr(value)
    if isinstance(value, _ARRAYS) and not is_static:
        return value.shape, str(value.dtype), getattr(value, "weak_type", False)
    if kind in (tuple, list):
        return kind.__name__, [_describe(x, is_static) for x in value]
    if kind is dict:
        return "dict", [(_describe(k, True), _describe(x, is_static)) for k, x in value.items()]
    if kind is functools.partial:
        return "partial", _describe((value.func, value.args, value.keywords), True)
    if isinstance(value, type | types.FunctionType):
        return _name_of(value)
    name = _name_of(kind)
    if isinstance(value, enum.Enum):
        return name, value.name
    if getattr(value, "disk_key", None):  # A `Program` or a recorded module names itself.
        return name, value.disk_key
    if isinstance(value, tuple):
        return name, _describe(tuple(value), is_static)
    if dataclasses.is_dataclass(value):
        return name, [
            _describe(getattr(value, x.name), is_static or x.metadata.get("static", False))
            for x in dataclasses.fields(value)
        ]
    raise _UnknownCodeError


def is_own_code(*values: Any) -> bool:
    """Whether the values hold no user's code, which may not be safe on two threads."""
    try:
        _describe(values)
    except _UnknownCodeError:
        return False
    return True


def _circumstances() -> list[Any]:
    """All else that decides what is traced and compiled."""
    settings = {
        name: value
        for name, value in jax.config.values.items()
        if "cache" not in name and "_log" not in name
    }
    processor = libraries.processor(), machine.host_with_room(), usable_cores()
    return [sorted(settings.items()), os.environ.get("XLA_FLAGS"), policy(), processor]


def key_of(*values: Any) -> str | None:
    """A key for the disk cache, or None if the values hold unknown code or nothing can be saved.

    Arrays count by their shapes and types alone.
    """
    if not can_save():
        return None
    try:
        described = _describe(values)
    except _UnknownCodeError:
        return None
    if disk_cache.has_edited_source():
        return None
    return hashlib.sha256(repr((described, _circumstances())).encode()).hexdigest()


def remembered(function: Callable[..., T]) -> Callable[..., T]:
    """A decorator that keeps a function's results on disk, by `key_of` its arguments.

    It suits a function that learns something from a trace, and reads no array's values.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        key = key_of(function, arguments)
        if key is None:
            return function(*arguments)
        entry = disk_cache.read(key)
        if entry is None:
            entry = [function(*arguments)]
            disk_cache.write(key, entry)
        return entry[0]

    return call
