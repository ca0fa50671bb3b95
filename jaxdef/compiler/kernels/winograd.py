"""A 3×3 convolution at stride 1 with a quarter of the multiplications (Lavin and Gray, 2016).

F(4×4, 3×3) turns each 6×6 patch into 36 independent products. A task transforms a block of
patches, multiplies and transforms back, so the transformed values never leave the cache.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.geometry import Axis, Window, pixel_numbers
from jaxdef.compiler.kernels.code import FLOAT, INT, POINTER, Code, Value
from jaxdef.compiler.kernels.epilogue import Epilogue
from jaxdef.compiler.kernels.layer import Call, Layer, share_out
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.product import Stream, Sums, Tile, aligned, ceil_div, fetch_step
from jaxdef.compiler.kernels.runtime import Access, Driver, read

# The points are 0, ±A, ±B and infinity. These round about four times less than ±1 and ±2, and
# they and their powers are exact in float32.
_A, _B = 0.75, 1.5
INPUTS, _OUTPUTS, LOWER_LEFT = 36, 16, 25
TABLE_ROW = INPUTS + _OUTPUTS
# In floats: weights that stay in the cache between tasks.
_SMALL_WEIGHTS = 1 << 16
_MOST_PATCHES = 96


def applies(window: Window) -> bool:
    return all((x.taps, x.stride, x.spacing, x.dilation) == (3, 1, 1, 1) for x in window[1:])


def _transform_input(d: Sequence[Value]) -> list[Value]:
    def end(first: int) -> Value:
        inner = d[first + 2].times_plus(-(_A**2) - _B**2, d[first + 4])
        return d[first].times_plus((_A * _B) ** 2, inner)

    middle = []
    for point, other in ((_A, _B), (_B, _A)):
        even, odd = (d[i].times_plus(-(other**2), d[i + 2]) for i in (2, 1))
        middle += [odd.times_plus(point, even), odd.times_plus(-point, even)]
    return [end(0), *middle, end(1)]


def _transform_output(m: Sequence[Value]) -> list[Value]:
    sums, differences = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + sums[0] + sums[1],
        differences[0].times_plus(_A, differences[1] * _B),
        sums[0].times_plus(_A**2, sums[1] * _B**2),
        differences[0].times_plus(_A**3, differences[1].times_plus(_B**3, m[5])),
    ]


def _transform_gradient(g: Sequence[Value]) -> list[Value]:
    """The transpose of `_transform_output`."""
    middle = []
    for point in (_A, _B):
        even, odd = (g[i + 2].times_plus(point**2, g[i]) for i in (0, 1))
        middle += [odd.times_plus(point, even), odd.times_plus(-point, even)]
    return [g[0], *middle, g[3]]


def _taps_transform() -> np.ndarray:
    points = np.array([0, _A, -_A, _B, -_B])
    lagrange = (np.subtract.outer(points, points) + np.eye(5)).prod(1)
    return np.vstack([np.vander(points, 3, increasing=True) / lagrange[:, None], [0, 0, 1]])


def _kernel_transform() -> np.ndarray:
    return np.kron(_taps_transform(), _taps_transform()).astype(np.float32)


def _times(matrix: np.ndarray, values: Sequence[Value]) -> list[Value]:
    terms = ([x * w for x, w in zip(values, row, strict=True) if w] for row in matrix)
    return [functools.reduce(Value.__add__, each) for each in terms]


def transform_weight_gradient(m: Sequence[Value]) -> list[Value]:
    return _times(_taps_transform().T, m)


def both_ways(
    transform: Callable[[Sequence[Value]], list[Value]],
    load: Callable[[int], Value],
    store: Callable[[int, Value], None],
    side: int = 6,
) -> None:
    """Transform the rows of a square patch and then its columns."""
    rows = [transform([load(side * i + j) for j in range(side)]) for i in range(side)]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(transform(column)):
            store(len(rows[0]) * i + j, value)


@functools.cache
def compile_input(width: int, whole: bool, of_gradients: bool = False) -> int:
    """Transforms one patch. Its vectors of channels go `spacing` floats apart, in 36 slots."""
    transform, side = (_transform_gradient, 4) if of_gradients else (_transform_input, 6)
    code = Code(width, POINTER, INT, POINTER, POINTER, INT, POINTER, INT, INT)
    inputs, stride, zeros, table, channels, target, spacing, slot = code.arguments
    addresses, (first, zero) = (
        code.array(INT, INPUTS + width),
        (x.cast("ptrtoint", INT) for x in (inputs, zeros)),
    )
    for i in range(0, side**2, width):  # What is read beyond the 36 is the table's, and unused.
        pixels = (table.at("i32") + i).load()
        offsets = (pixels * stride.cast("trunc", "i32").spread()).cast("sext", INT) * 4
        (addresses + i).store((pixels < 0).where(zero.spread(), offsets + first.spread()))
    with code.loop(0, channels, width) as channel:
        mask = None if whole else code.first_places(channels - channel)
        place = target.at(FLOAT) + channel / width * spacing
        both_ways(
            transform,
            lambda i: (addresses.address.at(POINTER)[i].at(FLOAT) + channel).load(mask),
            lambda i, x: (place + slot * i).store(x),
            side,
        )
    return code.compile()


@functools.cache
def _compile_output(width: int) -> int:
    code = Code(width, POINTER, INT, POINTER, INT)
    products, slot, target, columns = code.arguments
    with code.loop(0, columns, width) as column:
        source, place = products.at(FLOAT) + column, target.at(FLOAT) + column
        both_ways(
            _transform_output,
            lambda i: (source + slot * i).load(),
            lambda i, x: (place + columns * i).store(x),
        )
    return code.compile()


class _Task(NamedTuple):
    first_patch: Any
    patches: Any
    depth: Any
    first_panel: Any
    panels: Any
    all_panels: Any
    slot: Any
    weights_step: Any
    """The bytes of the next panel to fetch at each step."""
    lines: Any
    """How often to fetch the next two's bytes, for each vector of inputs."""
    output_step: Any
    input_step: Any


