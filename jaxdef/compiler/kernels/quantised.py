"""The kernel for a layer's input gradient in 8-bit integers, at twice the rate of bfloat16.

An attack needs only the direction of a gradient, which this rounding hardly turns. The forward pass
never uses it, so the scores do not change. The tasks and the index table are those of `direct`.

Integers have no exponent, so everything is scaled to fill them, in three ways:

- Each input channel's weights are divided by their mean size, and its gradient is multiplied by it.
  A value then counts by its effect on the result, however the model has scaled that channel.
- Each pixel's channels are cut into blocks. A block is rounded in steps of 1/127 of its largest
  value, so a large value costs no other pixel or block its precision.
- Each column of a block's weights is rounded in the same way.

A block's sums are exact in 32 bits. They are then scaled back, and added up in float32.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.llvm_builder import BFLOAT, FLOAT, INT, POINTER, Code, Pointer, Value
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import Partial, Plan, divide_work
from jaxdef.compiler.kernels.runtime import Driver, load_record
from jaxdef.compiler.kernels.tiles import (
    MOST_GATHERED_ROWS,
    Accumulators,
    Prefetcher,
    Tile,
    ceil_div,
    in_phases,
    prefetch_step,
)
from jaxdef.compiler.windows import Window

# The most channels in a block, and the words that they fill.
_BLOCK = 384
_BLOCK_WORDS = _BLOCK // 4
_LEVELS = 127
# The instruction takes the inputs as unsigned bytes, so this is added to them.
_ZERO = 128
# Adding this to a small float leaves the nearest integer in its lowest bits.
_ROUNDER = 1.5 * 2**23
# A block's largest value counts as at least this, so that its reciprocal is finite.
_TINY = 1e-35
# A packed block starts with two rows: what `_ZERO` adds to each column's sum, and its step.
_HEAD = 2
# With fewer input or output channels, rounding the inputs takes as long as it saves.
_LEAST_CHANNELS = 48
# Weights of up to this many words stay in the cache between tasks, and need no prefetching.
_SMALL_WEIGHTS = 1 << 16
_FEW_TILES, _MANY_TILES = 4, 12
_PREFETCH_DISTANCE = 8192


class _Task(NamedTuple):
    """A run of tiles in one phase of the window, times a run of panels."""

    table: Any
    """Where its first tile starts in the index table."""
    tiles: Any
    taps: Any
    inputs: Any
    """How many input channels there are."""
    blocks: Any
    """How many blocks they are cut into."""
    words: Any
    """The words in a block, each of which holds four channels."""
    weights: Any
    """Where its first panel starts in the packed weights."""
    first_output: Any
    panels: Any
    weights_step: Any
    """The bytes of the next panel to prefetch at each step of the inner loop."""
    input_step: Any
    """The same, for the next task's inputs."""


def applies(inputs: int, outputs: int) -> bool:
    return min(inputs, outputs) >= _LEAST_CHANNELS


def _rounded_size(tile: Tile) -> int:
    """The words of one rounded block of a tile: its rows, and then a line with each row's step."""
    return tile.rows * _BLOCK_WORDS + 16


@functools.cache
def _generate_rounding(width: int, rows: int) -> Function:
    """Generate the rounding of one block of a tile's rows. A NaN makes its row's step NaN."""
    code = Code(width, POINTER, INT, POINTER, INT, POINTER)
    addresses, first, sizes, count, target = code.arguments
    sources = [addresses.at(POINTER)[i].at(BFLOAT) + first for i in range(rows)]
    scaled = code.array(FLOAT, rows * _BLOCK)
    # The bits of positive floats are ordered as integers are, with NaN last.
    least = code.constant(_TINY, code.vector()).cast("bitcast", "i32")
    largest = [code.variable(least) for _ in sources]
    with code.loop(0, count, width) as channel:
        mask, size = code.prefix_mask(count - channel), (sizes.at(FLOAT) + first + channel).load()
        for i, source in enumerate(sources):
            x = (source + channel).load(mask) * size
            (scaled + channel + i * _BLOCK).store(x)
            bits = x.intrinsic("fabs").cast("bitcast", "i32")
            largest[i][0] = largest[i][0].intrinsic("smax", bits)
    factors = []
    for i, cell in enumerate(largest):
        top = cell[0].combined(lambda a, b: a.intrinsic("smax", b)).cast("bitcast", FLOAT).first()
        target.at(FLOAT)[rows * _BLOCK_WORDS + i] = top * (1 / _LEVELS)
        factors.append((_LEVELS / top).splat())
    with code.loop(0, count, width) as channel:
        for i, factor in enumerate(factors):
            x = (scaled + channel + i * _BLOCK).load().fma(factor, _ROUNDER + _ZERO)
            (target.at("i8") + channel + i * _BLOCK).store(
                x.cast("bitcast", "i32").cast("trunc", "i8")
            )
    return code.finish()


