"""Windows that keep the channels apart: depthwise convolutions, pools, and their gradients."""

import functools
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxdef.compiler.geometry import Window
from jaxdef.compiler.kernels.code import Pointer, Value
from jaxdef.compiler.kernels.layer import Call, Layer, split
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.product import ceil_div
from jaxdef.compiler.kernels.runtime import Driver, read

# `argmax` gives the first largest tap. `unpool` is max-pooling's gradient, and reads those taps.
Reduction = Literal["depthwise", "sum", "max", "argmax", "unpool"]

_ROWS, _VECTORS_AT_ONCE, _TASKS_A_THREAD = 4, 4, 8
# In floats. A pool reads to and fro between rows, which the processor's own prefetching misses.
_FETCH_AHEAD = 4096


class _Task(NamedTuple):
    table: Any
    tiles: Any
    taps: Any
    tap_numbers: Any
    last_tap: Any


def _reduce(
    driver: Driver, how: Reduction, reads: Pointer, target: Pointer, columns: list[Any], mask: Any
) -> None:
    """Some vectors of one pixel, whose taps' pixels lie `_ROWS` apart from `reads` on."""
    code, task, (inputs, stride) = driver.code, read(_Task, driver.task), driver.source(0)
    start = code.constant(-np.inf if how in ("max", "argmax") else 0, code.vector())
    totals, winners = ([code.variable(start) for _ in columns] for _ in range(2))
    other, other_stride = driver.source(1) if how in ("depthwise", "unpool") else (inputs, stride)
    with code.loop(0, task.taps) as tap, code.when((pixel := reads[tap * _ROWS]) >= 0):
        number = driver.table[task.tap_numbers + tap]

        def as_vector(x: Value) -> Value:
            return x.cast("sitofp", "float").spread()

        for column, total, winner in zip(columns, totals, winners, strict=True):
            x = (inputs + pixel * stride + column).load(mask)
            if how in ("max", "argmax"):
                (inputs + pixel * stride + column + _FETCH_AHEAD).prefetch()
            if how == "depthwise":
                weight = (other + number * driver.header.channels + column).load(mask)
                total[0] = x.times_plus(weight, total[0])
            elif how == "unpool":
                chosen = (other + pixel * other_stride + column).load(mask)
                total[0] = total[0] + chosen.equals(as_vector(task.last_tap - number)).where(x, 0)
            elif how == "sum":
                total[0] = total[0] + x
            else:
                larger = (x > total[0]).apply("or", "", x.compare("", "uno", x))
                total[0] = larger.where(x, total[0])
                winner[0] = larger.where(as_vector(number), winner[0])
    for column, result in zip(columns, winners if how == "argmax" else totals, strict=True):
        (target + column).store(result[0])


@functools.cache
def _compile(width: int, how: Reduction) -> int:
    driver = Driver(width)
    code, task, channels = driver.code, read(_Task, driver.task), driver.header.channels
    stride, run = (channels + (width - 1)) / width * width, width * _VECTORS_AT_ONCE
    with code.loop(0, task.tiles) as number:
        table = driver.table + task.table + number * (task.taps + 1) * _ROWS
        with code.loop(0, _ROWS) as row:
            place = table + row + _ROWS, driver.scratch + row * stride
            with code.loop(0, channels / run * run, run) as first:
                _reduce(driver, how, *place, [first + x for x in range(0, run, width)], None)
            for column, mask in code.vectors(channels, start=channels / run * run):
                _reduce(driver, how, *place, [column], mask)
        driver.finish(driver.scratch, stride, table, _ROWS, 0, channels)
    return code.compile()


def _table(window: Window) -> np.ndarray:
    taps = (phase.taps.astype(np.int32) for phase in window.phases())
    return np.concatenate([window.tiled_reads(_ROWS), *taps])


def _pack(kernel: np.ndarray) -> np.ndarray:
    return kernel.ravel()


def plan(machine: Machine, window: Window, channels: int, how: Reduction) -> Layer:
    phases, vectors = window.phases(), ceil_div(channels, machine.width)
    sizes = [ceil_div(x.pixels, _ROWS) * _ROWS * (len(x.taps) + 1) for x in phases]
    tasks, table, numbers = [], 0, sum(sizes)
    for phase, size in zip(phases, sizes, strict=True):
        tiles, taps = ceil_div(phase.pixels, _ROWS), len(phase.taps)
        for first, count in split(tiles, machine.threads * _TASKS_A_THREAD):
            task = _Task(table + first * (taps + 1) * _ROWS, count, taps, numbers, window.taps - 1)
            tasks.append((first / tiles, task))
        table, numbers = table + size, numbers + taps
    return Layer(
        driver=Call(_compile, (machine.width, how)),
        table=Call(_table, (window,)),
        pack=Call(_pack, ()) if how == "depthwise" else None,
        tasks=np.array([task for _, task in sorted(tasks)]),
        scratch=_ROWS * vectors * machine.width,
        zeros=0,
        work=4 * sum(sizes) * vectors,
    )
