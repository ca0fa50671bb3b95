"""Fingerprints what a JAX function computes, by hashing its jaxpr and the values that it reads.

A trace shows a changed global, file or library, however the function reaches it. It does not show
an edit to a comment, or to code that never runs.

JAX reuses a trace for as long as the function and its static arguments are equal, even if a global
that the function reads has changed. `fresh_trace` bypasses that cache, at every depth.
"""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxdef.compiler import type_of
from jaxdef.core.interpreter import bodies
from jaxdef.storage.checkpoints.codec import is_key
from jaxdef.storage.fingerprints.digests import digest_of_array

# JAX includes this context's value in the key of each of its caches.
_context = jax.make_user_context(default_value=0)
_context_values = itertools.count(1)
# JAX keeps about 5 kB for each operation of a fresh trace, so clear its caches after this many.
_MOST_KEPT_OPERATIONS = 40_000
_kept_operations = 0
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Trace(NamedTuple):
    """What `fresh_trace` learns about a function."""

    digest: str
    """Of its operations and constants. It is empty if the function cannot be traced."""
    constants: list[Any]
    """The arrays that it reads, other than its arguments."""
    callbacks: list[Any]
    """The Python functions that it calls as it runs. The digest cannot see into them."""
    has_custom_derivative: bool = False
    """Whether it has a custom JVP or VJP rule. Only a trace of its gradient shows such a rule."""
    was_cached: bool = False
    """Whether JAX already held this very trace."""


_NO_TRACE = Trace("", [], [])


def _is_foreign(operation: JaxprEqn) -> bool:
    """Whether it is a primitive that neither JAX nor jaxdef defines."""
    implementation = getattr(operation.primitive.impl, "func", operation.primitive.impl)
    return not str(getattr(implementation, "__module__", "")).startswith(("jax.", "jaxdef."))


class JaxprHasher:
    """Hashes a jaxpr, and collects the fields of its `Trace`.

    JAX's printed form of a jaxpr would not do, since it leaves out the constants' values.
    """

    def __init__(self) -> None:
        self.constants: list[Any] = []
        self.callbacks: list[Any] = []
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
        """Text for one of an equation's parameters, with no memory addresses in it."""
        if isinstance(value, ClosedJaxpr | Jaxpr):
            return self.program(value)
        if isinstance(value, tuple | list):
            return f"({','.join(map(self._parameter, value))})"
        if isinstance(value, np.ndarray | jax.Array):
            return self._constant(value)
        if isinstance(value, frozenset | set):  # A set's order differs between processes.
            return repr(sorted(map(repr, value)))
        is_function = callable(value) or hasattr(value, "call_wrapped")
        if is_function and not isinstance(value, type):  # A callback, or a derivative's rule.
            return type(value).__name__
        return _ADDRESS.sub("", repr(value))

    def _operation(self, operation: JaxprEqn) -> list[str]:
        """Text for an equation's primitive and parameters. It also notes any callback."""
        name, parameters = operation.primitive.name, operation.params
        self.operations += 1
        self.has_custom_derivative |= name.startswith("custom_") or "_prim" in parameters
        # A callback with no results, such as `jax.debug.callback`, changes no answer.
        if "callback" in parameters and operation.outvars:
            self.callbacks.append(parameters["callback"])
        elif _is_foreign(operation):
            self.callbacks.append(operation.primitive.impl)
        elif "_prim" in parameters and not bodies(operation):  # Defined by a Python object.
            self.callbacks.append(parameters["_prim"])
        described = [f"{key}={self._parameter(parameters[key])}" for key in sorted(parameters)]
        return [name, *described, *map(self.program, bodies(operation))]

    def program(self, program: ClosedJaxpr | Jaxpr) -> str:
        """The digest of a jaxpr, including its constants and any jaxprs inside it."""
        if id(program) in self._digests:
            return self._digests[id(program)]
        # In newer versions of JAX, a closed jaxpr is its own `jaxpr`.
        if isinstance(program, ClosedJaxpr) and program.jaxpr is not program:
            parts = [self.program(program.jaxpr)]
        else:
            parts = self._steps(program)
        parts += map(self._constant, getattr(program, "consts", ()))
        self._digests[id(program)] = hashlib.sha256("\n".join(parts).encode()).hexdigest()
        return self._digests[id(program)]

    def _steps(self, jaxpr: Jaxpr) -> list[str]:
        """Text for a jaxpr's equations, with variables numbered in order of appearance."""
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


def try_trace(function: Callable[..., Any], arguments: Any) -> ClosedJaxpr | None:
    """The jaxpr that `jax.jit` gives, from its cache if it has one, or None if tracing fails."""
    try:
        # Use the precision that the search uses, so that both share inner functions' traces.
        with jax.default_matmul_precision("highest"):
            return jax.jit(function).trace(*jax.tree.map(type_of, arguments)).jaxpr
    except Exception:  # A user's code may raise anything. The real call will report it.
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
        clear_caches()
    with uncached():
        # Wrap it in a new lambda, so that JAX drops the trace when the lambda is freed.
        traced = try_trace(lambda *inputs: function(*inputs), arguments)
    if traced is None:
        return _NO_TRACE
    hasher = JaxprHasher()
    digest = hasher.program(traced)
    _kept_operations += hasher.operations
    return Trace(digest, hasher.constants, hasher.callbacks, hasher.has_custom_derivative)


def clear_caches() -> None:
    """`jax.clear_caches`, which also resets the count of operations that JAX keeps."""
    global _kept_operations
    jax.clear_caches()
    _kept_operations = 0
