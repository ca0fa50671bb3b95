"""The kernel for a convolution's weight gradient, which training needs.

For each tap, that gradient is the product of the inputs with the outputs' gradient, summed over all
pixels. A task copies a block of pixels into scratch memory, multiplies, and adds to sums of its
own. It writes those as a partial result, so the total does not depend on which thread took which
task, and a run repeats bit for bit on the same number of cores. A 3×3 layer can do the same in
Winograd's domain, with patches in place of pixels and 36 positions in place of taps.

Scratch memory holds a slot for each position, followed by the sums. A slot holds the block's inputs
and then its gradients, each as one vector of channels after another.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.kernels import winograd
from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.llvm_builder import FLOAT, POINTER, Pointer, Value
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import Partial, Plan, divide_work
from jaxdef.compiler.kernels.runtime import Driver, load_record
from jaxdef.compiler.kernels.tiles import Prefetcher, Tile, ceil_div, prefetch_step
from jaxdef.compiler.windows import Window

# The bounds on the pixels in a block, and the fewest blocks for which a task is worth making.
_LEAST_BLOCK, _MOST_BLOCK = 24, 96
_LEAST_BLOCKS = 2
# About how many vector operations it takes to copy one vector, and to transform a patch of them.
_COPY_COST, _TRANSFORM_COST = 4, 300


class _Task(NamedTuple):
    """A run of output pixels or patches, times a run of panels of output channels."""

    first: Any
    count: Any
    """How many output pixels or patches it covers, from `first` on, in blocks of `block`."""
    block: Any
    positions: Any
    """The number of taps, or Winograd's 36."""
    inputs: Any
    """The number of input channels."""
    rows: Any
    """The same, rounded up to whole tiles."""
    first_panel: Any
    panels: Any
    spacing: Any
    """The floats between one pixel's successive vectors of channels, in a slot."""
    slot: Any
    """The floats in a slot."""
    result: Any
    """Where its partial result starts in the output."""
    input_step: Any
    """The bytes of the next block's inputs to prefetch at each step."""
    gradient_step: Any
    """The same, for the next block's gradients."""


