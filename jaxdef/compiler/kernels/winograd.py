"""The kernel for 3×3 convolutions at stride 1, by Winograd's method (Lavin and Gray, 2016).

F(4×4, 3×3) computes 4×4 outputs from a 6×6 patch d and weights g as Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A. That
takes 36 multiplications in place of 144. Summed over the input channels, each of the 36 positions
is an ordinary matrix product. G g Gᵀ is computed when the weights are packed.

A task transforms a block of patches, multiplies, and transforms back, so the transformed values
never leave the cache. Its scratch memory has a slot for each position, and one more.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.kernels.epilogue import Epilogue
from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.llvm_builder import BFLOAT, FLOAT, INT, POINTER, Code, Value
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import NO_TABLE, Partial, Plan, divide_work
from jaxdef.compiler.kernels.runtime import FIRST_INPUT, Access, Driver, load_record
from jaxdef.compiler.kernels.tiles import (
    Accumulators,
    Prefetcher,
    Tile,
    aligned_empty,
    ceil_div,
    into_pairs,
    prefetch_step,
)
from jaxdef.compiler.windows import Axis, Window, pixel_numbers

# The interpolation points are 0, ±A, ±B and infinity. These give about a quarter of the rounding
# error of the usual ±1 and ±2, and they and their powers are exact in float32.
_A, _B = 0.75, 1.5
# The input and output pixels of a patch, which together make its row of the index table.
INPUTS, _OUTPUTS = 36, 16
TABLE_ROW = INPUTS + _OUTPUTS
# The input pixel at row 4 and column 1 of a patch, from which later patches' inputs are prefetched.
LOWER_LEFT = 25
# Weights of up to this many floats stay in the cache between tasks, and need no prefetching.
_SMALL_WEIGHTS = 1 << 16
# How many rows of a panel are transformed and rounded at once, and how many in one product.
_PACKED_ROWS, _PIECE_ROWS = 64, 8
_MOST_PATCHES = 96


def applies(window: Window) -> bool:
    """Whether the window is 3×3, with no stride or dilation."""
    return all((x.taps, x.stride, x.spacing, x.dilation) == (3, 1, 1, 1) for x in window.axes)


def _transform_input(d: Sequence[Value]) -> list[Value]:
    """Bᵀ d, for one row or column of six inputs."""

    def end(first: int) -> Value:
        inner = d[first + 2].fma(-(_A**2) - _B**2, d[first + 4])
        return d[first].fma((_A * _B) ** 2, inner)

    middle = []
    for point, other in ((_A, _B), (_B, _A)):
        even, odd = (d[i].fma(-(other**2), d[i + 2]) for i in (2, 1))
        middle += [odd.fma(point, even), odd.fma(-point, even)]
    return [end(0), *middle, end(1)]


def _transform_output(m: Sequence[Value]) -> list[Value]:
    """Aᵀ m, which turns six products into four outputs."""
    sums, differences = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + sums[0] + sums[1],
        differences[0].fma(_A, differences[1] * _B),
        sums[0].fma(_A**2, sums[1] * _B**2),
        differences[0].fma(_A**3, differences[1].fma(_B**3, m[5])),
    ]


def _transform_gradient(g: Sequence[Value]) -> list[Value]:
    """A g, the transpose of `_transform_output`, for four values of the outputs' gradient."""
    middle = []
    for point in (_A, _B):
        even, odd = (g[i + 2].fma(point**2, g[i]) for i in (0, 1))
        middle += [odd.fma(point, even), odd.fma(-point, even)]
    return [g[0], *middle, g[3]]


def _weights_matrix() -> np.ndarray:
    """G, of shape (6, 3)."""
    points = np.array([0, _A, -_A, _B, -_B])
    lagrange = (np.subtract.outer(points, points) + np.eye(5)).prod(1)
    return np.vstack([np.vander(points, 3, increasing=True) / lagrange[:, None], [0, 0, 1]])


def _weights_matrix_2d() -> np.ndarray:
    """The (36, 9) matrix that computes G g Gᵀ from a flattened g."""
    return np.kron(_weights_matrix(), _weights_matrix()).astype(np.float32)


def _matrix_times(matrix: np.ndarray, values: Sequence[Value]) -> list[Value]:
    """Emit the product of a constant matrix with a list of values, skipping its zeros."""
    terms = ([x * w for x, w in zip(values, row, strict=True) if w] for row in matrix)
    return [functools.reduce(Value.__add__, each) for each in terms]


def transform_weight_gradient(m: Sequence[Value]) -> list[Value]:
    """Gᵀ m, which turns six values of the transformed weights' gradient into three."""
    return _matrix_times(_weights_matrix().T, m)


