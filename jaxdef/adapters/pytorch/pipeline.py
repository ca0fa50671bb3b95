"""Compiles a module to JAX: records it, converts the recording, and verifies the result.

The outcome is cached for each module and shape of input. A run begins with `recognise`, which
asks the module about two images and records it once. If an earlier run, in any process, saw the
same operators, weights and answers, the module is neither probed nor verified again.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax import Array

from jaxdef.adapters.pytorch.bridge import Bridge
from jaxdef.adapters.pytorch.bridge.probing import ModuleTraits
from jaxdef.adapters.pytorch.conversion.compiled_module import CompiledModule
from jaxdef.adapters.pytorch.conversion.operators import OPERATORS
from jaxdef.adapters.pytorch.drafts import draft_listener
from jaxdef.adapters.pytorch.graph import Graph, Shape, UntraceableError
from jaxdef.adapters.pytorch.per_module import PerModule
from jaxdef.adapters.pytorch.recording.skipping import Layouts
from jaxdef.adapters.pytorch.recording.tracing import Trace, are_equal, trace
from jaxdef.adapters.pytorch.verification import (
    Comparison,
    agree_within_rounding,
    compare,
    is_judged_as_recorded,
    trial_inputs,
)
from jaxdef.compiler import key_of
from jaxdef.core.errors import cause_of
from jaxdef.core.pytree import digest_of_leaves
from jaxdef.core.runtime import disk_cache


class _Verified(NamedTuple):
    """A recording, and what is known of the module that gave it."""

    graph: Graph
    weights: tuple[Array, ...]
    answers: np.ndarray
    """The module's output for fixed noise, which reveals changes that a recording cannot see."""
    traits: ModuleTraits
    """While the bridge holds this very object, the module has been recorded in the current run."""
    comparison: Comparison


_cache: PerModule[dict[Shape, _Verified]] = PerModule(dict)
_layouts: PerModule[Layouts] = PerModule(dict)


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    """A copy that is aligned to 64 bytes, which XLA adopts without copying it once more."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _recording(bridge: Bridge, images: np.ndarray) -> tuple[Graph, tuple[Array, ...]]:
    """The module's graph, and a copy of its weights. If they are unchanged, the cached copy."""
    cached = _cache[bridge.module].get(images.shape[1:])

    def copy_if_changed(found: Trace) -> Trace | None:
        if cached and are_equal(found, Trace(cached.graph, [*cached.weights])):
            return None
        # Copy the weights: on a CPU, JAX would share the module's memory and follow its changes.
        return Trace(found.graph, [*map(_aligned_copy, found.weights)])

    if changed := trace(bridge, images, OPERATORS, _layouts[bridge.module], copy_if_changed):
        return changed.graph, tuple(jax.device_put(changed.weights))
    assert cached
    return cached.graph, cached.weights


def _key_of_kind(module: torch.nn.Module, shape: Shape) -> str | None:
    """Names the saved traits and layouts of the latest such module, a guess at this one's."""
    sizes = [tuple(x.shape) for x in module.parameters()]
    return key_of(recognise, type(module).__qualname__, sizes, shape, str(torch.__version__))


def _saved_kind(module: torch.nn.Module, shape: Shape) -> tuple[ModuleTraits, Layouts] | None:
    key = _key_of_kind(module, shape)
    return disk_cache.read(key) if key else None


def _key_of_recording(graph: Graph, weights: tuple[Array, ...]) -> str | None:
    """Names the saved answers and traits of a module that passed verification."""
    key = key_of(compare, graph, str(torch.__version__))
    return key and key + digest_of_leaves(weights)


def _ask_again(bridge: Bridge, shape: Shape) -> np.ndarray:
    """The module's answers under another seed than at first, so that new randomness shows too."""
    return bridge.ask_known_batch(shape, seed=1)


def _as_before(
    bridge: Bridge, graph: Graph, weights: tuple[Array, ...], answers: np.ndarray | None = None
) -> _Verified | None:
    """An earlier run's outcome for this recording, if the module still answers as it did then.

    `answers` are those of `_ask_again`, if the caller has them already.
    """
    shape = graph.input_shape
    known, traits = _cache[bridge.module].get(shape), bridge.traits(shape)
    if not (known and known.weights is weights):
        # With no module of this kind on disk, spare the digest of the weights.
        key = _key_of_recording(graph, weights) if _saved_kind(bridge.module, shape) else None
        entry = disk_cache.read(key) if key else None
        if entry is None:
            return None
        known = _Verified(graph, weights, *entry)
    if known.traits != traits:
        return None
    answers = _ask_again(bridge, shape) if answers is None else answers
    if not agree_within_rounding(answers, known.answers):
        return None
    return known._replace(traits=traits)


