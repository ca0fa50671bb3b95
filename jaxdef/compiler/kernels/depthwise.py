"""The kernel for depthwise convolutions and their gradients.

It computes a block of neighbouring pixels in one output row, a vector of channels at a time. For
each row of the window it holds that row's weights in registers, and loads each input once for all
the outputs that use it. The window's columns are compiled into the code, and its rows are data.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.kernels.elementwise import PREFETCH_DISTANCE
from jaxdef.compiler.kernels.epilogue import MOST_REDUCED_ROWS
from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.llvm_builder import BFLOAT, INT, POINTER, Pointer, Value
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import Partial, Plan, split
from jaxdef.compiler.kernels.runtime import Driver, load_record
from jaxdef.compiler.kernels.tiles import Prefetcher, ceil_div
from jaxdef.compiler.windows import Axis, Window

# The code grows with the window's width.
_MOST_TAPS = 32
_TASKS_PER_THREAD = 8


class _Block(NamedTuple):
    """A run of `pixels` outputs along an axis, whose own size does not matter."""

    pixels: int
    axis: Axis

    def reads(self) -> dict[int, list[tuple[int, int]]]:
        """For each input column in order, the outputs that use it, each with its tap."""
        axis = self.axis
        uses: dict[int, list[tuple[int, int]]] = {}
        for output, tap in itertools.product(range(self.pixels), range(axis.taps)):
            place = output * axis.stride + tap * axis.dilation - axis.padding[0]
            if place % axis.spacing == 0:
                uses.setdefault(place // axis.spacing, []).append((output, tap))
        return dict(sorted(uses.items()))

    def padded_columns(self, width: int) -> int:
        """How many input columns it reads, rounded up to whole vectors."""
        return ceil_div(len(self.reads()), width) * width


class _Task(NamedTuple):
    """The output rows from `first` to `stop`, counted through the whole batch."""

    first: Any
    stop: Any
    taps_down: Any
    inputs_across: Any
    outputs_across: Any
    first_column: Any
    """The input column from which the first block's reads are counted."""


def applies(window: Window) -> bool:
    return window.across.taps <= _MOST_TAPS and window.across.spacing <= MOST_REDUCED_ROWS


def _find_inputs(
    driver: Driver, task: _Task, block: _Block, entry: Pointer, start: Value, addresses: Pointer
) -> None:
    """Write the address of each pixel that a block reads, or that of the zeros for padding."""
    code, (inputs, stride) = driver.code, driver.source(0)
    count, size = block.padded_columns(code.width), 2 if inputs.element == BFLOAT else 4
    zeros = driver.zeros.address.cast("ptrtoint", INT).splat()
    for i in range(0, count, code.width):
        columns = (driver.table + i).load() + start.cast("trunc", "i32").splat()
        is_inside = columns.compare("ult", "", task.inputs_across.cast("trunc", "i32").splat())
        offsets = (columns * stride.cast("trunc", "i32").splat()).cast("sext", INT) * size
        with code.loop(0, entry[0]) as row:
            first = (inputs + entry[row * 2 + 1] * stride).address.cast("ptrtoint", INT)
            (addresses + row * count + i).store(is_inside.where(offsets + first.splat(), zeros))


def _convolve(
    driver: Driver, task: _Task, block: _Block, entry: Pointer, addresses: Pointer, channel: Value
) -> list[Value]:
    """Emit the sums of one block, for the vector of channels that starts at `channel`."""
    code, taps, element = driver.code, block.axis.taps, driver.source(0)[0].element
    own_weights = driver.source(1)[0] + channel * task.taps_down * taps
    mask = code.prefix_mask(driver.header.channels - channel)
    totals = [code.variable(code.constant(0, code.vector())) for _ in range(block.pixels)]
    with code.loop(0, entry[0]) as row:
        row_weights = own_weights + entry[row * 2 + 2] * (taps * code.width)
        weights = [(row_weights + tap * code.width).load() for tap in range(taps)]
        pixels = addresses.address.at(POINTER) + row * block.padded_columns(code.width)
        for number, uses in enumerate(block.reads().values()):
            x = (pixels[number].at(element) + channel).load(mask)
            for output, tap in uses:
                totals[output][0] = x.fma(weights[tap], totals[output][0])
    return [total[0] for total in totals]