class _TaskEmitter:
    """Emits the stages of the driver: `gather`, `multiply` and `write_out`."""

    def __init__(self, tile: Tile, use_winograd: bool) -> None:
        self.tile, self.use_winograd = tile, use_winograd
        self.driver = Driver(tile.width)
        self.code = self.driver.code
        self.task = task = load_record(_Task, self.driver.task)
        self.first_output = task.first_panel * tile.columns
        rest = self.driver.header.channels - self.first_output
        self.outputs = rest.intrinsic("smin", task.panels * tile.columns)
        vectors = (task.inputs + (tile.width - 1)) / tile.width
        self.gradients = self.driver.scratch + vectors * task.spacing
        self.sums = self.driver.scratch + task.positions * task.slot
        self.position_size = task.panels * task.rows * tile.columns

    def _copy(self, source: Pointer, count: Value, target: Pointer) -> None:
        """Copy one pixel's `count` channels into a slot."""
        for offset, mask in self.code.vectors(count):
            place = target + offset / self.tile.width * self.task.spacing
            place.store((source + offset).load(mask))

    def gather(self, number: Value, row: Value, whole_vectors: bool) -> None:
        """Copy or transform the pixel or patch `number` into one `row` of the block."""
        driver, task, width = self.driver, self.task, self.tile.width
        (inputs, stride), (gradients, gradient_stride) = driver.source(0), driver.source(1)
        gradients += self.first_output
        left, right = driver.scratch + row * width, self.gradients + row * width
        if self.use_winograd:
            table = driver.table + number * winograd.TABLE_ROW
            layout = task.spacing, task.slot
            source = inputs, stride, driver.zeros, table, task.inputs
            transform = winograd.generate_input_transform(width, whole_vectors)
            self.code.call(transform, POINTER, *source, left, *layout)
            source = gradients, gradient_stride, driver.zeros, table + winograd.INPUTS, self.outputs
            transform = winograd.generate_input_transform(width, whole_vectors, of_gradients=True)
            self.code.call(transform, POINTER, *source, right, *layout)
            return
        table = driver.table + number * (task.positions + 1)
        self._copy(gradients + table[0] * gradient_stride, self.outputs, right)
        with self.code.loop(0, task.positions) as tap:
            pixel = table[tap + 1]
            start = (pixel < 0).where(driver.zeros, inputs + pixel * stride)
            self._copy(start, task.inputs, left + tap * task.slot)

    def prefetchers(self, last: Value) -> list[Prefetcher]:
        """Prefetchers for the next block, which follows the pixel or patch `last`."""
        (inputs, stride), (gradients, gradient_stride) = map(self.driver.source, (0, 1))
        if self.use_winograd:
            table = self.driver.table + last * winograd.TABLE_ROW
            pixel, output = table[winograd.LOWER_LEFT], table[winograd.INPUTS]
        else:
            table = self.driver.table + last * (self.task.positions + 1)
            pixel, output = table[self.task.positions / 2 + 1], table[0]
        return [
            Prefetcher(inputs + pixel * stride, self.task.input_step),
            Prefetcher(gradients + output * gradient_stride, self.task.gradient_step),
        ]

    def _multiply_tile(
        self,
        left: Pointer,
        right: Pointer,
        sums: Pointer,
        count: Value,
        prefetchers: list[Prefetcher],
    ) -> None:
        """Add to one tile of `sums` the products of the block's `count` rows."""
        code, tile = self.code, self.tile
        places = [sums + i * tile.width for i in range(tile.rows * tile.vectors)]
        totals = [code.variable(place.load()) for place in places]
        columns = [right + self.task.spacing * i for i in range(tile.vectors)]
        with code.loop(0, count * tile.width, tile.width) as k:
            for prefetcher in prefetchers:
                prefetcher.fetch()
            vectors = [(column + k).load() for column in columns]
            for row in range(tile.rows):
                value = (left + k)[row].splat()
                for vector, total in zip(vectors, totals[row * tile.vectors :], strict=False):
                    total[0] = value.fma(vector, total[0])
        for place, total in zip(places, totals, strict=True):
            place.store(total[0])

    def multiply(self, count: Value, prefetchers: list[Prefetcher]) -> None:
        """Add the block's products to the sums, for each position, panel and tile."""
        code, task, tile = self.code, self.task, self.tile
        with code.loop(0, task.positions) as position, code.loop(0, task.panels) as panel:
            right = self.gradients + panel * tile.vectors * task.spacing
            # Taps all use the first slot's gradients. In Winograd's domain each slot has its own.
            right += position * task.slot if self.use_winograd else 0
            sums = self.sums + position * self.position_size + panel * task.rows * tile.columns
            with code.loop(0, task.rows, tile.rows) as row:
                left = self.driver.scratch + position * task.slot + row / tile.width * task.spacing
                left += row.apply("srem", "", tile.width)
                self._multiply_tile(left, right, sums + row * tile.columns, count, prefetchers)

    def write_out(self) -> None:
        """Write the sums as HWIO weights, transforming them back if need be."""
        code, task, columns, header = self.code, self.task, self.tile.columns, self.driver.header
        result = self.driver.buffers[header.first_output].at(FLOAT) + task.result
        tap_size = task.inputs * header.channels
        with code.loop(0, task.inputs) as row, code.loop(0, self.outputs, code.width) as column:
            mask = code.prefix_mask(self.outputs - column)
            sums = self.sums + (column / columns * task.rows + row) * columns
            sums += column.apply("srem", "", columns)
            target = result + row * header.channels + self.first_output + column

            def load(position: Any) -> Value:
                return (sums + self.position_size * position).load()

            def store(tap: Any, value: Value) -> None:
                (target + tap_size * tap).store(value, mask)

            if self.use_winograd:
                winograd.transform_2d(winograd.transform_weight_gradient, load, store)
            else:
                with code.loop(0, task.positions) as tap:
                    store(tap, load(tap))


