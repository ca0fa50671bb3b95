"""From a module to its checked twin, which is kept while the module stays the same."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxdef.adapters.pytorch.bridge import Bridge
from jaxdef.adapters.pytorch.compiled import CompiledModule
from jaxdef.adapters.pytorch.graph import UntraceableError
from jaxdef.adapters.pytorch.notes import Checked, Shape, notes_on
from jaxdef.adapters.pytorch.tracing import Trace, same_weights, trace
from jaxdef.adapters.pytorch.verification import fault_of, trial_inputs


def _agree(one: np.ndarray, other: np.ndarray) -> bool:
    """Within rounding, which varies with the batch's size and with a GPU's order of sums."""
    rounding = 1e-4 * np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=rounding, equal_nan=True)


def _checked(bridge: Bridge, shape: Shape, images: np.ndarray | None) -> Checked:
    """The last twin is kept if a fresh trace, its weights and the module's answers are the same."""
    inputs, twins = trial_inputs(shape, images), notes_on(bridge.module).twins
    last = twins.get(shape)

    def copy_if_new(found: Trace) -> Trace | None:
        if last and last.graph == found.graph and same_weights(last.weights, found.weights):
            return None
        # On a CPU, JAX would share the module's memory, and so follow its changes.
        return Trace(found.graph, [_aligned_copy(x) for x in found.weights])

    new = trace(bridge, inputs, copy_if_new)
    answers = bridge.outputs(shape, np.zeros(2, np.uint32), trial_inputs(shape)[:1])
    if new:
        graph, weights = new.graph, tuple(jax.device_put(new.weights))
    else:
        assert last
        if _agree(answers, last.answers):
            return last
        graph, weights = last.graph, last.weights
    fault = fault_of(CompiledModule((graph,), (weights,)), bridge, inputs)
    twins[shape] = Checked(graph, weights, answers, fault)
    return twins[shape]


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    """XLA takes over memory that is aligned to 64 bytes, and copies any other once more."""
    room = np.empty(array.nbytes + 64, np.uint8)
    start = -room.ctypes.data % 64
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def compile_module(
    bridge: Bridge, shapes: Iterable[Shape], images: np.ndarray | None = None
) -> CompiledModule:
    """Raises `UntraceableError` for a module that must stay on the bridge."""
    twins = []
    # Another thread is outside any JAX trace that the caller is in.
    with ThreadPoolExecutor(1) as thread:
        for shape in sorted(shapes):
            twins.append(thread.submit(_checked, bridge, shape, images).result())
            if twins[-1].fault:
                raise UntraceableError(twins[-1].fault)
    return CompiledModule(tuple(x.graph for x in twins), tuple(x.weights for x in twins))


def _is_judged_as_recorded(bridge: Bridge, inputs: np.ndarray) -> bool:
    """A trace sees one image with gradients on, and the judge sends a batch with them off."""
    shape, key_data = inputs.shape[1:], np.zeros(2, np.uint32)
    recorded = np.concatenate([bridge.outputs(shape, key_data, x[None], keep=True) for x in inputs])
    judged = bridge.outputs(shape, key_data, inputs)
    return _agree(recorded, judged)


def graphs_and_weights(
    bridge: Bridge, shapes: Sequence[Shape], images: np.ndarray
) -> tuple[list[str], Any] | None:
    """All that the module computes now, or None if no twin gives the module's own answers."""
    try:
        twin = compile_module(bridge, shapes, images)
    except UntraceableError:
        return None
    if not all(_is_judged_as_recorded(bridge, trial_inputs(shape, images)) for shape in shapes):
        return None
    return [graph.digest for graph in twin.graphs], twin.weights