def _round_inputs(driver: Driver, task: _Task, tile: Tile, target: Pointer) -> None:
    """Emit the rounding of all that the task reads, in the order of tile, tap and block."""
    code, (inputs, stride), (sizes, _) = driver.code, driver.source(0), driver.source(1)
    rows, place = code.array(POINTER, tile.rows), code.variable(target.address)
    rounding = _generate_rounding(tile.width, tile.rows)
    with code.loop(0, task.tiles) as number, code.loop(0, task.taps) as tap:
        pixels = driver.table + task.table + (number * (task.taps + 1) + tap + 1) * tile.rows
        with code.loop(0, tile.rows) as row:
            rows[row] = (pixels[row] < 0).where(driver.zeros, inputs + pixels[row] * stride)
        with code.loop(0, task.inputs, task.words * 4) as first:
            count = (task.inputs - first).intrinsic("smin", task.words * 4)
            code.call(rounding, POINTER, rows, first, sizes, count, place[0])
            place[0] = place[0].at(FLOAT) + _rounded_size(tile)


def _add_block(
    tile: Tile,
    rounded: Pointer,
    weights: Pointer,
    words: Value,
    prefetchers: Sequence[Prefetcher],
    before: Pointer,
    after: Pointer,
) -> None:
    """Emit one block's product, and write its sum with the tile `before` to `after`."""
    sums = Accumulators(words.code, tile, start=weights)
    rows = [rounded + i * _BLOCK_WORDS for i in range(tile.rows)]
    sums.add(rows, weights + _HEAD * tile.columns, words, prefetchers)
    for row in range(tile.rows):
        row_step = rounded[tile.rows * _BLOCK_WORDS + row].splat()
        for column, total in zip(range(0, tile.columns, tile.width), sums.row(row), strict=True):
            exact = total.cast("bitcast", "i32").cast("sitofp", FLOAT)
            product = exact * (weights + tile.columns + column).load()
            place = row * tile.columns + column
            (after + place).store(product.fma(row_step, (before + place).load()))


@functools.cache
def _generate(tile: Tile) -> Function:
    """Generate the driver. Its scratch memory holds a tile of results, and the rounded inputs."""
    driver = Driver(tile.width, rounded=(0,))
    code, task = driver.code, load_record(_Task, driver.task)
    (inputs, stride), (weights, _) = driver.source(0), driver.source(1)
    results, rounded = driver.scratch, driver.scratch + tile.rows * tile.columns
    _round_inputs(driver, task, tile, rounded)
    blocks, block_size = task.taps * task.blocks, (task.words + _HEAD) * tile.columns
    last = driver.table[task.table + task.tiles * (task.taps + 1) * tile.rows - 1]
    next_inputs = Prefetcher(inputs + last * stride, task.input_step)
    with code.loop(0, task.panels) as panel:
        own = weights + task.weights + panel * blocks * block_size
        first = task.first_output + panel * tile.columns
        columns = (driver.header.channels - first).intrinsic("smin", tile.columns)
        prefetchers = next_inputs, Prefetcher(own + blocks * block_size, task.weights_step)
        with code.loop(0, task.tiles) as number:
            so_far = code.variable(driver.zeros.address)
            with code.loop(0, blocks) as block:
                left = rounded + (number * blocks + block) * _rounded_size(tile)
                right, before = own + block * block_size, so_far[0].at(FLOAT)
                _add_block(tile, left, right, task.words, prefetchers, before, results)
                so_far[0] = results
            pixels = driver.table + task.table + number * (task.taps + 1) * tile.rows
            driver.run_epilogue(
                so_far[0].at(FLOAT), tile.columns, pixels, tile.rows, first, columns
            )
    return code.finish()


def _blocks(inputs: int) -> tuple[int, int]:
    """How many equal blocks the input channels are cut into, and the words in each."""
    blocks = ceil_div(inputs, _BLOCK)
    return blocks, ceil_div(inputs, 4 * blocks)


