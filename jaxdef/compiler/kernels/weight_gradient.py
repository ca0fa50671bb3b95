"""A convolution's gradient for its weights: inputs times the outputs' gradient, over all pixels.

A task copies a block of pixels into rows, multiplies, and adds to sums of its own. So the result
does not depend on which thread took which task. A 3×3 layer can do so in Winograd's domain.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.geometry import Window
from jaxdef.compiler.kernels import winograd
from jaxdef.compiler.kernels.code import FLOAT, POINTER, Pointer, Value
from jaxdef.compiler.kernels.layer import Call, Layer, share_out
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.product import Stream, Tile, ceil_div, fetch_step
from jaxdef.compiler.kernels.runtime import Driver, read

_LEAST_BLOCK, _MOST_BLOCK, _LEAST_BLOCKS = 24, 96, 2
# About how many vector operations it takes to copy one vector, and to transform a patch of them.
_COPY, _TRANSFORM = 4, 300


class _Task(NamedTuple):
    first: Any
    count: Any
    """Of output pixels, or of Winograd's patches."""
    block: Any
    positions: Any
    """Taps, or Winograd's 36."""
    inputs: Any
    rows: Any
    """The inputs, rounded up to whole tiles."""
    first_panel: Any
    panels: Any
    spacing: Any
    """Between a pixel's vectors of channels."""
    slot: Any
    """Between positions. Each has its inputs, and then its gradients."""
    result: Any
    input_step: Any
    """As is the next: the bytes of the next block to fetch at each step."""
    gradient_step: Any


class _Work:
    """One task, while its function is written."""

    def __init__(self, tile: Tile, transformed: bool) -> None:
        self.driver, self.tile, self.transformed = Driver(tile.width), tile, transformed
        self.code, task = self.driver.code, read(_Task, self.driver.task)
        self.task, self.first_output = task, task.first_panel * tile.columns
        rest = self.driver.header.channels - self.first_output
        self.outputs = rest.intrinsic("smin", task.panels * tile.columns)
        vectors = (task.inputs + (tile.width - 1)) / tile.width
        self.gradients = self.driver.scratch + vectors * task.spacing
        self.sums = self.driver.scratch + task.positions * task.slot
        self.position_size = task.panels * task.rows * tile.columns

    def _copy(self, source: Pointer, count: Value, target: Pointer) -> None:
        for offset, mask in self.code.vectors(count):
            (target + offset / self.tile.width * self.task.spacing).store(
                (source + offset).load(mask)
            )

    def gather(self, number: Value, row: Value, whole: bool) -> None:
        driver, task, width = self.driver, self.task, self.tile.width
        (inputs, stride), (gradients, gradient_stride) = driver.source(0), driver.source(1)
        gradients += self.first_output
        left, right = driver.scratch + row * width, self.gradients + row * width
        if self.transformed:
            table, layout = driver.table + number * winograd.TABLE_ROW, (task.spacing, task.slot)
            source = inputs, stride, driver.zeros, table, task.inputs
            self.code.call(winograd.compile_input(width, whole), POINTER, *source, left, *layout)
            source = gradients, gradient_stride, driver.zeros, table + winograd.INPUTS, self.outputs
            transform = winograd.compile_input(width, whole, of_gradients=True)
            self.code.call(transform, POINTER, *source, right, *layout)
            return
        table = driver.table + number * (task.positions + 1)
        self._copy(gradients + table[0] * gradient_stride, self.outputs, right)
        with self.code.loop(0, task.positions) as tap:
            pixel = table[tap + 1]
            start = (pixel < 0).where(driver.zeros, inputs + pixel * stride)
            self._copy(start, task.inputs, left + tap * task.slot)

    def streams(self, last: Value) -> list[Stream]:
        """What follows the pixels that the block's last row read."""
        (inputs, stride), (gradients, gradient_stride) = map(self.driver.source, (0, 1))
        if self.transformed:
            table = self.driver.table + last * winograd.TABLE_ROW
            pixel, output = table[winograd.LOWER_LEFT], table[winograd.INPUTS]
        else:
            table = self.driver.table + last * (self.task.positions + 1)
            pixel, output = table[self.task.positions / 2 + 1], table[0]
        return [
            Stream(inputs + pixel * stride, self.task.input_step),
            Stream(gradients + output * gradient_stride, self.task.gradient_step),
        ]

    def _multiply_tile(
        self, left: Pointer, right: Pointer, sums: Pointer, count: Value, streams: list[Stream]
    ) -> None:
        code, tile = self.code, self.tile
        places = [sums + i * tile.width for i in range(tile.rows * tile.vectors)]
        totals = [code.variable(place.load()) for place in places]
        columns = [right + self.task.spacing * i for i in range(tile.vectors)]
        with code.loop(0, count * tile.width, tile.width) as k:
            for stream in streams:
                stream.fetch()
            vectors = [(column + k).load() for column in columns]
            for row in range(tile.rows):
                value = (left + k)[row].spread()
                for vector, total in zip(vectors, totals[row * tile.vectors :], strict=False):
                    total[0] = value.times_plus(vector, total[0])
        for place, total in zip(places, totals, strict=True):
            place.store(total[0])

    def multiply(self, count: Value, streams: list[Stream]) -> None:
        code, task, tile = self.code, self.task, self.tile
        with code.loop(0, task.positions) as position, code.loop(0, task.panels) as panel:
            right = self.gradients + panel * tile.vectors * task.spacing
            right += position * task.slot if self.transformed else 0
            sums = self.sums + position * self.position_size + panel * task.rows * tile.columns
            with code.loop(0, task.rows, tile.rows) as row:
                left = self.driver.scratch + position * task.slot + row / tile.width * task.spacing
                left += row.apply("srem", "", tile.width)
                self._multiply_tile(left, right, sums + row * tile.columns, count, streams)

    def write_out(self) -> None:
        code, task, columns, header = self.code, self.task, self.tile.columns, self.driver.header
        result = self.driver.buffers[header.first_output].at(FLOAT) + task.result
        tap_size = task.inputs * header.channels
        with code.loop(0, task.inputs) as row, code.loop(0, self.outputs, code.width) as column:
            mask = code.first_places(self.outputs - column)
            sums = self.sums + (column / columns * task.rows + row) * columns
            sums += column.apply("srem", "", columns)
            target = result + row * header.channels + self.first_output + column

            def load(position: Any) -> Value:
                return (sums + self.position_size * position).load()

            def store(tap: Any, value: Value) -> None:
                (target + tap_size * tap).store(value, mask)

            if self.transformed:
                winograd.both_ways(winograd.transform_weight_gradient, load, store)
            else:
                with code.loop(0, task.positions) as tap:
                    store(tap, load(tap))


