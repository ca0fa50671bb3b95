"""The kernel that copies rows of channels from places that a table lists.

It does any run of transposes, rolls, slices and pads that keeps rows whole, such as the shuffle of
a map into attention's windows, in one pass.
"""

import functools

import numpy as np

from jaxdef.compiler.kernels import elementwise
from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import Partial, Plan
from jaxdef.compiler.kernels.runtime import Driver

# The source of a row of zeros.
ZEROS = -1


@functools.cache
def _generate(width: int, sources: int, rounded: tuple[int, ...] = ()) -> Function:
    driver = Driver(width, rounded)
    code, channels = driver.code, driver.header.channels
    stride = (channels + (width - 1)) / width * width
    starts = {ZEROS: driver.zeros} | {i: driver.source(i)[0] for i in range(sources)}
    for first, pixels, rows in elementwise.each_tile(driver):
        with code.loop(0, rows) as row:
            entry, target = driver.table + (first + row) * 2, driver.scratch + row * stride
            source, offset = entry[0], entry[1]
            for number, start in starts.items():
                with code.when(source.equals(number)), code.loop(0, channels, width) as column:
                    place = start + offset + column
                    (place + elementwise.PREFETCH_DISTANCE).prefetch()
                    (target + column).store(place.load(code.prefix_mask(channels - column)))
        driver.run_epilogue(driver.scratch, stride, pixels, rows, 0, channels)
    return code.finish()


def plan(machine: Machine, places: np.ndarray, channels: int, sources: int) -> Plan:
    """Plan the copy. For each row of the result, `places` holds a source and an offset in it."""
    one_pass = elementwise.plan(machine, len(places), channels)
    return one_pass._replace(
        driver=Partial(_generate, (machine.width, sources)),
        table=Partial(np.frombuffer, (places.astype(np.int32).tobytes(), np.int32)),
        scratch=one_pass.scratch * elementwise.TILE_PIXELS,
        zeros=channels,
        may_round=tuple(range(sources)),
    )
