"""Compiles a module to JAX: records it, converts the recording, and verifies the result.

The outcome is cached for each module and shape of input. Recording is cheap and is done every time,
to see whether the module has changed. Verification compiles a program, and is done only if it has.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxdef.adapters.pytorch.bridge import Bridge
from jaxdef.adapters.pytorch.conversion.compiled_module import CompiledModule
from jaxdef.adapters.pytorch.conversion.operators import OPERATORS
from jaxdef.adapters.pytorch.graph import Graph, Shape, UntraceableError
from jaxdef.adapters.pytorch.per_module import PerModule
from jaxdef.adapters.pytorch.recording.tracing import Trace, same_weights, trace
from jaxdef.adapters.pytorch.verification import (
    agree_within_rounding,
    find_mismatch,
    is_judged_as_recorded,
    trial_inputs,
)
from jaxdef.core.errors import cause_of


class _Verified(NamedTuple):
    """A recording that has been compared with its module."""

    graph: Graph
    weights: tuple[Array, ...]
    answers: np.ndarray
    """The module's output for fixed noise, which reveals changes that a recording cannot see."""
    mismatch: str | None
    """How the compiled form differs from the module, or None if it does not."""


_cache: PerModule[dict[Shape, _Verified]] = PerModule(dict)


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    """A copy that is aligned to 64 bytes, which XLA adopts without copying it once more."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _record_and_verify(bridge: Bridge, shape: Shape, images: np.ndarray | None) -> _Verified:
    """The cached entry if the graph, the weights and the answers are unchanged, or a new one."""
    inputs = trial_inputs(shape, images)
    cached = _cache[bridge.module].get(shape)

    def copy_if_changed(found: Trace) -> Trace | None:
        if cached and cached.graph == found.graph and same_weights(cached.weights, found.weights):
            return None
        # Copy the weights: on a CPU, JAX would share the module's memory and follow its changes.
        return Trace(found.graph, [_aligned_copy(x) for x in found.weights])

    changed = trace(bridge, inputs, OPERATORS, copy_if_changed)
    answers = bridge.outputs(shape, np.zeros(2, np.uint32), trial_inputs(shape)[:1])
    if changed:
        graph, weights = changed.graph, tuple(jax.device_put(changed.weights))
    else:
        assert cached
        if agree_within_rounding(answers, cached.answers):
            return cached
        graph, weights = cached.graph, cached.weights
    mismatch = find_mismatch(CompiledModule((graph,), (weights,)), bridge, inputs)
    verified = _Verified(graph, weights, answers, mismatch)
    _cache[bridge.module][shape] = verified
    return verified


def compile_module(
    bridge: Bridge, shapes: Iterable[Shape], images: np.ndarray | None = None
) -> CompiledModule:
    """The module as it is now, compiled for inputs of each of these shapes.

    It is verified on inputs that resemble `images`, or on noise. Raises `UntraceableError` for a
    module that must stay on the bridge.
    """
    entries = []
    # Work on another thread, which is outside any JAX trace that the caller is in.
    with ThreadPoolExecutor(1) as thread:
        for shape in sorted(shapes):
            entry = thread.submit(_record_and_verify, bridge, shape, images).result()
            if entry.mismatch:
                raise UntraceableError(entry.mismatch)
            entries.append(entry)
    return CompiledModule(tuple(x.graph for x in entries), tuple(x.weights for x in entries))


def compile_unverified(bridge: Bridge, inputs: np.ndarray) -> CompiledModule:
    """The module compiled for inputs like these two, as a stand-in that may be slightly wrong.

    That saves the seconds that verification takes to compile a program of its own.
    """
    graph, weights = trace(
        bridge, inputs, OPERATORS, lambda x: Trace(x.graph, [*map(_aligned_copy, x.weights)])
    )
    compiled = CompiledModule((graph,), (tuple(jax.device_put(weights)),))
    try:
        jax.eval_shape(lambda module, x: module(x), compiled, inputs)
    except Exception as error:
        raise UntraceableError(f"its compiled form fails ({cause_of(error)})") from error
    return compiled


def graphs_and_weights(
    bridge: Bridge, shapes: Sequence[Shape], images: np.ndarray
) -> tuple[list[str], Any] | None:
    """See `jaxdef.adapters.pytorch.graphs_and_weights`."""
    try:
        compiled = compile_module(bridge, shapes, images)
    except UntraceableError:
        return None
    if not all(is_judged_as_recorded(bridge, trial_inputs(shape, images)) for shape in shapes):
        return None
    return [graph.digest for graph in compiled.graphs], compiled.weights
