"""Whether a convolution is quicker directly or by Winograd's method, on this machine."""

import contextlib
import hashlib
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import platformdirs

from jaxdef.compiler.geometry import Window
from jaxdef.compiler.kernels import direct, winograd
from jaxdef.compiler.kernels.epilogue import Epilogue
from jaxdef.compiler.kernels.layer import Layer
from jaxdef.compiler.kernels.machine import Machine, processor_name
from jaxdef.compiler.kernels.runtime import Access
from jaxdef.core.files import write_text

# Fetching a weight from memory takes about as long as this many vector operations.
_FETCH = 1.5
# Estimates that are nearer than this are settled by timing, for layers that cost enough to matter.
_CLOSE, _WORTH_TIMING = 1.5, 1e7

_timed: dict[str, int] = {}


def _seconds(machine: Machine, layer: Layer, window: Window, inputs: int, outputs: int) -> float:
    assert layer.pack
    settings = layer.settings(machine, [Access(inputs), Access(0)], 2, outputs)
    images = np.ones((window.images, window.down.size, window.across.size, inputs), np.float32)
    weights = layer.pack(np.ones((3, 3, inputs, outputs), np.float32))
    buffers = jax.device_put((settings, layer.table(), images, weights))
    results = [((*window.output_shape, outputs), np.float32)]
    run = jax.jit(lambda buffers: layer.run(machine, Epilogue(), results, *buffers)[0])
    return min(timeit.repeat(lambda: run(buffers).block_until_ready(), number=1, repeat=4))


def _record_of(name: str) -> Path:
    return platformdirs.user_cache_path("jaxdef") / "layers" / name


def plan_convolution(machine: Machine, window: Window, inputs: int, outputs: int) -> Layer:
    """A timed choice is kept on disk, since the two round differently and runs should repeat."""
    shape = window, inputs, outputs
    if not winograd.applies(window):
        return direct.plan(machine, *shape)
    layers = direct.plan(machine, *shape), winograd.plan(machine, *shape)
    costs = [x.work + _FETCH * n * inputs * outputs for x, n in zip(layers, (9, 36), strict=True)]
    if max(costs) > _CLOSE * min(costs) or min(costs) < _WORTH_TIMING:
        return layers[int(np.argmin(costs))]
    name = hashlib.sha256(f"{processor_name()}{machine}{shape}".encode()).hexdigest()[:24]
    with contextlib.suppress(OSError):
        if (record := _record_of(name).read_bytes()) in (b"0", b"1"):  # Or it is timed again.
            _timed.setdefault(name, int(record))
    if name not in _timed:
        # Another thread is outside any JAX trace that the caller is in.
        with ThreadPoolExecutor(1) as thread:
            seconds = [*thread.map(lambda x: _seconds(machine, x, *shape), layers)]
        _timed[name] = int(np.argmin(seconds))
        with contextlib.suppress(OSError):  # A read-only home costs only the timing, next time.
            write_text(_record_of(name), str(_timed[name]))
    return layers[_timed[name]]