def transform_2d(
    transform: Callable[[Sequence[Value]], list[Value]],
    load: Callable[[int], Value],
    store: Callable[[int, Value], None],
    side: int = 6,
) -> None:
    """Emit a one-dimensional transform on the rows of a square patch, and then on its columns.

    `load` and `store` take an element's index, counted row by row.
    """
    rows = [transform([load(side * i + j) for j in range(side)]) for i in range(side)]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(transform(column)):
            store(len(rows[0]) * i + j, value)


@functools.cache
def generate_input_transform(
    width: int,
    whole_vectors: bool,
    of_gradients: bool = False,
    element: str = FLOAT,
    pairs: bool = False,
) -> Function:
    """Generate a function that transforms one patch of inputs, or of the outputs' gradient.

    Each of the 36 results goes to its own slot, with its vectors of channels `spacing` floats
    apart. With `whole_vectors`, the channels fill their vectors exactly, and loads need no mask.
    `element` is the inputs' type. With `pairs`, two vectors of results are rounded into one.
    """
    transform, side = (_transform_gradient, 4) if of_gradients else (_transform_input, 6)
    code = Code(width, POINTER, INT, POINTER, POINTER, INT, POINTER, INT, INT)
    inputs, stride, zeros, table, channels, target, spacing, slot = code.arguments
    # Turn the patch's pixel numbers into addresses, a vector at a time. The last load may run past
    # the patch's entries, but stays inside the table, and those extra addresses are never used.
    addresses = code.array(INT, INPUTS + width)
    first, zero = inputs.cast("ptrtoint", INT), zeros.cast("ptrtoint", INT)
    for i in range(0, side**2, width):
        pixels = (table.at("i32") + i).load()
        offsets = (pixels * stride.cast("trunc", "i32").splat()).cast("sext", INT)
        offsets *= 2 if element == BFLOAT else 4
        (addresses + i).store((pixels < 0).where(zero.splat(), offsets + first.splat()))
    with code.loop(0, channels, width) as channel:
        mask = None if whole_vectors else code.prefix_mask(channels - channel)
        place = target.at(FLOAT) + channel / (2 * width if pairs else width) * spacing
        if pairs:
            place = place.address.at(BFLOAT) + channel.apply("and", "", width)
        transform_2d(
            transform,
            lambda i: (addresses.address.at(POINTER)[i].at(element) + channel).load(mask),
            lambda i, x: (place + slot * (2 * i if pairs else i)).store(x),
            side,
        )
    return code.finish()


@functools.cache
def _generate_output(width: int) -> Function:
    """Generate a function that turns one patch's 36 products into its 16 output pixels."""
    code = Code(width, POINTER, INT, POINTER, INT)
    products, slot, target, columns = code.arguments
    with code.loop(0, columns, width) as column:
        source, place = products.at(FLOAT) + column, target.at(FLOAT) + column
        transform_2d(
            _transform_output,
            lambda i: (source + slot * i).load(),
            lambda i, x: (place + columns * i).store(x),
        )
    return code.finish()


class _Task(NamedTuple):
    """A run of patches, times a run of panels."""

    first_patch: Any
    patches: Any
    depth: Any
    """The number of words that the transformed input channels take."""
    first_panel: Any
    panels: Any
    all_panels: Any
    """The number of panels in the whole layer."""
    slot: Any
    """The floats in each slot of the scratch memory."""
    weights_step: Any
    """The bytes of the next panel to prefetch at each step of the inner loop."""
    lines: Any
    """How many prefetches of outputs and of inputs are made for each vector of input channels."""
    output_step: Any
    """The bytes by which each prefetch of outputs advances."""
    input_step: Any
    """The same, for the next task's inputs."""


def _multiply(
    driver: Driver,
    tile: Tile,
    task: _Task,
    tile_size: Value,
    prefetch_weights: bool,
    prefetchers: list[Prefetcher],
) -> None:
    """Emit the 36 matrix products.

    Position i reads slot i + 1 and writes slot i, whose inputs have just been used and are still
    cached.
    """
    code, (weights, _) = driver.code, driver.source(1)
    panel_size, columns = task.depth * tile.columns, task.panels * tile.columns
    with code.loop(0, INPUTS) as position, code.loop(0, task.panels) as panel:
        own = weights + (position * task.all_panels + task.first_panel + panel) * panel_size
        # After its last panel, the task skips other tasks' panels to reach the next position.
        skipped = (panel + 1 < task.panels).where(0, task.all_panels - task.panels)
        next_panel = (
            [Prefetcher(own + (skipped + 1) * panel_size, task.weights_step)]
            if prefetch_weights
            else []
        )
        products = driver.scratch + position * task.slot
        with code.loop(0, task.patches, tile.rows) as patch:
            inputs, sums = (
                products + task.slot + patch / tile.rows * tile_size,
                Accumulators(code, tile),
            )
            with code.loop(0, task.depth, tile.width) as done:
                for prefetcher in prefetchers:
                    with code.loop(0, task.lines):
                        prefetcher.fetch()
                rows = [inputs + done * tile.rows + i * tile.width for i in range(tile.rows)]
                depth = (task.depth - done).intrinsic("smin", tile.width)
                sums.add(rows, own + done * tile.columns, depth, next_panel)
            sums.store(products + patch * columns + panel * tile.columns, columns)


