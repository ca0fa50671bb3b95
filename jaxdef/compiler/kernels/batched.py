"""Many small matrix products, as in attention. Operands are read where they lie, in any order."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.kernels.code import Pointer, Value
from jaxdef.compiler.kernels.layer import Call, Layer, split
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.product import (
    SCATTERED_ROWS,
    Stream,
    Sums,
    Tile,
    ceil_div,
    fetch_step,
)
from jaxdef.compiler.kernels.runtime import Driver, read

_TASKS_A_THREAD = 3


class Course(NamedTuple):
    """An axis of the product: its length, and its strides in the operands and the result's rows."""

    size: int
    left: int = 0
    right: int = 0
    result: int = 0


class Products(NamedTuple):
    batch: tuple[Course, ...]
    rows: Course
    depth: Course
    columns: Course


class _Task(NamedTuple):
    first: Any
    stop: Any
    rows: Any
    row_stride: Any
    depth: Any
    left_stride: Any
    right_stride: Any
    column_stride: Any
    left_step: Any
    """The bytes of the next product's operand to fetch at each step, and of the result."""
    result_step: Any


def _pack(
    task: _Task, tile: Tile, source: Pointer, panel: Pointer, columns: Value, contiguous: bool
) -> None:
    code = columns.code
    if contiguous:
        with code.loop(0, task.depth) as k:
            for column, mask in code.vectors(columns):
                vector = (source + k * task.right_stride + column).load(mask)
                (panel + k * tile.columns + column).store(vector)
    else:
        with code.loop(0, columns) as column, code.loop(0, task.depth) as k:
            panel[k * tile.columns + column] = source[
                k * task.right_stride + column * task.column_stride
            ]


@functools.cache
def _compile(tile: Tile, contiguous: bool) -> int:
    driver = Driver(tile.width)
    code, task, channels = driver.code, read(_Task, driver.task), driver.header.channels
    results, panels = driver.scratch, driver.scratch + tile.rows * tile.columns

    def each_panel() -> Iterator[tuple[Value, Value, Pointer]]:
        with code.loop(0, channels, tile.columns) as first:
            yield (
                first,
                (channels - first).intrinsic("smin", tile.columns),
                panels + first * task.depth,
            )

    with code.loop(task.first, task.stop) as number:
        entry = driver.table + number * (task.rows + 2)
        left, right = (driver.source(i)[0] + entry[i] for i in (0, 1))
        following = driver.table + (number + 1).intrinsic("smin", task.stop - 1) * (task.rows + 2)
        streams = [
            Stream(driver.source(0)[0] + following[0], task.left_step),
            driver.output_streams(following[2], task.result_step)[-1],
        ]
        for first, columns, panel in each_panel():
            _pack(task, tile, right + first * task.column_stride, panel, columns, contiguous)
        with code.loop(0, task.rows, tile.rows) as row:
            count = (task.rows - row).intrinsic("smin", tile.rows)
            numbers = (row + (count - 1).intrinsic("smin", i) for i in range(tile.rows))
            rows = [left + x * task.row_stride for x in numbers]
            for first, columns, panel in each_panel():
                sums = Sums(code, tile)
                sums.add(rows, panel, task.depth, streams, task.left_stride)
                sums.store(results, tile.columns)
                driver.finish(results, tile.columns, entry + row + 2, count, first, columns)
    return code.compile()


def _table(products: Products) -> np.ndarray:
    """For each product: where its two operands start, and its rows' numbers."""
    starts = np.zeros((1, 3), int)
    for size, *strides in products.batch:
        starts = (starts[:, None] + np.outer(np.arange(size), strides)).reshape(-1, 3)
    rows = starts[:, 2:] + np.arange(products.rows.size) * products.rows.result
    return np.concatenate([starts[:, :2], rows], 1).astype(np.int32).ravel()


def plan(machine: Machine, products: Products) -> Layer:
    batch, rows, depth, columns = products
    tile, count = (
        Tile.for_channels(machine, columns.size, SCATTERED_ROWS),
        math.prod(x.size for x in batch),
    )
    shared: tuple[int, ...] = (
        rows.size,
        rows.left,
        depth.size,
        depth.left,
        depth.right,
        columns.right,
    )
    steps = ceil_div(rows.size, tile.rows) * tile.panels(columns.size) * depth.size
    # Only what lies in one piece can be fetched as a stream.
    whole = rows.left * depth.left in (rows.size, depth.size), rows.result == 1
    sizes = rows.size * depth.size, rows.size * columns.size
    shared += tuple(fetch_step(size, steps) * x for size, x in zip(sizes, whole, strict=True))
    parts = split(count, machine.threads * _TASKS_A_THREAD)
    return Layer(
        driver=Call(_compile, (tile, columns.right == 1)),
        table=Call(_table, (products,)),
        pack=None,
        tasks=np.array([_Task(first, first + length, *shared) for first, length in parts]),
        scratch=(tile.rows + tile.panels(columns.size) * depth.size) * tile.columns,
        zeros=0,
        work=count * rows.size * depth.size * ceil_div(columns.size, machine.width),
    )
