"""The kernel for any convolution or dense layer, as a matrix product with packed weights.

The rows of the product are found through an index table, so the patches are never copied as they
are in im2col. A strided layer's gradient is split into phases, each with only the taps that meet a
pixel, so that nothing is multiplied by the zeros between pixels.

`compiler.windows` explains taps and phases, and `tiles` explains tiles and panels.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.kernels import narrow_groups
from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import Partial, Plan, divide_work
from jaxdef.compiler.kernels.runtime import Driver, load_record
from jaxdef.compiler.kernels.tiles import (
    MOST_GATHERED_ROWS,
    Accumulators,
    Prefetcher,
    Tile,
    aligned_empty,
    ceil_div,
    in_phases,
    into_pairs,
    prefetch_step,
)
from jaxdef.compiler.windows import Window

# Weights of up to this many floats stay in the cache between tasks, and need no prefetching.
_SMALL_WEIGHTS = 1 << 16
# With larger weights, a task takes as many tiles as have this many input floats, within the bounds.
_TASK_INPUTS = 1 << 17
_LEAST_TILES, _MOST_TILES = 8, 12
# Below this many bytes for each step, the hardware prefetcher keeps up by itself.
_WORTH_PREFETCHING = 8
# An inner loop of no more steps than this is too short to prefetch the outputs.
_SHORT_LOOP = 64
# In elements. The epilogue prefetches all of its maps this far ahead.
_PREFETCH_DISTANCE = 8192


class _Task(NamedTuple):
    """A run of tiles in one phase of the window, times a run of panels."""

    table: Any
    """Where its first tile starts in the index table."""
    tiles: Any
    taps: Any
    depth: Any
    """How many words it reads at each tap, from the word `first_input` of a pixel on."""
    first_input: Any
    weights: Any
    """Where its first panel starts in the packed weights."""
    first_output: Any
    panels: Any
    weights_step: Any
    """The bytes of the next panel to prefetch at each step of the inner loop."""
    input_step: Any
    """The same, for the next task's inputs."""
    output_step: Any
    """The same, for the next task's outputs."""


def _pixel_prefetchers(
    driver: Driver, task: _Task, tile: Tile, prefetched: set[str]
) -> list[Prefetcher]:
    """Prefetchers for the outputs and inputs that follow this task's own."""
    last_tile = driver.table + task.table + (task.tiles - 1) * (task.taps + 1) * tile.rows
    last = last_tile + (tile.rows - 1)
    prefetchers = []
    if "output" in prefetched:
        prefetchers += driver.output_prefetchers(last[0], task.output_step)
    if "input" in prefetched:
        inputs, stride = driver.source(0)
        last_input = inputs + last[task.taps * tile.rows] * stride
        prefetchers.append(Prefetcher(last_input, task.input_step))
    return prefetchers


@functools.cache
def _generate(tile: Tile, prefetched: tuple[str, ...]) -> Function:
    """Generate the driver. `prefetched` names any of "input", "output" and "weights"."""
    driver = Driver(tile.width, rounded=(0,) if tile.pairs else ())
    code, task = driver.code, load_record(_Task, driver.task)
    (inputs, stride), (weights, _) = driver.source(0), driver.source(1)
    panel_size = task.taps * task.depth * tile.columns
    prefetchers = _pixel_prefetchers(driver, task, tile, set(prefetched))
    with code.loop(0, task.panels) as panel:
        panel_weights = weights + task.weights + panel * panel_size
        first = task.first_output + panel * tile.columns
        columns = (driver.header.channels - first).intrinsic("smin", tile.columns)
        first_input, results = task.first_input, driver.scratch
        if tile.group_columns:  # The last panel overlaps the one before, and skips those columns.
            overlap = tile.columns - columns
            first_input = (first - overlap) / tile.group_columns * tile.group_words
            results += overlap
        own_inputs = inputs + first_input * (2 if tile.pairs else 1)
        if "weights" in prefetched:
            prefetchers.append(Prefetcher(panel_weights + panel_size, task.weights_step))
        with code.loop(0, task.tiles) as number:
            table = driver.table + task.table + number * (task.taps + 1) * tile.rows
            sums = Accumulators(code, tile)
            with code.loop(0, task.taps) as tap:
                pixels = [(table + (tap + 1) * tile.rows)[i] for i in range(tile.rows)]
                rows = [(x < 0).where(driver.zeros, own_inputs + x * stride) for x in pixels]
                tap_weights = panel_weights + tap * task.depth * tile.columns
                sums.add(rows, tap_weights, task.depth, prefetchers)
            sums.store(driver.scratch, tile.columns)
            driver.run_epilogue(results, tile.columns, table, tile.rows, first, columns)
    return code.finish()


