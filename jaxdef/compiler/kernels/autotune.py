"""Chooses between the Winograd kernel and the direct or the quantised one for a convolution.

An estimate of the arithmetic and of the weights to load usually decides. If the estimates are close
and the layer is costly, both kernels are timed. The winner is saved under `jaxdef/layers` in the
user's cache folder, because the two round differently and a run should repeat exactly. In
bfloat16 they differ by far more, so there the estimate always decides.
"""

import contextlib
import hashlib
import timeit
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import platformdirs

from jaxdef.compiler.kernels import direct, quantised, winograd
from jaxdef.compiler.kernels.epilogue import Epilogue
from jaxdef.compiler.kernels.libraries import processor
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import Plan
from jaxdef.compiler.kernels.runtime import Access
from jaxdef.compiler.windows import Window
from jaxdef.core.output.files import write_text

# Fetching a weight from memory takes about as long as this many vector operations.
_WEIGHT_LOAD_COST = 1.5
# Both kernels are timed if their estimates are within this factor, and above this many operations.
_CLOSE = 1.5
_WORTH_TIMING = 1e7

# For each timed layer, the index of the faster plan.
_timed: dict[str, int] = {}


def timed_choices() -> dict[str, int]:
    """The winner for each timed layer that this process has met."""
    return dict(_timed)


def adopt_choices(choices: dict[str, int]) -> bool:
    """Keep to another process's winners from now on. False if this one already uses others."""
    return all(_timed.setdefault(name, winner) == winner for name, winner in choices.items())


def _seconds(machine: Machine, plan: Plan, window: Window, inputs: int, outputs: int) -> float:
    """The time that one plan takes on a layer of ones, at best of four runs."""
    assert plan.pack
    settings = plan.settings(machine, [Access(inputs), Access(0)], 2, outputs)
    images = np.ones((window.images, window.down.size, window.across.size, inputs), np.float32)
    weights = plan.pack(np.ones((3, 3, inputs, outputs), np.float32))
    buffers = jax.device_put((settings, plan.table(), images, weights))
    results = [((*window.output_shape, outputs), np.float32)]
    run = jax.jit(lambda buffers: plan.run(machine, Epilogue(), results, *buffers)[0])
    return min(timeit.repeat(lambda: run(buffers).block_until_ready(), number=1, repeat=4))


def _cache_file(name: str) -> Path:
    return platformdirs.user_cache_path("jaxdef") / "layers" / name


def _faster_by_timing(
    machine: Machine, plans: Sequence[Plan], window: Window, inputs: int, outputs: int
) -> Plan:
    """The faster plan, as timed now or in an earlier process."""
    shape = window, inputs, outputs
    name = hashlib.sha256(f"{processor()[0]}{machine}{shape}".encode()).hexdigest()[:24]
    with contextlib.suppress(OSError):
        saved = _cache_file(name).read_bytes()
        if saved in (b"0", b"1"):  # A damaged file is ignored, and written again.
            _timed.setdefault(name, int(saved))
    if name not in _timed:
        # Time them on another thread, which is outside any JAX trace that the caller is in.
        with ThreadPoolExecutor(1) as thread:
            seconds = [*thread.map(lambda plan: _seconds(machine, plan, *shape), plans)]
        _timed.setdefault(name, int(np.argmin(seconds)))  # Another thread may have been first.
        with contextlib.suppress(OSError):  # With a read-only cache, the next process times again.
            write_text(_cache_file(name), str(_timed[name]))
    return plans[_timed[name]]


def plan_convolution(
    machine: Machine, window: Window, inputs: int, outputs: int, is_gradient: bool = False
) -> Plan:
    """The best plan for an ungrouped convolution from `inputs` to `outputs` channels.

    Winograd's method makes bfloat16's error four times as large. That does no harm to a gradient,
    but in the forward pass it would switch more ReLUs, so there its products stay in float32.
    Likewise, only a gradient is multiplied in bytes.
    """
    in_bytes = machine.bfloat16 and is_gradient and quantised.applies(inputs, outputs)
    direct_plan = (quantised if in_bytes else direct).plan(machine, window, inputs, outputs)
    if not (machine.winograd and winograd.applies(window)):
        return direct_plan
    direct_pairs = bool(direct_plan.must_round)
    pairs = direct_pairs and is_gradient and inputs % 2 == 0
    plans = direct_plan, winograd.plan(machine, window, inputs, outputs, pairs)
    # For each pair of channels, the direct kernel loads 9 weights and Winograd's loads 36.
    words = 9 / 4 if in_bytes else 9 / 2 if direct_pairs else 9, 36 / 2 if pairs else 36
    costs = [
        plan.work + _WEIGHT_LOAD_COST * weights * inputs * outputs
        for plan, weights in zip(plans, words, strict=True)
    ]
    if direct_pairs or max(costs) > _CLOSE * min(costs) or min(costs) < _WORTH_TIMING:
        return plans[int(np.argmin(costs))]
    return _faster_by_timing(machine, plans, window, inputs, outputs)