def recognise(module: torch.nn.Module, shape: Shape) -> None:
    """Forget what was found by probing the module, unless it proves to be one that is known."""
    bridge, cached = Bridge(module), _cache[module].get(shape)
    with contextlib.suppress(Exception):  # The module may have changed in any way.
        if cached:
            traits = None if cached.comparison.mismatch else cached.traits
        else:
            traits, layouts = _saved_kind(module, shape) or (None, {})
            _layouts[module].update(layouts)
        if traits is None or traits.one_at_a_time:
            return
        bridge.assume(shape, traits._replace())  # A copy, which no cached entry holds yet.
        # Ask before recording: a module may keep what its first call computes, and a recording
        # would give it zeros.
        answers = _ask_again(bridge, shape)
        known = _as_before(bridge, *_recording(bridge, trial_inputs(shape)[:1]), answers)
        if known and not known.comparison.mismatch:
            _cache[module][shape] = known
            return
    bridge.forget()


def _record_and_verify(
    bridge: Bridge,
    shape: Shape,
    images: np.ndarray | None,
    once_a_run: bool,
    on_traced: Callable[[CompiledModule], None] | None,
) -> _Verified:
    """The earlier outcome if the graph, the weights and the answers are unchanged, or a new one."""
    cached, traits = _cache[bridge.module].get(shape), bridge.traits(shape)
    if once_a_run and cached and cached.traits is traits:
        return cached
    inputs = trial_inputs(shape, images)
    graph, weights = _recording(bridge, inputs[:2])
    verified = _as_before(bridge, graph, weights)
    if verified is None:
        answers = bridge.first_answers(shape)
        comparison = compare(CompiledModule((graph,), (weights,)), bridge, inputs, on_traced)
        findings = answers, traits, comparison
        verified = _Verified(graph, weights, *findings)
        keys = _key_of_recording(graph, weights), _key_of_kind(bridge.module, shape)
        for key, entry in zip(keys, (findings, (traits, _layouts[bridge.module])), strict=True):
            if key and not comparison.mismatch:
                disk_cache.write(key, entry)
    _cache[bridge.module][shape] = verified
    return verified


def compile_module(
    bridge: Bridge,
    shapes: Iterable[Shape],
    images: np.ndarray | None = None,
    once_a_run: bool = False,
) -> CompiledModule:
    """The module as it is now, compiled for inputs of each of these shapes.

    It is verified on inputs that resemble `images`, or on noise. With `once_a_run`, a recording
    that was made since the latest `refresh_model` is trusted. Raises `UntraceableError` for a
    module that must stay on the bridge.
    """
    entries = []
    # Work on another thread, which is outside any JAX trace that the caller is in.
    with ThreadPoolExecutor(1) as thread:
        for shape in sorted(shapes):
            arguments = bridge, shape, images, once_a_run, draft_listener.get()
            entry = thread.submit(_record_and_verify, *arguments).result()
            if entry.comparison.mismatch:
                raise UntraceableError(entry.comparison.mismatch)
            entries.append(entry)
    return CompiledModule(tuple(x.graph for x in entries), tuple(x.weights for x in entries))


def has_fragile_gradient(bridge: Bridge, shapes: Iterable[Shape]) -> bool:
    """After `compile_module`: whether a search in bfloat16 would get a poor gradient from it."""
    return any(_cache[bridge.module][x].comparison.has_fragile_gradient for x in shapes)


def compile_unverified(bridge: Bridge, inputs: np.ndarray) -> CompiledModule:
    """The module compiled for inputs like these two, as a stand-in that may be slightly wrong.

    That saves the seconds that verification takes to compile a program of its own.
    """
    graph, weights = _recording(bridge, inputs[:2])
    compiled = CompiledModule((graph,), (weights,))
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
        compiled = compile_module(bridge, shapes, images, once_a_run=True)
    except UntraceableError:
        return None
    if not all(is_judged_as_recorded(bridge, trial_inputs(shape, images)) for shape in shapes):
        return None
    return [graph.digest for graph in compiled.graphs], compiled.weights
