"""Joining channels, as in a DenseNet, so that what follows needs no pass of its own."""

import functools

import numpy as np

from jaxdef.compiler.kernels.layer import Call, Layer, split
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.product import ceil_div
from jaxdef.compiler.kernels.runtime import Driver

_ROWS, _TASKS_A_THREAD = 8, 8


@functools.cache
def _compile(width: int) -> int:
    """A task is a first pixel, a last, and each source's channels."""
    driver = Driver(width)
    code, task, channels = driver.code, driver.task, driver.header.channels
    stride = (channels / width + 2) * width
    with code.loop(task[0], task[1], _ROWS) as first:
        rows, filled = (task[1] - first).intrinsic("smin", _ROWS), code.variable(code.constant(0))
        with code.loop(0, driver.header.sources) as number:
            (source, own_stride), count = driver.source(number), task[number + 2]
            with code.loop(first, first + rows) as pixel:
                target = driver.scratch + (pixel - first) * stride + filled[0]
                for column, mask in code.vectors(count):
                    (target + column).store((source + pixel * own_stride + column).load(mask))
            filled[0] = filled[0] + count
        driver.finish(driver.scratch, stride, driver.table + first, rows, 0, channels)
    return code.compile()


def _table(pixels: int) -> np.ndarray:
    return np.arange(pixels, dtype=np.int32)


def plan(machine: Machine, pixels: int, channels: tuple[int, ...]) -> Layer:
    parts, vectors = (
        split(pixels, machine.threads * _TASKS_A_THREAD),
        ceil_div(sum(channels), machine.width),
    )
    return Layer(
        driver=Call(_compile, (machine.width,)),
        table=Call(_table, (pixels,)),
        pack=None,
        tasks=np.array([(first, first + count, *channels) for first, count in parts]),
        scratch=_ROWS * (vectors + 2) * machine.width,
        zeros=0,
        work=20 * pixels * vectors,
    )
