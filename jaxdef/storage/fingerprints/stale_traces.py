"""Clears JAX's caches when they hold a program of a function that has since been edited.

Otherwise a user who changed a global in a notebook would get figures for the old model. JAX cannot
drop a single function's programs, so all are dropped.
"""

import contextlib
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jaxdef.compiler import type_of
from jaxdef.storage.fingerprints.traces import (
    JaxprHasher,
    Trace,
    clear_caches,
    fresh_trace,
    try_trace,
)

# The digest that each of JAX's cached traces had when it was first seen.
_first_digests: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
# The digest of each call's latest fresh trace, by the call's `_signature`.
_latest_digests: dict[int, str] = {}


def refreshed_trace(
    function: Callable[..., Any], *arguments: Any, describe: Callable[[Any], str]
) -> Trace:
    """Return a fresh trace, and clear JAX's caches if they may hold a different one.

    Args:
        function: the same object at each call, so that JAX finds its cached trace.
        arguments: its inputs, as arrays or shapes.
        describe: fingerprints a trace's list of callbacks, so that two lists can be compared.
    """
    fresh = fresh_trace(function, *arguments)
    cached = try_trace(function, arguments)
    if cached is None and not fresh.digest:
        return fresh
    was_cached = cached is not None and cached.jaxpr in _first_digests
    has_changed = _note_digest(function, arguments, fresh.digest)
    if has_changed or cached is None or _differs(cached, fresh, describe):
        clear_caches()
        # Have JAX cache the new trace, so that the next edit can be compared with it.
        cached = try_trace(function, arguments)
        if cached is not None:
            _first_digests[cached.jaxpr] = fresh.digest
        return fresh
    return fresh._replace(was_cached=was_cached)


def refresh_parts(function: Callable[..., Any], parts: Iterable[Any], *arguments: Any) -> None:
    """Clear JAX's caches if `function(part, *arguments)` has changed for any of the parts."""
    calls = [(part, *arguments) for part in parts]
    distinct_calls = {_signature(function, call): call for call in calls}.values()
    for call in distinct_calls:
        digest = fresh_trace(function, *call).digest
        if digest and _note_digest(function, call, digest):
            clear_caches()


def _differs(cached: ClosedJaxpr, fresh: Trace, describe: Callable[[Any], str]) -> bool:
    """Whether JAX's cached trace computes something other than the fresh one."""
    hasher = JaxprHasher()
    if cached.jaxpr not in _first_digests or fresh.callbacks:
        # Keep the first digest. After a write to a NumPy constant, the cached jaxpr shows the new
        # values, but the programs that were compiled from it still hold the old ones.
        _first_digests.setdefault(cached.jaxpr, hasher.program(cached))
    if _first_digests[cached.jaxpr] != fresh.digest:
        return True
    return bool(fresh.callbacks) and describe(hasher.callbacks) != describe(fresh.callbacks)


def _static_parts(structure: Any) -> Iterator[Any]:
    """The classes of a tree's nodes, and the values of their static fields."""
    node = structure.node_data()
    if node:
        kind, fields = node
        yield kind
        yield from fields if isinstance(fields, tuple | list) else [fields]
    for child in structure.children():
        yield from _static_parts(child)


def _signature(function: Callable[..., Any], arguments: Any) -> int:
    """A hash of the key under which JAX caches a call. The key itself would keep models alive."""

    def hash_of(part: Any) -> int:
        try:
            return hash(part)
        except TypeError:  # JAX only compares static fields, so one may be a dict.
            return id(part)

    leaves, structure = jax.tree.flatten(arguments)
    return hash((function, *map(type_of, leaves), *map(hash_of, _static_parts(structure))))


def _note_digest(function: Callable[..., Any], arguments: Any, digest: str) -> bool:
    """Remember a call's digest, and return whether it differs from the previous one.

    Comparing with JAX's cached trace is not enough. If the caches are cleared in the middle of some
    work, that trace is gone, but the programs that are compiled afterwards remain.
    """
    signature = _signature(function, arguments)
    previous = _latest_digests.get(signature)
    _latest_digests[signature] = digest
    if previous is None:
        # Forget the signature when a part is freed, since a new object may reuse its id and hash.
        for part in _static_parts(jax.tree.structure(arguments)):
            owner = part.__self__ if isinstance(part, types.MethodType) else part
            if isinstance(owner, type):  # JAX keeps the classes of nodes for ever.
                continue
            with contextlib.suppress(TypeError):  # A plain value is hashed by its content.
                weakref.finalize(owner, _latest_digests.pop, signature, None)
    return previous not in (None, digest)
