"""The kernel for a batch of small matrix products, as in attention.

Operands are read through their strides, so any order of axes works without a transpose. For each
product, the right operand is first copied into panels in scratch memory. In bfloat16 the left one
is copied too, to bring its elements into pairs.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.llvm_builder import BFLOAT, Pointer, Value
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.packing import Matrix, Order, pack_across, pack_along, words_in
from jaxdef.compiler.kernels.plan import Partial, Plan, split
from jaxdef.compiler.kernels.runtime import Driver, load_record
from jaxdef.compiler.kernels.tiles import (
    MOST_GATHERED_ROWS,
    Accumulators,
    Tile,
    ceil_div,
)

_TASKS_PER_THREAD = 3
_PREFETCH_DISTANCE = 2048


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


def _order(line_stride: int, depth_stride: int) -> Order:
    return "lines" if line_stride == 1 else "depth" if depth_stride == 1 else "neither"


def _tile_rows(
    tile: Tile, left: Matrix, order: Order, packed: Pointer, first: Value
) -> tuple[list[Pointer], Any]:
    """Where the rows of the tile from row `first` on start, and the stride between their words."""
    if tile.pairs and order == "lines":
        return [packed + first + i for i in range(tile.rows)], _whole(left.lines + tile.rows)
    # A last, partial tile repeats its final row, so that it reads nothing out of bounds.
    numbers = ((left.lines - 1).intrinsic("smin", first + i) for i in range(tile.rows))
    rows = [left.start + x * left.line_stride for x in numbers]
    if not tile.pairs:
        return rows, left.depth_stride
    copies = [packed + _whole(words_in(left.depth, pairs=True)) * i for i in range(tile.rows)]
    pack_along(rows, left.depth, copies)
    return copies, 1


def _prefetch(matrix: Matrix, order: Order, first: Value, count: int) -> None:
    """Prefetch `count` of a matrix's contiguous runs, from the run `first` on.

    The hardware does not, where the runs are short and lie far apart, as a head's channels do.
    """
    length, stride = matrix.depth, matrix.line_stride
    if order == "lines":
        length, stride = matrix.lines, matrix.depth_stride
    with first.code.loop(0, length, 32 if matrix.start.element == BFLOAT else 16) as offset:
        for i in range(count):
            (matrix.start + (first + i) * stride + offset).prefetch()


def _whole(count: Value) -> Value:
    """The count rounded up to whole vectors."""
    width = count.code.width
    return (count + (width - 1)).apply("and", "", -width)


@functools.cache
def _generate(
    tile: Tile, left_order: Order, right_order: Order, rounded: tuple[int, ...] = ()
) -> Function:
    """Generate the driver. Its scratch memory holds a row of tiles, the panels, and the rows.

    The epilogue gets whole rows of the result, so that it can include a softmax.
    """
    driver = Driver(tile.width, rounded)
    code, task, channels = driver.code, load_record(_Task, driver.task), driver.header.channels
    words = words_in(task.depth, tile.pairs)
    padded = (channels + (tile.columns - 1)) / tile.columns * tile.columns
    results, panels = driver.scratch, driver.scratch + padded * tile.rows
    packed_left = panels + (channels + tile.columns) * _whole(words)

    def each_panel() -> Iterator[tuple[Value, Value, Pointer]]:
        """Emit a loop over the panels, yielding each one's first column, width and memory."""
        with code.loop(0, channels, tile.columns) as first:
            columns = (channels - first).intrinsic("smin", tile.columns)
            yield first, columns, panels + first * _whole(words)

    def operands(entry: Pointer) -> tuple[Matrix, Matrix]:
        left, right = (driver.source(i)[0] + entry[i] for i in (0, 1))
        return (
            Matrix(left, task.rows, task.row_stride, task.depth, task.left_stride),
            Matrix(right, channels, task.column_stride, task.depth, task.right_stride),
        )

    with code.loop(task.first, task.stop) as number:
        entry = driver.table + number * (task.rows + 2)
        following = driver.table + (number + 1).intrinsic("smin", task.stop - 1) * (task.rows + 2)
        (left, right), (next_left, next_right) = operands(entry), operands(following)
        for first, columns, panel in each_panel():
            part = right._replace(start=right.start + first * right.line_stride, lines=columns)
            pack_across(part, right_order, panel, tile.columns, tile.pairs)
        if tile.pairs and left_order == "lines":
            pack_across(left, "lines", packed_left, _whole(task.rows + tile.rows), pairs=True)
        with code.loop(0, task.rows, tile.rows) as row:
            count = (task.rows - row).intrinsic("smin", tile.rows)
            _prefetch(next_left, left_order, row, tile.rows)
            _prefetch(next_right, right_order, row, tile.rows)
            rows, stride = _tile_rows(tile, left, left_order, packed_left, row)
            for first, _, panel in each_panel():
                sums = Accumulators(code, tile)
                sums.add(rows, panel, words, (), stride)
                sums.store(results + first, padded)
            driver.run_epilogue(results, padded, entry + row + 2, count, 0, channels)
    return code.finish()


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
    orders = _order(rows.left, depth.left), _order(columns.right, depth.right)
    pairs = machine.bfloat16 and "neither" not in orders
    tile = Tile.for_channels(machine, columns.size, MOST_GATHERED_ROWS, pairs)
    words = ceil_div(depth.size, 2 if pairs else 1)
    count = math.prod(axis.size for axis in batch)
    padded = tile.panels(columns.size) * tile.columns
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
        )
        for first, length in split(count, machine.threads * _TASKS_PER_THREAD)
    ]
    lines = columns.size + tile.columns + (rows.size + tile.rows + tile.width if pairs else 0)
    return Plan(
        driver=Partial(_generate, (tile, *orders)),
        table=Partial(_table, (layout,)),
        pack=None,
        tasks=np.array(tasks),
        scratch=tile.rows * padded + lines * ceil_div(words, tile.width) * tile.width,
        zeros=0,
        work=count * rows.size * words * ceil_div(columns.size, machine.width),
        prefetch_distance=_PREFETCH_DISTANCE,
        may_round=(0, 1) if pairs else (),
    )
