"""What a JAX function computes now: a fresh trace, the values that it reads, and its answers.

JAX reuses a trace for as long as the function and its static arguments are equal, even if a global
that the function reads has changed. The traces here bypass that cache, at every depth.
"""

import contextlib
import hashlib
import itertools
import random
import re
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxdef.compiler.program import optimised, type_of
from jaxdef.core.backend import deterministic
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.rewrite import bodies
from jaxdef.storage.codec import is_key
from jaxdef.storage.digests import digest_of_array

# Its value is part of the key of each of JAX's caches.
_context = jax.make_user_context(default_value=0)
_context_values = itertools.count(1)
# JAX keeps the parts of each fresh trace, about 5 kB an operation, until its caches are cleared.
_MOST_KEPT_OPERATIONS = 40_000
_kept_operations = 0
# The digest that each of JAX's cached traces had when it was first seen.
_first_digests: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
# The digest of each call's latest fresh trace, by the call's `_signature`.
_latest_digests: dict[int, str] = {}
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Trace(NamedTuple):
    """All that a traced function does."""

    digest: str
    """Of its operations and constants. It is empty if the function cannot be traced."""
    constants: list[Any]
    """The arrays that it reads, other than its arguments."""
    calls_out: list[Any]
    """The Python functions that it calls as it runs. The digest cannot see into them."""
    has_custom_derivative: bool = False
    """If so, only a trace of its gradient shows all of it."""
    was_cached: bool = False
    """Whether JAX already held this very trace."""


_NO_TRACE = Trace("", [], [])


def _is_foreign(operation: JaxprEqn) -> bool:
    """Whether it is a primitive that neither JAX nor jaxdef defines."""
    implementation = getattr(operation.primitive.impl, "func", operation.primitive.impl)
    return not str(getattr(implementation, "__module__", "")).startswith(("jax.", "jaxdef."))


class _Reader:
    """Hashes a jaxpr. JAX's own text for one leaves out the constants' values."""

    def __init__(self) -> None:
        self.constants: list[Any] = []
        self.calls_out: list[Any] = []
        self.has_custom_derivative = False
        self.operations = 0
        self._digests: dict[int, str] = {}

    def _constant(self, value: Any) -> str:
        if isinstance(jax.typeof(value), jax.ref.AbstractRef):
            value = value[...]
        if isinstance(value, jax.Array) and is_key(value):
            value = jax.random.key_data(value)
        self.constants.append(value)
        return digest_of_array(np.asarray(value))

    def _parameter(self, value: Any) -> str:
        if isinstance(value, ClosedJaxpr | Jaxpr):
            return self.program(value)
        if isinstance(value, tuple | list):
            return f"({','.join(map(self._parameter, value))})"
        if isinstance(value, np.ndarray | jax.Array):
            return self._constant(value)
        if isinstance(value, frozenset | set):  # Its order differs between processes.
            return repr(sorted(map(repr, value)))
        is_function = callable(value) or hasattr(value, "call_wrapped")
        if is_function and not isinstance(value, type):  # A callback, or a derivative's rule.
            return type(value).__name__
        return _ADDRESS.sub("", repr(value))

    def _operation(self, operation: JaxprEqn) -> list[str]:
        name, parameters = operation.primitive.name, operation.params
        self.operations += 1
        self.has_custom_derivative |= name.startswith("custom_") or "_prim" in parameters
        # A callback with no results, such as `jax.debug.callback`, changes no answer.
        if "callback" in parameters and operation.outvars:
            self.calls_out.append(parameters["callback"])
        elif _is_foreign(operation):
            self.calls_out.append(operation.primitive.impl)
        elif "_prim" in parameters and not bodies(operation):  # An object defines the operation.
            self.calls_out.append(parameters["_prim"])
        described = [f"{key}={self._parameter(parameters[key])}" for key in sorted(parameters)]
        return [name, *described, *map(self.program, bodies(operation))]

    def program(self, program: ClosedJaxpr | Jaxpr) -> str:
        if id(program) in self._digests:
            return self._digests[id(program)]
        if isinstance(program, ClosedJaxpr) and program.jaxpr is not program:
            parts = [self.program(program.jaxpr)]
        else:
            parts = self._steps(program)
        parts += map(self._constant, getattr(program, "consts", ()))
        self._digests[id(program)] = hashlib.sha256("\n".join(parts).encode()).hexdigest()
        return self._digests[id(program)]

    def _steps(self, jaxpr: Jaxpr) -> list[str]:
        numbers: dict[Any, int] = {}

        def name(variable: Any) -> str:
            if isinstance(variable, Literal):
                return f"{variable.aval}={self._constant(variable.val)}"
            return f"{variable.aval}#{numbers.setdefault(variable, len(numbers))}"

        parts = [*map(name, jaxpr.constvars), "inputs", *map(name, jaxpr.invars)]
        for operation in jaxpr.eqns:
            parts += [*self._operation(operation), *map(name, operation.invars)]
            parts += ["gives", *map(name, operation.outvars)]
        return [*parts, "returns", *map(name, jaxpr.outvars)]


def _traced(function: Callable[..., Any], arguments: Any) -> ClosedJaxpr | None:
    try:
        # The engine traces at this precision too, so the two share the traces of inner functions.
        with jax.default_matmul_precision("highest"):
            return jax.jit(function).trace(*jax.tree.map(type_of, arguments)).jaxpr
    except Exception:  # A user's code may raise anything. The caller's own use will report it.
        return None


