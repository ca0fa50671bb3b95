"""An epilogue with no layer before it, as BatchNorm needs while it trains."""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.kernels.code import FLOAT
from jaxdef.compiler.kernels.epilogue import Epilogue, Operands
from jaxdef.compiler.kernels.layer import Call, Layer, split
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.product import ceil_div
from jaxdef.compiler.kernels.runtime import Driver, read

# Few, so that memory is read almost in order.
_ROWS = 8
_LEAST_TASKS, _AHEAD = 32, 2048


class _Task(NamedTuple):
    first: Any
    stop: Any
    number: Any


@functools.cache
def _compile_sweep(width: int) -> int:
    driver = Driver(width)
    code, task, pixels = driver.code, read(_Task, driver.task), driver.code.array("i32", _ROWS)
    with code.loop(task.first, task.stop, _ROWS) as first:
        for row in range(_ROWS):
            pixels[row] = (first + row).cast("trunc", "i32")
        rows = (task.stop - first).intrinsic("smin", _ROWS)
        driver.finish(driver.scratch, 0, pixels, rows, 0, driver.header.channels)
    return code.compile()


@functools.cache
def _compile_sums(width: int, epilogue: Epilogue) -> int:
    driver, count = Driver(width), len(epilogue.outputs)
    code, task, channels = driver.code, read(_Task, driver.task), driver.header.channels
    operands, zero = Operands(driver.buffers, epilogue, 0, _AHEAD), code.constant(0, code.vector())
    sums = driver.buffers[driver.header.first_output].at(FLOAT) + task.number * channels * count
    code.call("memset", "ptr", sums, code.constant(0, "i32"), channels * (4 * count))
    with code.loop(task.first, task.stop, _ROWS) as first:
        for column, mask in code.vectors(channels):
            evaluate = operands.at_column(column, mask)
            totals = [code.variable(zero) for _ in range(count)]
            with code.loop(first, (first + _ROWS).intrinsic("smin", task.stop)) as pixel:
                for total, value in zip(totals, evaluate(pixel, zero), strict=True):
                    total[0] = total[0] + value
            for number, total in enumerate(totals):
                place = sums + channels * number + column
                place.store(place.load(mask) + total[0], mask)
    return code.compile()


def plan(machine: Machine, pixels: int, channels: int, summed: Epilogue | None = None) -> Layer:
    """With `summed`, each task writes the sum of each of its outputs over the task's pixels."""
    parts = split(pixels, max(_LEAST_TASKS, machine.threads))
    vectors = ceil_div(channels, machine.width)
    width = (machine.width,)
    return Layer(
        driver=Call(_compile_sums, (*width, summed)) if summed else Call(_compile_sweep, width),
        table=Call(np.zeros, (1, np.int32)),
        pack=None,
        tasks=np.array([_Task(first, first + n, i) for i, (first, n) in enumerate(parts)]),
        scratch=vectors * machine.width,
        zeros=0,
        work=8 * pixels * vectors,
        ahead=_AHEAD,
    )
