"""The kernel for pools and their gradients.

For each output pixel it loops over the taps, and works on vectors of channels.
"""

import functools
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.llvm_builder import Pointer, Value
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import Partial, Plan, split
from jaxdef.compiler.kernels.runtime import Driver, load_record
from jaxdef.compiler.kernels.tiles import ceil_div
from jaxdef.compiler.windows import Window

# What is done with the pixels under the window. `argmax` gives the number of the first tap with the
# largest value. `unpool` is max-pooling's gradient, which sends each value back through that tap.
Reduction = Literal["sum", "max", "argmax", "unpool"]

# Up to this many taps, their numbers lose nothing when they are rounded.
_EXACT_IN_BFLOAT16 = 256
_TILE_PIXELS = 4
_VECTORS_AT_ONCE = 4
_TASKS_PER_THREAD = 8
# In floats. A pool jumps between rows, a pattern that the hardware prefetcher does not follow.
_PREFETCH_DISTANCE = 4096


class _Task(NamedTuple):
    """A run of tiles, all in one phase of the window."""

    table: Any
    """Where its first tile starts in the index table."""
    tiles: Any
    taps: Any
    """How many taps this phase uses."""
    tap_numbers: Any
    """Where the index table lists their numbers."""
    last_tap: Any
    """The number of the window's last tap. A gradient's window counts its taps in reverse."""


def _reduce(
    driver: Driver,
    reduction: Reduction,
    reads: Pointer,
    target: Pointer,
    columns: list[Any],
    mask: Any,
) -> None:
    """Emit the loop over one output pixel's taps, for the vectors that start at `columns`.

    `reads` points at the first tap's pixel in the index table. The results go to `target`.
    """
    code, task = driver.code, load_record(_Task, driver.task)
    inputs, stride = driver.source(0)
    finds_maximum = reduction in ("max", "argmax")
    start = code.constant(-np.inf if finds_maximum else 0, code.vector())
    totals = [code.variable(start) for _ in columns]
    winners = [code.variable(start) for _ in columns]
    second, second_stride = driver.source(1) if reduction == "unpool" else (inputs, stride)

    def as_vector(x: Value) -> Value:
        return x.cast("sitofp", "float").splat()

    def add_tap(pixel: Value, number: Value) -> None:
        for column, total, winner in zip(columns, totals, winners, strict=True):
            x = (inputs + pixel * stride + column).load(mask)
            match reduction:
                case "unpool":
                    chosen = (second + pixel * second_stride + column).load(mask)
                    total[0] += chosen.equals(as_vector(task.last_tap - number)).where(x, 0)
                case "sum":
                    total[0] += x
                case "max" | "argmax":
                    (inputs + pixel * stride + column + _PREFETCH_DISTANCE).prefetch()
                    # A NaN wins, as in XLA. `uno` is true if either side is NaN.
                    wins = (x > total[0]).apply("or", "", x.compare("", "uno", x))
                    total[0] = wins.where(x, total[0])
                    winner[0] = wins.where(as_vector(number), winner[0])

    with code.loop(0, task.taps) as tap:
        pixel = reads[tap * _TILE_PIXELS]
        with code.when(pixel >= 0):
            add_tap(pixel, driver.table[task.tap_numbers + tap])
    for column, result in zip(columns, winners if reduction == "argmax" else totals, strict=True):
        (target + column).store(result[0])


@functools.cache
def _generate(width: int, reduction: Reduction, rounded: tuple[int, ...] = ()) -> Function:
    """Generate the driver. It takes several vectors of channels at once, then the rest singly."""
    driver = Driver(width, rounded)
    code, task, channels = driver.code, load_record(_Task, driver.task), driver.header.channels
    stride, run = (channels + (width - 1)) / width * width, width * _VECTORS_AT_ONCE
    with code.loop(0, task.tiles) as number:
        table = driver.table + task.table + number * (task.taps + 1) * _TILE_PIXELS
        with code.loop(0, _TILE_PIXELS) as row:
            place = table + row + _TILE_PIXELS, driver.scratch + row * stride
            with code.loop(0, channels / run * run, run) as first:
                _reduce(driver, reduction, *place, [first + x for x in range(0, run, width)], None)
            for column, mask in code.vectors(channels, start=channels / run * run):
                _reduce(driver, reduction, *place, [column], mask)
        driver.run_epilogue(driver.scratch, stride, table, _TILE_PIXELS, 0, channels)
    return code.finish()


def _table(window: Window) -> np.ndarray:
    """The index table: the window's tiles, followed by the tap numbers of each phase."""
    taps = (phase.taps.astype(np.int32) for phase in window.phases())
    return np.concatenate([window.tiled_reads(_TILE_PIXELS), *taps])


def plan(machine: Machine, window: Window, channels: int, reduction: Reduction) -> Plan:
    """Plan a window over NHWC maps.

    The first source is the maps. `unpool` also reads the result of `argmax`.
    """
    phases, vectors = window.phases(), ceil_div(channels, machine.width)
    sizes = [ceil_div(x.pixels, _TILE_PIXELS) * _TILE_PIXELS * (len(x.taps) + 1) for x in phases]
    tasks, table, numbers = [], 0, sum(sizes)
    for phase, size in zip(phases, sizes, strict=True):
        tiles, taps = ceil_div(phase.pixels, _TILE_PIXELS), len(phase.taps)
        for first, count in split(tiles, machine.threads * _TASKS_PER_THREAD):
            task = _Task(
                table + first * (taps + 1) * _TILE_PIXELS, count, taps, numbers, window.taps - 1
            )
            tasks.append((first / tiles, task))
        table, numbers = table + size, numbers + taps
    # Order the tasks by their position in the batch, so that phases which read the same pixels
    # run one after another.
    tasks.sort()
    return Plan(
        driver=Partial(_generate, (machine.width, reduction)),
        table=Partial(_table, (window,)),
        pack=None,
        tasks=np.array([task for _, task in tasks]),
        scratch=_TILE_PIXELS * vectors * machine.width,
        zeros=0,
        work=4 * sum(sizes) * vectors,
        prefetch_distance=_PREFETCH_DISTANCE,
        may_round=(0, 1) if reduction == "unpool" and window.taps <= _EXACT_IN_BFLOAT16 else (0,),
    )