@functools.cache
def _generate(
    tile: Tile, whole_vectors: bool, prefetch_weights: bool, rounded: tuple[int, ...] = ()
) -> Function:
    """Generate the driver: transform the patches, multiply, and transform each one back."""
    driver, width = Driver(tile.width, rounded), tile.width
    code, task, (inputs, stride) = driver.code, load_record(_Task, driver.task), driver.source(0)
    table = driver.table + task.first_patch * TABLE_ROW
    tile_size = (task.depth + (width - 1)) / width * (width * tile.rows)
    with code.loop(0, task.patches) as patch:
        place = patch / tile.rows * tile_size + patch.apply("srem", "", tile.rows) * width
        depth = task.depth * 2 if tile.pairs else task.depth
        source = inputs, stride, driver.zeros, table + patch * TABLE_ROW, depth
        target = driver.scratch + task.slot + place, width * tile.rows, task.slot
        transform = generate_input_transform(
            width, whole_vectors, False, inputs.element, tile.pairs
        )
        code.call(transform, POINTER, *source, *target)
    # While multiplying, prefetch this task's outputs and the inputs beyond its last patch.
    beyond = inputs + table[(task.patches - 1) * TABLE_ROW + LOWER_LEFT] * stride
    prefetchers = [
        *driver.output_prefetchers(table[INPUTS], task.output_step),
        Prefetcher(beyond, task.input_step),
    ]
    _multiply(driver, tile, task, tile_size, prefetch_weights, prefetchers)
    first, columns = task.first_panel * tile.columns, task.panels * tile.columns
    results = driver.scratch + task.slot * INPUTS
    channels = (driver.header.channels - first).intrinsic("smin", columns)
    with code.loop(0, task.patches) as patch:
        products = driver.scratch + patch * columns
        code.call(_generate_output(width), POINTER, products, task.slot, results, columns)
        pixels = table + patch * TABLE_ROW + INPUTS
        driver.run_epilogue(results, columns, pixels, _OUTPUTS, first, channels)
    return code.finish()


def index_table(window: Window) -> np.ndarray:
    """For each patch, the numbers of its 36 input pixels and of its 16 output pixels."""

    def places(axis: Axis, count: int, shift: int, size: int) -> np.ndarray:
        index = np.add.outer(np.arange(0, axis.outputs, 4), np.arange(count)) - shift
        return np.where((index >= 0) & (index < size), index, -1)

    axes = window.axes
    input_shape = window.images, window.down.size, window.across.size
    reads = pixel_numbers(input_shape, *(places(x, 6, x.padding[0], x.size) for x in axes))
    writes = pixel_numbers(window.output_shape, *(places(x, 4, 0, x.outputs) for x in axes))
    return np.concatenate([reads, writes], 1).ravel()


@functools.cache
def _generate_weights(width: int) -> Function:
    """Generate a driver that computes G g Gᵀ for weights of shape (9, size)."""
    driver = Driver(width)
    taps, size = driver.source(0)
    packed = driver.buffers[driver.header.first_output].at(FLOAT)
    with driver.code.loop(0, size, width) as column:
        transform_2d(
            functools.partial(_matrix_times, _weights_matrix()),
            lambda i: (taps + size * i + column).load(),
            lambda i, x: (packed + size * i + column).store(x),
            side=3,
        )
    return driver.code.finish()


def _transform_in_trace(width: int, taps: Any) -> Any:
    """Transform traced weights with a kernel of one task.

    Training does this at every step, and XLA's matrix product is slow with only nine terms.
    """
    machine, size = Machine(width, registers=0, threads=1), taps.shape[1]
    driver = Partial(_generate_weights, (width,))
    one_task = Plan(driver, NO_TABLE, None, tasks=np.zeros((1, 1)), scratch=width, zeros=0, work=0)
    output = FIRST_INPUT + 1
    settings = one_task.settings(machine, [Access(size)], 1, size, output, output)
    results = [((INPUTS * size,), np.float32)]
    return one_task.run(machine, Epilogue(), results, settings, one_task.table(), taps)[0]


