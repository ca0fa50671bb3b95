"""The kernels that run an epilogue with no layer before it, as BatchNorm needs in training.

One writes the epilogue's outputs, and so applies a batch's statistics. The other sums the outputs
over the pixels, and so computes those statistics.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.kernels.epilogue import Epilogue, EpilogueReader
from jaxdef.compiler.kernels.llvm_builder import FLOAT
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import NO_TABLE, Partial, Plan, split
from jaxdef.compiler.kernels.runtime import Driver, load_record
from jaxdef.compiler.kernels.tiles import ceil_div

# A tile is walked column by column, so it is kept short to read memory almost in order.
_TILE_PIXELS = 8
_LEAST_TASKS = 32
_PREFETCH_DISTANCE = 2048


class _Task(NamedTuple):
    """The pixels from `first` to `stop`. The task's `number` selects its row of partial sums."""

    first: Any
    stop: Any
    number: Any


@functools.cache
def _compile_map(width: int) -> int:
    """Compile a driver that only calls the epilogue, which ignores the tile that it is given."""
    driver = Driver(width)
    code, task, pixels = (
        driver.code,
        load_record(_Task, driver.task),
        driver.code.array("i32", _TILE_PIXELS),
    )
    with code.loop(task.first, task.stop, _TILE_PIXELS) as first:
        for row in range(_TILE_PIXELS):
            pixels[row] = (first + row).cast("trunc", "i32")
        rows = (task.stop - first).intrinsic("smin", _TILE_PIXELS)
        driver.run_epilogue(driver.scratch, 0, pixels, rows, 0, driver.header.channels)
    return code.compile()


@functools.cache
def _compile_sums(width: int, epilogue: Epilogue) -> int:
    """Compile a driver that evaluates the epilogue itself, and adds up each of its outputs."""
    driver, count = Driver(width), len(epilogue.outputs)
    code, task, channels = driver.code, load_record(_Task, driver.task), driver.header.channels
    operands = EpilogueReader(driver.buffers, epilogue, 0, _PREFETCH_DISTANCE)
    zero = code.constant(0, code.vector())
    sums = driver.buffers[driver.header.first_output].at(FLOAT) + task.number * channels * count
    code.call("memset", "ptr", sums, code.constant(0, "i32"), channels * (4 * count))
    with code.loop(task.first, task.stop, _TILE_PIXELS) as first:
        for column, mask in code.vectors(channels):
            evaluate = operands.at_column(column, mask)
            totals = [code.variable(zero) for _ in range(count)]
            with code.loop(first, (first + _TILE_PIXELS).intrinsic("smin", task.stop)) as pixel:
                for total, value in zip(totals, evaluate(pixel, zero), strict=True):
                    total[0] = total[0] + value
            for number, total in enumerate(totals):
                place = sums + channels * number + column
                place.store(place.load(mask) + total[0], mask)
    return code.compile()


def plan(machine: Machine, pixels: int, channels: int, summed: Epilogue | None = None) -> Plan:
    """Plan one pass over `pixels` pixels.

    With `summed`, each task writes the sum of each of that epilogue's outputs over its own pixels.
    So the total does not depend on which thread took which task.
    """
    parts = split(pixels, max(_LEAST_TASKS, machine.threads))
    vectors = ceil_div(channels, machine.width)
    if summed:
        driver = Partial(_compile_sums, (machine.width, summed))
    else:
        driver = Partial(_compile_map, (machine.width,))
    return Plan(
        driver=driver,
        table=NO_TABLE,
        pack=None,
        tasks=np.array([_Task(first, first + n, i) for i, (first, n) in enumerate(parts)]),
        scratch=vectors * machine.width,
        zeros=0,
        work=8 * pixels * vectors,
        prefetch_distance=_PREFETCH_DISTANCE,
    )
