"""The kernel that concatenates arrays along their channels, as a DenseNet does.

It only copies. The gain is that the normalisation and activation after it become its epilogue.
"""

import functools

import numpy as np

from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import Partial, Plan, split
from jaxdef.compiler.kernels.runtime import Driver
from jaxdef.compiler.kernels.tiles import ceil_div

_TILE_PIXELS = 8
_TASKS_PER_THREAD = 8


@functools.cache
def _compile(width: int) -> int:
    """Compile the driver. A task is (first pixel, stop pixel, then each source's channels)."""
    driver = Driver(width)
    code, task, channels = driver.code, driver.task, driver.header.channels
    # The scratch rows have room to spare, since a source's last vector is stored whole.
    stride = (channels / width + 2) * width
    with code.loop(task[0], task[1], _TILE_PIXELS) as first:
        rows = (task[1] - first).intrinsic("smin", _TILE_PIXELS)
        filled = code.variable(code.constant(0))
        with code.loop(0, driver.header.sources) as number:
            source, own_stride = driver.source(number)
            count = task[number + 2]
            with code.loop(first, first + rows) as pixel:
                target = driver.scratch + (pixel - first) * stride + filled[0]
                for column, mask in code.vectors(count):
                    (target + column).store((source + pixel * own_stride + column).load(mask))
            filled[0] = filled[0] + count
        driver.run_epilogue(driver.scratch, stride, driver.table + first, rows, 0, channels)
    return code.compile()


def _table(pixels: int) -> np.ndarray:
    return np.arange(pixels, dtype=np.int32)


def plan(machine: Machine, pixels: int, channels: tuple[int, ...]) -> Plan:
    """Plan the concatenation of sources with these numbers of channels."""
    parts = split(pixels, machine.threads * _TASKS_PER_THREAD)
    vectors = ceil_div(sum(channels), machine.width)
    return Plan(
        driver=Partial(_compile, (machine.width,)),
        table=Partial(_table, (pixels,)),
        pack=None,
        tasks=np.array([(first, first + count, *channels) for first, count in parts]),
        scratch=_TILE_PIXELS * (vectors + 2) * machine.width,
        zeros=0,
        work=20 * pixels * vectors,
    )