def _multiply(
    driver: Driver, tile: Tile, task: _Task, tile_size: Value, fetches: bool, streams: list[Stream]
) -> None:
    """Each position's products overwrite the inputs of the one before, which are still cached."""
    code, (weights, _) = driver.code, driver.source(1)
    panel_size, columns = task.depth * tile.columns, task.panels * tile.columns
    with code.loop(0, INPUTS) as position, code.loop(0, task.panels) as panel:
        own = weights + (position * task.all_panels + task.first_panel + panel) * panel_size
        skipped = (panel + 1 < task.panels).where(0, task.all_panels - task.panels)
        ahead = [Stream(own + (skipped + 1) * panel_size, task.weights_step)] if fetches else []
        products = driver.scratch + position * task.slot
        with code.loop(0, task.patches, tile.rows) as patch:
            inputs, sums = products + task.slot + patch / tile.rows * tile_size, Sums(code, tile)
            with code.loop(0, task.depth, tile.width) as done:
                for stream in streams:
                    with code.loop(0, task.lines):
                        stream.fetch()
                rows = [inputs + done * tile.rows + i * tile.width for i in range(tile.rows)]
                depth = (task.depth - done).intrinsic("smin", tile.width)
                sums.add(rows, own + done * tile.columns, depth, ahead)
            sums.store(products + patch * columns + panel * tile.columns, columns)


@functools.cache
def _compile(tile: Tile, whole: bool, fetches: bool) -> int:
    driver, width = Driver(tile.width), tile.width
    code, task, (inputs, stride) = driver.code, read(_Task, driver.task), driver.source(0)
    table = driver.table + task.first_patch * TABLE_ROW
    tile_size = (task.depth + (width - 1)) / width * (width * tile.rows)
    with code.loop(0, task.patches) as patch:
        place = patch / tile.rows * tile_size + patch.apply("srem", "", tile.rows) * width
        source = inputs, stride, driver.zeros, table + patch * TABLE_ROW, task.depth
        target = driver.scratch + task.slot + place, width * tile.rows, task.slot
        code.call(compile_input(width, whole), POINTER, *source, *target)
    # This task's outputs, and the inputs that lie beyond those of its last patch.
    beyond = inputs + table[(task.patches - 1) * TABLE_ROW + LOWER_LEFT] * stride
    streams = [
        *driver.output_streams(table[INPUTS], task.output_step),
        Stream(beyond, task.input_step),
    ]
    _multiply(driver, tile, task, tile_size, fetches, streams)
    first, columns = task.first_panel * tile.columns, task.panels * tile.columns
    results = driver.scratch + task.slot * INPUTS
    channels = (driver.header.channels - first).intrinsic("smin", columns)
    with code.loop(0, task.patches) as patch:
        products = driver.scratch + patch * columns
        code.call(_compile_output(width), POINTER, products, task.slot, results, columns)
        pixels = table + patch * TABLE_ROW + INPUTS
        driver.finish(results, columns, pixels, _OUTPUTS, first, channels)
    return code.compile()