@functools.cache
def _generate(width: int, block: _Block, rounded: tuple[int, ...] = ()) -> Function:
    """Generate the driver. Its scratch memory holds a block's results, and then its addresses."""
    driver, axis = Driver(width, rounded), block.axis
    code, task, channels = driver.code, load_record(_Task, driver.task), driver.header.channels
    (inputs, input_stride), stride = driver.source(0), (channels + (width - 1)) / width * width
    addresses = (driver.scratch + stride * block.pixels).address.at(INT)
    pixels, advance = (
        code.array("i32", MOST_REDUCED_ROWS),
        block.pixels * axis.stride // axis.spacing,
    )
    lines = ceil_div(advance * axis.stride * width, 32 if rounded else 16)
    with code.loop(task.first, task.stop) as row:
        entry = driver.table + row * (task.taps_down * 2 + 1) + block.padded_columns(width)
        # Prefetch the input rows that the next output row will be the first to read.
        beyond = entry[(entry[0] * 2 - 1).intrinsic("smax", 0)] + task.inputs_across
        prefetcher = Prefetcher(inputs + beyond * input_stride, code.constant(64))
        with code.loop(0, task.outputs_across, block.pixels) as first:
            start = first / block.pixels * advance + task.first_column
            _find_inputs(driver, task, block, entry, start, addresses)
            with code.loop(0, channels, width) as channel:
                for _ in range(lines):
                    prefetcher.fetch()
                for i, total in enumerate(
                    _convolve(driver, task, block, entry, addresses, channel)
                ):
                    (driver.scratch + stride * i + channel).store(total)
            for i in range(0, block.pixels, width):
                pixel = row * task.outputs_across + first + i
                (pixels + i).store(code.iota() + pixel.cast("trunc", "i32").splat())
            count = (task.outputs_across - first).intrinsic("smin", block.pixels)
            driver.run_epilogue(driver.scratch, stride, pixels, count, 0, channels)
    return code.finish()


def _table(width: int, block: _Block, window: Window) -> np.ndarray:
    """The index table: the columns that a block reads, and then an entry for each output row.

    An entry counts the input rows that are not padding, and gives each one's first pixel and tap.
    """
    reads = window.down.reads()
    taps = np.argsort(reads < 0, axis=1, kind="stable")
    images = np.arange(window.images).reshape(-1, 1, 1)
    firsts = (images * window.down.size + np.take_along_axis(reads, taps, 1)) * window.across.size
    entries = np.empty((window.images, len(reads), 1 + 2 * window.down.taps), np.int32)
    entries[..., 0], entries[..., 1::2], entries[..., 2::2] = (reads >= 0).sum(1), firsts, taps
    columns = np.resize(np.array([*block.reads()], np.int32), block.padded_columns(width))
    return np.concatenate([columns, entries.ravel()])


def _pack(width: int, kernel: Any) -> Any:
    """Pack HWIO weights as (vector of channels, tap, channel)."""
    taps = kernel.reshape(-1, kernel.shape[-1])
    taps = taps.__array_namespace__().pad(taps, ((0, 0), (0, -taps.shape[1] % width)))
    return taps.reshape(len(taps), -1, width).swapaxes(0, 1).ravel()


def _block_for(machine: Machine, axis: Axis) -> _Block:
    """The block that cuts a row evenly, and whose sums fit in the registers beside the weights."""
    most = int(np.clip(machine.registers - axis.taps - 2, 4, MOST_REDUCED_ROWS))
    # Each block must start at the same phase of the spacing.
    periods, most_periods = ceil_div(axis.outputs, axis.spacing), max(most // axis.spacing, 1)
    pixels = ceil_div(periods, ceil_div(periods, most_periods)) * axis.spacing
    return _Block(pixels, axis._replace(size=0, padding=(axis.padding[0] % axis.spacing, 0)))


def plan(machine: Machine, window: Window, channels: int) -> Plan:
    """Plan a convolution. The sources are the NHWC maps and the packed weights."""
    images, down, across = window
    block, width = _block_for(machine, across), machine.width
    sizes = down.taps, across.size, across.outputs, -(across.padding[0] // across.spacing)
    parts = split(images * down.outputs, machine.threads * _TASKS_PER_THREAD)
    vectors = ceil_div(channels, width)
    return Plan(
        driver=Partial(_generate, (width, block)),
        table=Partial(_table, (width, block, window)),
        pack=Partial(_pack, (width,)),
        tasks=np.array([_Task(first, first + count, *sizes) for first, count in parts]),
        scratch=block.pixels * vectors * width + 2 * down.taps * block.padded_columns(width),
        zeros=channels,
        work=images * down.outputs * across.outputs * vectors * (window.taps + 8),
        prefetch_distance=PREFETCH_DISTANCE,
        may_round=(0,),
    )