@functools.cache
def _compile(tile: Tile, transformed: bool, whole: bool) -> int:
    work = _Work(tile, transformed)
    code, task = work.code, work.task
    # The rows too: a last panel's spare columns are multiplied, and stray bits could be slow.
    floats = task.positions * (task.slot + work.position_size)
    code.call("memset", POINTER, work.driver.scratch, code.constant(0, "i32"), floats * 4)
    with code.loop(0, task.count, task.block) as done:
        count = (task.count - done).intrinsic("smin", task.block)
        with code.loop(0, count) as row:
            work.gather(task.first + done + row, row, whole)
        work.multiply(count, work.streams(task.first + done + count - 1))
    work.write_out()
    return code.compile()


def _tile(machine: Machine, inputs: int, outputs: int) -> Tile:
    """Its rows divide a vector, so that they lie side by side."""
    vectors = Tile.for_channels(machine, outputs).vectors
    tall = -inputs % 8 < 4 and 9 * vectors < machine.registers
    return Tile(machine.width, 8 if tall else 4, vectors)


def _plan(
    machine: Machine, window: Window, inputs: int, outputs: int, transformed: bool
) -> tuple[Layer, int]:
    tile, (images, height, width) = _tile(machine, inputs, outputs), window.output_shape
    side, positions = (4, winograd.INPUTS) if transformed else (1, window.taps)
    count = images * ceil_div(height, side) * ceil_div(width, side)
    block = int(np.clip(min(inputs, outputs) // 2, _LEAST_BLOCK, _MOST_BLOCK))
    blocks, rows = ceil_div(count, block), ceil_div(inputs, tile.rows) * tile.rows
    shares = share_out(machine, blocks, tile.panels(outputs), blocks, _LEAST_BLOCKS)
    panels, starts = max(x[3] for x in shares), sorted({x[0] for x in shares})
    # Odd numbers of vectors, or rows and slots would compete for one set of the cache.
    vectors = ceil_div(inputs, tile.width) + panels * tile.vectors
    spacing = (block | 1) * tile.width
    slot = (vectors | 1) * spacing
    steps, stride = (
        positions * panels * rows // tile.rows,
        window.down.stride * window.across.stride,
    )
    tasks = [
        _Task(
            first=first * block,
            count=min(length * block, count - first * block),
            block=block,
            positions=positions,
            inputs=inputs,
            rows=rows,
            first_panel=first_panel,
            panels=own_panels,
            spacing=spacing,
            slot=slot,
            result=starts.index(first) * window.taps * inputs * outputs,
            input_step=fetch_step(side**2 * stride * inputs, steps),
            gradient_step=fetch_step(side**2 * outputs, steps),
        )
        for first, length, first_panel, own_panels in shares
    ]
    whole = transformed and inputs % tile.width == outputs % tile.width == 0
    products = positions * rows * tile.panels(outputs) * tile.vectors
    moves = (
        _TRANSFORM * vectors if transformed else _COPY * positions * ceil_div(inputs, tile.width)
    )
    layer = Layer(
        driver=Call(_compile, (tile, transformed, whole)),
        table=Call(winograd.table if transformed else Window.reads, (window,)),
        pack=None,
        tasks=np.array(tasks),
        scratch=positions * (slot + panels * rows * tile.columns),
        zeros=vectors * tile.width,
        work=count * (products + moves) + 2 * _COPY * products,
    )
    return layer, len(starts)


def plan(machine: Machine, window: Window, inputs: int, outputs: int) -> tuple[Layer, int]:
    """The layer, and how many HWIO arrays it writes. Their sum is the gradient."""
    ways = (False, True) if winograd.applies(window) else (False,)
    plans = [_plan(machine, window, inputs, outputs, transformed) for transformed in ways]
    return min(plans, key=lambda found: found[0].work)
