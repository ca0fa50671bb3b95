"""The kernel for a batch of small matrix products, as in attention.

Operands are read through their strides, so any order of axes works without a transpose. For each
product, the right operand is first copied into panels in scratch memory.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.kernels.llvm_builder import Pointer, Value
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import Partial, Plan, split
from jaxdef.compiler.kernels.runtime import Driver, load_record
from jaxdef.compiler.kernels.tiles import (
    MOST_GATHERED_ROWS,
    Accumulators,
    Prefetcher,
    Tile,
    ceil_div,
    prefetch_step,
)

_TASKS_PER_THREAD = 3


class MatmulAxis(NamedTuple):
    """One axis of a product: its length, and its stride in each array that has it.

    The stride in the result counts rows, and not elements.
    """

    size: int
    left: int = 0
    right: int = 0
    result: int = 0


class MatmulLayout(NamedTuple):
    """The axes of (batch, rows, depth) @ (batch, depth, columns)."""

    batch: tuple[MatmulAxis, ...]
    rows: MatmulAxis
    depth: MatmulAxis
    columns: MatmulAxis


class _Task(NamedTuple):
    """The products numbered from `first` to `stop`, and the sizes and strides that all share."""

    first: Any
    stop: Any
    rows: Any
    row_stride: Any
    depth: Any
    left_stride: Any
    """The left operand's stride along the depth."""
    right_stride: Any
    """The right operand's stride along the depth."""
    column_stride: Any
    left_step: Any
    """The bytes of the next product's left operand to prefetch at each step."""
    result_step: Any
    """The same, for the next product's result."""


def _pack(
    task: _Task, tile: Tile, source: Pointer, panel: Pointer, columns: Value, contiguous: bool
) -> None:
    """Copy `columns` columns of the right operand into a panel, as vectors if they are adjacent."""
    code = columns.code
    if contiguous:
        with code.loop(0, task.depth) as k:
            for column, mask in code.vectors(columns):
                vector = (source + k * task.right_stride + column).load(mask)
                (panel + k * tile.columns + column).store(vector)
    else:
        with code.loop(0, columns) as column, code.loop(0, task.depth) as k:
            value = source[k * task.right_stride + column * task.column_stride]
            panel[k * tile.columns + column] = value


@functools.cache
def _compile(tile: Tile, contiguous: bool) -> int:
    """Compile the driver. `contiguous` says that the right operand's columns are adjacent."""
    driver = Driver(tile.width)
    code, task, channels = driver.code, load_record(_Task, driver.task), driver.header.channels
    results, panels = driver.scratch, driver.scratch + tile.rows * tile.columns

    def each_panel() -> Iterator[tuple[Value, Value, Pointer]]:
        """Emit a loop over the panels, yielding each one's first column, width and memory."""
        with code.loop(0, channels, tile.columns) as first:
            columns = (channels - first).intrinsic("smin", tile.columns)
            yield first, columns, panels + first * task.depth

    with code.loop(task.first, task.stop) as number:
        entry = driver.table + number * (task.rows + 2)
        left, right = (driver.source(i)[0] + entry[i] for i in (0, 1))
        following = driver.table + (number + 1).intrinsic("smin", task.stop - 1) * (task.rows + 2)
        prefetchers = [
            Prefetcher(driver.source(0)[0] + following[0], task.left_step),
            driver.output_prefetchers(following[2], task.result_step)[-1],
        ]
        for first, columns, panel in each_panel():
            _pack(task, tile, right + first * task.column_stride, panel, columns, contiguous)
        with code.loop(0, task.rows, tile.rows) as row:
            count = (task.rows - row).intrinsic("smin", tile.rows)
            # A last, partial tile repeats its final row, so that it reads nothing out of bounds.
            numbers = (row + (count - 1).intrinsic("smin", i) for i in range(tile.rows))
            rows = [left + x * task.row_stride for x in numbers]
            for first, columns, panel in each_panel():
                sums = Accumulators(code, tile)
                sums.add(rows, panel, task.depth, prefetchers, task.left_stride)
                sums.store(results, tile.columns)
                driver.run_epilogue(results, tile.columns, entry + row + 2, count, first, columns)
    return code.compile()


def _table(layout: MatmulLayout) -> np.ndarray:
    """The index table. For each product: its operands' offsets, then its rows' numbers."""
    starts = np.zeros((1, 3), int)
    for size, *strides in layout.batch:
        starts = (starts[:, None] + np.outer(np.arange(size), strides)).reshape(-1, 3)
    rows = starts[:, 2:] + np.arange(layout.rows.size) * layout.rows.result
    return np.concatenate([starts[:, :2], rows], 1).astype(np.int32).ravel()


def plan(machine: Machine, layout: MatmulLayout) -> Plan:
    """Plan a batch of products. The sources are the left and the right operand."""
    batch, rows, depth, columns = layout
    tile = Tile.for_channels(machine, columns.size, MOST_GATHERED_ROWS)
    count = math.prod(axis.size for axis in batch)
    steps = ceil_div(rows.size, tile.rows) * tile.panels(columns.size) * depth.size
    # A matrix can be prefetched only if it is one contiguous block.
    left_is_contiguous = rows.left * depth.left in (rows.size, depth.size)
    tasks = [
        _Task(
            first=first,
            stop=first + length,
            rows=rows.size,
            row_stride=rows.left,
            depth=depth.size,
            left_stride=depth.left,
            right_stride=depth.right,
            column_stride=columns.right,
            left_step=prefetch_step(rows.size * depth.size, steps) if left_is_contiguous else 0,
            result_step=prefetch_step(rows.size * columns.size, steps) if rows.result == 1 else 0,
        )
        for first, length in split(count, machine.threads * _TASKS_PER_THREAD)
    ]
    return Plan(
        driver=Partial(_compile, (tile, columns.right == 1)),
        table=Partial(_table, (layout,)),
        pack=None,
        tasks=np.array(tasks),
        scratch=(tile.rows + tile.panels(columns.size) * depth.size) * tile.columns,
        zeros=0,
        work=count * rows.size * depth.size * ceil_div(columns.size, machine.width),
    )
