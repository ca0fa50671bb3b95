"""From a module to its checked twin, which is kept while the module stays the same."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxdef.adapters.pytorch.bridge import Bridge
from jaxdef.adapters.pytorch.compiled import CompiledModule
from jaxdef.adapters.pytorch.graph import UntraceableError
from jaxdef.adapters.pytorch.notes import Checked, Shape, notes_on
from jaxdef.adapters.pytorch.tracing import Trace, same_weights, trace
from jaxdef.adapters.pytorch.verification import fault_of, trial_inputs


def _checked(bridge: Bridge, shape: Shape, images: np.ndarray | None) -> Checked:
    inputs, twins = trial_inputs(shape, images), notes_on(bridge.module).twins

    def copy_if_new(found: Trace) -> Trace | None:
        last = twins.get(shape)
        if last and last.graph == found.graph and same_weights(last.weights, found.weights):
            return None
        # On a CPU, JAX would share the module's memory, and so follow its changes.
        return Trace(found.graph, [_aligned_copy(x) for x in found.weights])

    if new := trace(bridge, inputs, copy_if_new):
        weights = tuple(jax.device_put(new.weights))
        fault = fault_of(CompiledModule((new.graph,), (weights,)), bridge, inputs)
        twins[shape] = Checked(new.graph, weights, fault)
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