def _packed_block(weights: Any, words: int) -> Any:
    """Round (inputs, outputs) to bytes, and return the `_HEAD` rows and the words, as int32."""
    xp = weights.__array_namespace__()
    if spare := 4 * words - len(weights):
        weights = xp.pad(weights, ((0, spare), (0, 0)))
    steps = xp.maximum(xp.maximum(weights.max(0), -weights.min(0)), _TINY) / _LEVELS
    levels = xp.rint(weights / steps).astype(np.int32)
    head = -_ZERO * levels.sum(0, dtype=np.int32), steps.view(np.int32)
    joined = sum((levels[i::4] & 0xFF) << 8 * i for i in range(4))
    return xp.concatenate([xp.stack(head), joined])


def _pack(tile: Tile, phases: tuple[tuple[int, ...], ...], kernel: Any) -> Any:
    """Pack HWIO weights: each input channel's size, and then by phase, panel, tap and block."""
    xp, taps = kernel.__array_namespace__(), kernel.reshape(-1, *kernel.shape[2:])
    inputs = taps.shape[1]
    _, words = _blocks(inputs)
    sizes, blocks = [], []
    for first in range(0, inputs, 4 * words):
        part = taps[:, first : first + 4 * words]
        sizes.append(abs(part).mean((0, 2)))
        divisors = xp.where(sizes[-1] > 0, sizes[-1], 1)[:, None]
        blocks.append(xp.stack([_packed_block(x / divisors, words) for x in part]))
    panels = tile.into_panels(xp.concatenate(blocks, 1))
    head = xp.pad(xp.concatenate(sizes), (0, _sizes_length(inputs) - inputs)).view(np.int32)
    return in_phases(panels, phases, head)


def _sizes_length(inputs: int) -> int:
    """The room for the channels' sizes: whole lines, and one more for the last vector's load."""
    return (ceil_div(inputs, 16) + 1) * 16


@functools.lru_cache(256)
def plan(machine: Machine, window: Window, inputs: int, outputs: int) -> Plan:
    """Plan an ungrouped convolution. The sources are the NHWC maps and the packed weights."""
    tile = Tile.for_channels(machine, outputs, MOST_GATHERED_ROWS)._replace(quads=True)
    (blocks, words), panels, phases = _blocks(inputs), tile.panels(outputs), window.phases()
    tasks, table, weights, work, rounded = [], 0, _sizes_length(inputs), 0, 0
    for phase in phases:
        tiles, taps = ceil_div(phase.pixels, tile.rows), len(phase.taps)
        panel_size = taps * blocks * (words + _HEAD) * tile.columns
        has_small_weights = panels * panel_size <= _SMALL_WEIGHTS
        most, least = (_FEW_TILES, 1) if has_small_weights else (_MANY_TILES, _MANY_TILES)
        for first_tile, count, first, length in divide_work(machine, tiles, panels, most, least):
            # Prefetching pixels pays only if consecutive tasks walk through memory in order.
            input_step = prefetch_step(2 * tile.rows, length * taps) if len(phases) == 1 else 0
            task = _Task(
                table=table + first_tile * (taps + 1) * tile.rows,
                tiles=count,
                taps=taps,
                inputs=inputs,
                blocks=blocks,
                words=words,
                weights=weights + first * panel_size,
                first_output=first * tile.columns,
                panels=length,
                weights_step=0 if has_small_weights else prefetch_step(tile.columns, count),
                input_step=input_step,
            )
            tasks.append((first_tile / tiles, task))
            rounded = max(rounded, count * taps * blocks * _rounded_size(tile))
        work += tiles * tile.rows * (panels * panel_size + 4 * (outputs + taps * inputs))
        table += tiles * (taps + 1) * tile.rows
        weights += panels * panel_size
    tasks.sort(key=lambda entry: entry[0])
    return Plan(
        driver=Partial(_generate, (tile,)),
        table=Partial(Window.tiled_reads, (window, tile.rows)),
        pack=Partial(_pack, (tile, tuple(tuple(x.taps.tolist()) for x in phases))),
        tasks=np.array([task for _, task in tasks]),
        scratch=tile.rows * tile.columns + rounded,
        zeros=max(inputs, tile.rows * tile.columns),
        work=work // tile.width,
        prefetch_distance=_PREFETCH_DISTANCE,
        must_round=(0,),
    )