def _groups_of_panels(tile: Tile, outputs: int, groups: int) -> list[range]:
    """For each panel, the range of the convolution's groups whose outputs it holds."""
    if tile.group_columns:
        return [range(1)] * tile.panels(outputs)
    size, starts = outputs // groups, range(0, outputs, tile.columns)
    return [range(x // size, ceil_div(min(x + tile.columns, outputs), size)) for x in starts]


def _pack(tile: Tile, phases: tuple[tuple[int, ...], ...], groups: int, kernel: Any) -> Any:
    """Pack HWIO weights in the order in which they are read: phase, panel, tap, input, column.

    `phases` lists each phase's taps. The weights may be a NumPy array or a traced one.
    """
    xp = kernel.__array_namespace__()
    if tile.pairs:
        kernel = into_pairs(kernel)
    if tile.group_columns:
        kernel = narrow_groups.in_whole_panels(tile, kernel)
    inputs, outputs = kernel.shape[2:]
    spans = _groups_of_panels(tile, outputs, groups)
    panels = tile.into_panels(kernel.reshape(-1, inputs, outputs))

    if all(len(span) == 1 for span in spans):
        return in_phases(panels, phases)

    def blocks(taps: np.ndarray) -> Iterator[Any]:
        for number, span in enumerate(spans):
            block = panels[taps, number]
            if len(span) > 1:  # Each column is zero for the inputs of the other groups.
                group = (np.arange(tile.columns) + number * tile.columns) // (outputs // groups)
                block = xp.concatenate([xp.where(group == x, block, 0) for x in span], 1)
            yield block

    parts = (block.ravel() for taps in phases for block in blocks(np.array(taps, np.int32)))
    if xp is not np:
        return xp.concatenate([*parts])
    size = sum(map(len, phases)) * sum(map(len, spans)) * inputs * tile.columns
    return np.concatenate([*parts], out=aligned_empty(size, kernel.dtype))


@functools.lru_cache(256)
def plan(machine: Machine, window: Window, inputs: int, outputs: int, groups: int = 1) -> Plan:
    """Plan a convolution. The sources are the NHWC maps and the packed weights.

    `inputs` is the input channels of one group, and `outputs` the output channels of all groups.
    """
    pairs = machine.bfloat16 and inputs % 2 == 0
    tile = Tile.for_channels(machine, outputs // groups, MOST_GATHERED_ROWS, pairs)
    if pairs:  # From here on, inputs are counted in words.
        inputs //= 2
    tile = narrow_groups.tile_for(machine, inputs, outputs, groups, pairs) or tile
    groups_in_tile = tile.columns // (tile.group_columns or tile.columns)
    in_one_task = groups == 1 or groups_in_tile > 1
    spans, phases = _groups_of_panels(tile, outputs, groups), window.phases()
    # Prefetching pixels pays only if consecutive tasks walk through memory in order.
    in_order = in_one_task and len(phases) == 1
    tasks, table, weights, work = [], 0, 0, 0
    for phase in phases:
        tiles, taps = ceil_div(phase.pixels, tile.rows), len(phase.taps)
        # Where each of this phase's panels starts in the packed weights, and where the last ends.
        starts = weights + np.cumsum([0, *map(len, spans)]) * taps * inputs * tile.columns
        has_small_weights = starts[-1] - weights <= _SMALL_WEIGHTS
        if has_small_weights:
            most, least = _LEAST_TILES // 2, 1
        else:
            most = int(np.clip(_TASK_INPUTS // (inputs * tile.rows), _LEAST_TILES, _MOST_TILES))
            least = _MOST_TILES
        output_step = prefetch_step(tile.rows * tile.columns, taps * inputs) if in_order else 0
        shares = divide_work(machine, tiles, len(spans), most, least)
        for first_tile, count, first, panels in shares:
            # With other groups, each panel reads different inputs, and so needs a task of its own.
            runs = [(first, panels)] if in_one_task else [(first + i, 1) for i in range(panels)]
            for panel, length in runs:
                task = _Task(
                    table=table + first_tile * (taps + 1) * tile.rows,
                    tiles=count,
                    taps=taps,
                    depth=len(spans[panel]) * inputs,
                    first_input=spans[panel].start * inputs,
                    weights=starts[panel],
                    first_output=panel * tile.columns,
                    panels=length,
                    weights_step=0 if has_small_weights else prefetch_step(tile.columns, count),
                    input_step=prefetch_step(tile.rows, length * taps) if in_order else 0,
                    output_step=output_step,
                )
                position = first_tile / tiles + panel / len(spans) / tiles
                tasks.append((position, task))
        work += tiles * tile.rows * (int(starts[-1] - weights) + 4 * outputs) // tile.width
        table += tiles * (taps + 1) * tile.rows
        weights = int(starts[-1])
    # Order the tasks by their position in the batch, so that phases which read the same pixels
    # run one after another.
    tasks.sort(key=lambda entry: entry[0])
    _, first_task = tasks[0]
    prefetched = []
    if first_task.input_step >= _WORTH_PREFETCHING:
        prefetched.append("input")
    if first_task.output_step >= _WORTH_PREFETCHING and window.taps * inputs > _SHORT_LOOP:
        prefetched.append("output")
    if any(task.weights_step for _, task in tasks):
        prefetched.append("weights")
    return Plan(
        driver=Partial(_generate, (tile, () if machine.brief else tuple(prefetched))),
        table=Partial(Window.tiled_reads, (window, tile.rows)),
        pack=Partial(_pack, (tile, tuple(tuple(x.taps.tolist()) for x in phases), groups)),
        tasks=np.array([task for _, task in tasks]),
        scratch=tile.rows * tile.columns + tile.width,  # An epilogue may start inside a vector.
        zeros=max(groups_in_tile, *map(len, spans)) * inputs,
        work=work,
        prefetch_distance=_PREFETCH_DISTANCE,
        must_round=(0,) if pairs else (),
    )
