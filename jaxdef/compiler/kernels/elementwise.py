"""The kernels that run an epilogue with no layer before it.

One writes the epilogue's outputs, as for a LayerNorm, a softmax or a gate. The other sums them over
the pixels, as for a global pool, or for a batch's statistics in training.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.llvm_builder import FLOAT, Pointer, Value
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import NO_TABLE, Partial, Plan, split
from jaxdef.compiler.kernels.runtime import Driver, load_record
from jaxdef.compiler.kernels.tiles import ceil_div

# A tile of sums is walked column by column, so it is kept short to read memory almost in order.
TILE_PIXELS = 8
PREFETCH_DISTANCE = 2048
_LEAST_TASKS = 32


class _Task(NamedTuple):
    """The pixels from `first` to `stop`."""

    first: Any
    stop: Any
    sums: Any = 0
    """Where in the output its sums start."""
    size: Any = 0
    """How many sums it has."""


def each_tile(driver: Driver) -> Iterator[tuple[Value, Pointer, Value]]:
    """Emit a loop over a task's tiles. Yields the first pixel, a list of all, and their count."""
    code, task = driver.code, load_record(_Task, driver.task)
    pixels = code.array("i32", code.width)
    with code.loop(task.first, task.stop, TILE_PIXELS) as first:
        pixels.store(code.iota() + first.cast("trunc", "i32").splat())
        yield first, pixels, (task.stop - first).intrinsic("smin", TILE_PIXELS)


@functools.cache
def _generate_map(width: int) -> Function:
    """Generate a driver that only calls the epilogue, which ignores the tile that it is given."""
    driver = Driver(width)
    for _, pixels, rows in each_tile(driver):
        driver.run_epilogue(driver.scratch, 0, pixels, rows, 0, driver.header.channels)
    return driver.code.finish()


@functools.cache
def _generate_sums(width: int) -> Function:
    """Generate a driver for a `summed` epilogue, whose tile is the task's part of the output."""
    driver = Driver(width)
    code, task, channels = driver.code, load_record(_Task, driver.task), driver.header.channels
    sums = driver.buffers[driver.header.first_output].at(FLOAT) + task.sums
    code.call("memset", "ptr", sums, code.constant(0, "i32"), task.size * 4)
    for _, pixels, rows in each_tile(driver):
        driver.run_epilogue(sums, channels, pixels, rows, 0, channels)
    return code.finish()


def plan(machine: Machine, pixels: int, channels: int) -> Plan:
    """Plan one pass over `pixels` pixels."""
    parts = split(ceil_div(pixels, TILE_PIXELS), max(_LEAST_TASKS, machine.threads))
    tasks = [_Task(x * TILE_PIXELS, min((x + n) * TILE_PIXELS, pixels)) for x, n in parts]
    return Plan(
        driver=Partial(_generate_map, (machine.width,)),
        table=NO_TABLE,
        pack=None,
        tasks=np.array(tasks),
        scratch=ceil_div(channels, machine.width) * machine.width,
        zeros=0,
        work=8 * pixels * ceil_div(channels, machine.width),
        prefetch_distance=PREFETCH_DISTANCE,
    )


def plan_sums(machine: Machine, images: int, pixels: int, channels: int, terms: int) -> Plan:
    """Plan the sums of `terms` arrays over the `pixels` of each of the `images`.

    The output is (images, parts, terms, channels), with one part for each task. So the total does
    not depend on which thread took which task.
    """
    fills_threads = images >= max(machine.threads, 2)
    parts = split(pixels, 1 if fills_threads else max(_LEAST_TASKS, machine.threads) // images)
    runs = [(image * pixels + first, count) for image in range(images) for first, count in parts]
    size = terms * channels
    tasks = [_Task(first, first + count, i * size, size) for i, (first, count) in enumerate(runs)]
    driver = Partial(_generate_sums, (machine.width,))
    return plan(machine, images * pixels, channels)._replace(driver=driver, tasks=np.array(tasks))
