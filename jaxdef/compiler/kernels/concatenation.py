"""The kernel that concatenates arrays along their channels, as a DenseNet does.

It only copies. The gain is that the normalisation and activation after it become its epilogue.
"""

import functools

import numpy as np

from jaxdef.compiler.kernels import elementwise
from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import Partial, Plan
from jaxdef.compiler.kernels.runtime import Driver


@functools.cache
def _generate(width: int, sources: int, rounded: tuple[int, ...] = ()) -> Function:
    """Generate the driver. Its index table holds each source's number of channels."""
    driver = Driver(width, rounded)
    code, channels = driver.code, driver.header.channels
    # The scratch rows have room to spare, since a source's last vector is stored whole.
    stride = (channels / width + 2) * width
    for first, pixels, rows in elementwise.each_tile(driver):
        start = driver.scratch
        for number in range(sources):
            (source, own_stride), count = driver.source(number), driver.table[number]
            with code.loop(0, rows) as row:
                own, target = source + (first + row) * own_stride, start + row * stride
                for column, mask in code.vectors(count):
                    (own + column + elementwise.PREFETCH_DISTANCE).prefetch()
                    (target + column).store((own + column).load(mask))
            start += count
        driver.run_epilogue(driver.scratch, stride, pixels, rows, 0, channels)
    return code.finish()


def plan(machine: Machine, pixels: int, channels: tuple[int, ...]) -> Plan:
    """Plan the concatenation of sources with these numbers of channels."""
    one_pass = elementwise.plan(machine, pixels, sum(channels))
    return one_pass._replace(
        driver=Partial(_generate, (machine.width, len(channels))),
        table=Partial(np.array, (channels, np.int32)),
        scratch=(one_pass.scratch + 2 * machine.width) * elementwise.TILE_PIXELS,
        work=2 * one_pass.work,
        may_round=tuple(range(len(channels))),
    )