@contextlib.contextmanager
def uncached() -> Iterator[None]:
    """In this block JAX reuses no trace from before it, not even an inner `jit`'s or `scan`'s."""
    with _context(next(_context_values)):
        yield


def fresh_trace(function: Callable[..., Any], *arguments: Any) -> Trace:
    """Trace the function as a new process would. Only the arguments' shapes and types count."""
    global _kept_operations
    if _kept_operations > _MOST_KEPT_OPERATIONS:
        _clear_caches()
    with uncached():
        # A new function, so that JAX forgets its trace along with it.
        traced = _traced(lambda *inputs: function(*inputs), arguments)
    if traced is None:
        return _NO_TRACE
    reader = _Reader()
    digest = reader.program(traced)
    _kept_operations += reader.operations
    return Trace(digest, reader.constants, reader.calls_out, reader.has_custom_derivative)


def _clear_caches() -> None:
    global _kept_operations
    jax.clear_caches()
    _kept_operations = 0


def refreshed_trace(
    function: Callable[..., Any], *arguments: Any, describe: Callable[[Any], str]
) -> Trace:
    """A fresh trace. If JAX may hold programs of another, all of JAX's caches are cleared.

    Args:
        function: the same object at each call, so that JAX finds its cached trace.
        arguments: its inputs, as arrays or shapes.
        describe: gives equal text for equivalent lists of the functions that traces call out to.
    """
    fresh = fresh_trace(function, *arguments)
    cached = _traced(function, arguments)
    if cached is None and not fresh.digest:
        return fresh
    was_cached = cached is not None and cached.jaxpr in _first_digests
    has_changed = _record(function, arguments, fresh.digest)
    if has_changed or cached is None or _differs(cached, fresh, describe):
        _clear_caches()
        # Cache the new trace, so that the next edit shows against it.
        if (cached := _traced(function, arguments)) is not None:
            _first_digests[cached.jaxpr] = fresh.digest
        return fresh
    return fresh._replace(was_cached=was_cached)


def refresh_parts(function: Callable[..., Any], parts: Iterable[Any], *arguments: Any) -> None:
    """Clear JAX's caches if `function(part, *arguments)` has changed for any of the parts."""
    calls = [(part, *arguments) for part in parts]
    for call in {_signature(function, x): x for x in calls}.values():
        digest = fresh_trace(function, *call).digest
        if digest and _record(function, call, digest):
            _clear_caches()


def _differs(cached: ClosedJaxpr, fresh: Trace, describe: Callable[[Any], str]) -> bool:
    reader = _Reader()
    if cached.jaxpr not in _first_digests or fresh.calls_out:
        # Keep the first digest: a trace follows writes to a NumPy array, but its programs do not.
        _first_digests.setdefault(cached.jaxpr, reader.program(cached))
    if _first_digests[cached.jaxpr] != fresh.digest:
        return True
    return bool(fresh.calls_out) and describe(reader.calls_out) != describe(fresh.calls_out)


def _static_parts(structure: Any) -> Iterator[Any]:
    """The classes of a tree's nodes, and the values of their static fields."""
    if node := structure.node_data():
        kind, fields = node
        yield kind
        yield from fields if isinstance(fields, tuple | list) else [fields]
    for child in structure.children():
        yield from _static_parts(child)


def _signature(function: Callable[..., Any], arguments: Any) -> int:
    """A hash of what JAX keys its traces by. The key itself would keep the model alive."""

    def hash_of(part: Any) -> int:
        try:
            return hash(part)
        except TypeError:  # JAX only compares static fields, so one may be a dict.
            return id(part)

    leaves, structure = jax.tree.flatten(arguments)
    return hash((function, *map(type_of, leaves), *map(hash_of, _static_parts(structure))))


def _record(function: Callable[..., Any], arguments: Any, digest: str) -> bool:
    """Note a call's digest, and return whether its previous one was another.

    JAX's cached trace cannot stand for this. If its caches are cleared in the middle of some work,
    the trace is gone, while the programs that are compiled after that remain.
    """
    signature = _signature(function, arguments)
    previous = _latest_digests.get(signature)
    _latest_digests[signature] = digest
    if previous is None:
        # Once a part is gone, another may take its address, and so its hash.
        for part in _static_parts(jax.tree.structure(arguments)):
            owner = part.__self__ if isinstance(part, types.MethodType) else part
            if isinstance(owner, type):  # JAX keeps the classes of nodes for ever.
                continue
            with contextlib.suppress(TypeError):  # A plain value is hashed by its content.
                weakref.finalize(owner, _latest_digests.pop, signature, None)
    return previous not in (None, digest)


def call_model(model: Any, key: jax.Array, images: jax.Array) -> Any:
    return model(key, images)


@contextlib.contextmanager
def _seeding_global_generators(seed: int) -> Iterator[None]:
    """Seed Python's and NumPy's generators, and restore their states afterwards."""
    pythons, numpys = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def answers(model: Defense, images: np.ndarray, seed: int = 0) -> Verdict:
    """The model's verdict on a batch of probe images, as repeatable as it can be made."""
    with deterministic(), _seeding_global_generators(seed):
        verdict = optimised(call_model, rewrite=False)(model, jax.random.key(seed), images)
        return jax.device_get(verdict)