def table(window: Window) -> np.ndarray:
    def places(axis: Axis, count: int, shift: int, size: int) -> np.ndarray:
        index = np.add.outer(np.arange(0, axis.outputs, 4), np.arange(count)) - shift
        return np.where((index >= 0) & (index < size), index, -1)

    axes = window.down, window.across
    input_shape = window.images, window.down.size, window.across.size
    reads = pixel_numbers(input_shape, *(places(x, 6, x.padding[0], x.size) for x in axes))
    writes = pixel_numbers(window.output_shape, *(places(x, 4, 0, x.outputs) for x in axes))
    return np.concatenate([reads, writes], 1).ravel()


@functools.cache
def _compile_weights(width: int) -> int:
    driver = Driver(width)
    taps, size = driver.source(0)
    packed = driver.buffers[driver.header.first_output].at(FLOAT)
    with driver.code.loop(0, size, width) as column:
        both_ways(
            functools.partial(_times, _taps_transform()),
            lambda i: (taps + size * i + column).load(),
            lambda i, x: (packed + size * i + column).store(x),
            side=3,
        )
    return driver.code.compile()


def _transform_in_trace(width: int, taps: Any) -> Any:
    """Training does this at every step, and XLA's matrix product is slow with so few terms."""
    driver, machine, size = Call(_compile_weights, (width,)), Machine(width, 0, 1), taps.shape[1]
    layer = Layer(driver, Call(np.zeros, (1, np.int32)), None, np.zeros((1, 1)), width, 0, 0)
    settings = layer.settings(machine, [Access(size)], 1, size, (3, 3))
    results = [((INPUTS * size,), np.float32)]
    return layer.run(machine, Epilogue(), results, settings, layer.table(), taps)[0]


def _pack(tile: Tile, kernel: Any) -> Any:
    taps = tile.into_panels(kernel.reshape(9, *kernel.shape[2:])).reshape(9, -1)
    if not isinstance(taps, np.ndarray):
        return _transform_in_trace(tile.width, taps)
    packed = aligned(INPUTS * taps.shape[1])
    np.matmul(_kernel_transform(), taps, out=packed.reshape(INPUTS, -1))
    return packed


def plan(machine: Machine, window: Window, inputs: int, outputs: int) -> Layer:
    tile = Tile.for_channels(machine, outputs)
    patches = window.images * ceil_div(window.down.outputs, 4) * ceil_div(window.across.outputs, 4)
    tiles, panels = ceil_div(patches, tile.rows), tile.panels(outputs)
    vectors, padded = ceil_div(inputs, tile.width), panels * tile.columns
    small = INPUTS * inputs * padded <= _SMALL_WEIGHTS
    most = 1 if small else ceil_div(min(_MOST_PATCHES, max(inputs, outputs) // 4), tile.rows)
    shares = share_out(machine, tiles, panels, most, most)
    # An odd number of cache lines, or the 36 slots would compete for one set of the cache.
    floats = max(x[1] for x in shares) * tile.rows * max(vectors * tile.width, padded)
    slot = (ceil_div(floats, 16) | 1) * 16
    per_chunk = tile.rows * _OUTPUTS * tile.columns / INPUTS / vectors
    lines = int(np.ceil(per_chunk / 16))
    tasks = [
        _Task(
            first_patch=first * tile.rows,
            patches=min(count * tile.rows, patches - first * tile.rows),
            depth=inputs,
            first_panel=first_panel,
            panels=own_panels,
            all_panels=panels,
            slot=slot,
            weights_step=fetch_step(tile.columns, count),
            lines=lines,
            output_step=fetch_step(per_chunk, lines),
            input_step=fetch_step(per_chunk * inputs / padded, lines),
        )
        for first, count, first_panel, own_panels in shares
    ]
    products = tiles * tile.rows * INPUTS * inputs * padded // tile.width
    return Layer(
        driver=Call(_compile, (tile, inputs % tile.width == 0, not small)),
        table=Call(table, (window,)),
        pack=Call(_pack, (tile,)),
        tasks=np.array(tasks),
        scratch=INPUTS * slot + max(slot, _OUTPUTS * padded),
        zeros=vectors * tile.width,
        work=products + patches * 300 * (vectors + padded // tile.width),
    )