def _pack(tile: Tile, kernel: Any) -> Any:
    """Transform HWIO weights, and pack them as (position, panel, input, column)."""
    taps = tile.into_panels(kernel.reshape(9, *kernel.shape[2:])).reshape(9, -1)
    if not isinstance(taps, np.ndarray):
        packed = _transform_in_trace(tile.width, taps)
        return into_pairs(packed.reshape(-1, tile.columns)).ravel() if tile.pairs else packed
    # Multiply in pieces that BLAS leaves on this thread. Its own would go on spinning afterwards.
    matrix, piece = _weights_matrix_2d(), tile.columns * math.gcd(kernel.shape[2], _PIECE_ROWS)

    def transformed(part: np.ndarray) -> np.ndarray:
        result = aligned_empty(INPUTS * part.shape[1])
        pieces = part.reshape(9, -1, piece).swapaxes(0, 1)
        np.matmul(matrix, pieces, out=result.reshape(INPUTS, -1, piece).swapaxes(0, 1))
        return result

    if not tile.pairs:
        return transformed(taps)
    # Round a part at a time, so that the float32 values never leave the cache.
    words = aligned_empty(INPUTS * taps.shape[1] // 2, np.uint32).reshape(INPUTS, -1)
    size = _PACKED_ROWS * tile.columns
    for start in range(0, taps.shape[1], size):
        part = transformed(taps[:, start : start + size]).reshape(INPUTS, -1, tile.columns)
        words[:, start // 2 : (start + size) // 2] = into_pairs(part).reshape(INPUTS, -1)
    return words.ravel()


@functools.lru_cache(256)
def plan(machine: Machine, window: Window, inputs: int, outputs: int, pairs: bool = False) -> Plan:
    """Plan a convolution. The sources are the NHWC maps and the packed weights.

    With `pairs`, the transformed values are multiplied in bfloat16.
    """
    tile = Tile.for_channels(machine, outputs, pairs=pairs)
    channels, inputs = inputs, inputs // 2 if pairs else inputs  # `inputs` now counts words.
    patches = window.images * ceil_div(window.down.outputs, 4) * ceil_div(window.across.outputs, 4)
    tiles, panels = ceil_div(patches, tile.rows), tile.panels(outputs)
    vectors, padded = ceil_div(inputs, tile.width), panels * tile.columns
    has_small_weights = INPUTS * inputs * padded <= _SMALL_WEIGHTS
    # Large weights are loaded again for each task, so each task then takes more patches.
    most_patches = min(_MOST_PATCHES, max(channels, outputs) // 4)
    most = 1 if has_small_weights else ceil_div(most_patches, tile.rows)
    shares = divide_work(machine, tiles, panels, most, most)
    # Make a slot an odd number of cache lines, so that the 36 do not all map to one cache set.
    floats = max(count for _, count, _, _ in shares) * tile.rows * max(vectors * tile.width, padded)
    slot = (ceil_div(floats, 16) | 1) * 16
    # A tile's outputs are prefetched in equal parts, one for each position and vector of inputs.
    floats_to_prefetch = tile.rows * _OUTPUTS * tile.columns / INPUTS / vectors
    lines = int(np.ceil(floats_to_prefetch / 16))
    tasks = [
        _Task(
            first_patch=first * tile.rows,
            patches=min(count * tile.rows, patches - first * tile.rows),
            depth=inputs,
            first_panel=first_panel,
            panels=own_panels,
            all_panels=panels,
            slot=slot,
            weights_step=prefetch_step(tile.columns, count),
            lines=lines,
            output_step=prefetch_step(floats_to_prefetch, lines),
            input_step=prefetch_step(floats_to_prefetch * inputs / padded, lines),
        )
        for first, count, first_panel, own_panels in shares
    ]
    products = tiles * tile.rows * INPUTS * inputs * padded // tile.width
    return Plan(
        driver=Partial(_generate, (tile, channels % tile.width == 0, not has_small_weights)),
        table=Partial(index_table, (window,)),
        pack=Partial(_pack, (tile,)),
        tasks=np.array(tasks),
        scratch=INPUTS * slot + max(slot, _OUTPUTS * padded),
        zeros=ceil_div(channels, tile.width) * tile.width,
        work=products + patches * 300 * (ceil_div(channels, tile.width) + padded // tile.width),
        may_round=(0,),
    )