@functools.cache
def _generate(tile: Tile, use_winograd: bool, whole_vectors: bool) -> Function:
    """Generate the driver. With `whole_vectors`, the channels fill their vectors exactly."""
    emitter = _TaskEmitter(tile, use_winograd)
    code, task = emitter.code, emitter.task
    # Zero the slots as well as the sums: the last panel's unused columns are multiplied too, and
    # leftover bits there could be denormal numbers, which are slow.
    floats = task.positions * (task.slot + emitter.position_size)
    code.call("memset", POINTER, emitter.driver.scratch, code.constant(0, "i32"), floats * 4)
    with code.loop(0, task.count, task.block) as done:
        count = (task.count - done).intrinsic("smin", task.block)
        with code.loop(0, count) as row:
            emitter.gather(task.first + done + row, row, whole_vectors)
        emitter.multiply(count, emitter.prefetchers(task.first + done + count - 1))
    emitter.write_out()
    return code.finish()


def _tile(machine: Machine, inputs: int, outputs: int) -> Tile:
    """A tile of 4 or 8 input channels. Those divide a vector, so a tile never spans two."""
    vectors = Tile.for_channels(machine, outputs).vectors
    # Take 8 rows if that adds no more padding than 4, and 8 rows of sums and a row of gradients fit
    # in the registers.
    tall = -inputs % 8 < 4 and 9 * vectors < machine.registers
    return Tile(machine.width, 8 if tall else 4, vectors)


def _plan(
    machine: Machine, window: Window, inputs: int, outputs: int, use_winograd: bool
) -> tuple[Plan, int]:
    """As `plan`, for one of the two methods."""
    tile = _tile(machine, inputs, outputs)
    images, height, width = window.output_shape
    side, positions = (4, winograd.INPUTS) if use_winograd else (1, window.taps)
    count = images * ceil_div(height, side) * ceil_div(width, side)
    block = int(np.clip(min(inputs, outputs) // 2, _LEAST_BLOCK, _MOST_BLOCK))
    blocks, rows = ceil_div(count, block), ceil_div(inputs, tile.rows) * tile.rows
    shares = divide_work(machine, blocks, tile.panels(outputs), blocks, _LEAST_BLOCKS)
    panels = max(own_panels for *_, own_panels in shares)
    # Tasks that cover the same pixels write different channels of one partial result.
    starts = sorted({first for first, *_ in shares})
    # Make both strides odd numbers of vectors, so that they do not all map to one cache set.
    vectors = ceil_div(inputs, tile.width) + panels * tile.vectors
    spacing = (block | 1) * tile.width
    slot = (vectors | 1) * spacing
    steps = positions * panels * rows // tile.rows
    stride = window.down.stride * window.across.stride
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
            input_step=prefetch_step(side**2 * stride * inputs, steps),
            gradient_step=prefetch_step(side**2 * outputs, steps),
        )
        for first, length, first_panel, own_panels in shares
    ]
    whole_vectors = use_winograd and inputs % tile.width == outputs % tile.width == 0
    products = positions * rows * tile.panels(outputs) * tile.vectors
    if use_winograd:
        moves = _TRANSFORM_COST * vectors
    else:
        moves = _COPY_COST * positions * ceil_div(inputs, tile.width)
    chosen = Plan(
        driver=Partial(_generate, (tile, use_winograd, whole_vectors)),
        table=Partial(winograd.index_table if use_winograd else Window.reads, (window,)),
        pack=None,
        tasks=np.array(tasks),
        scratch=positions * (slot + panels * rows * tile.columns),
        zeros=vectors * tile.width,
        work=count * (products + moves) + 2 * _COPY_COST * products,
    )
    return chosen, len(starts)


def plan(machine: Machine, window: Window, inputs: int, outputs: int) -> tuple[Plan, int]:
    """The cheaper plan, and how many partial HWIO results it writes. The gradient is their sum.

    The sources are the layer's input and its output's gradient.
    """
    ways = (False, True) if winograd.applies(window) else (False,)
    plans = [_plan(machine, window, inputs, outputs, use_winograd) for use_winograd in ways]
    return min(plans, key=lambda found: found[0].work)
