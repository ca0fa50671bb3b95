"""Any convolution or dense layer, as a matrix product whose rows are found through a table.

The table spares a copy of the patches. A strided layer's gradient is split into phases, each with
only the taps that meet a pixel, so that nothing is multiplied by the zeros between pixels.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.geometry import Window
from jaxdef.compiler.kernels.layer import Call, Layer, share_out
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.product import (
    SCATTERED_ROWS,
    Stream,
    Sums,
    Tile,
    aligned,
    ceil_div,
    fetch_step,
)
from jaxdef.compiler.kernels.runtime import Driver, read

# In floats: weights that stay in the cache between tasks, and the inputs of one task.
_SMALL_WEIGHTS, _TASK_INPUTS = 1 << 16, 1 << 17
_LEAST_TILES, _MOST_TILES = 8, 12
# The processor's own prefetching keeps up with fewer bytes a step.
_WORTH_FETCHING = 8


class _Task(NamedTuple):
    table: Any
    tiles: Any
    taps: Any
    depth: Any
    first_input: Any
    weights: Any
    first_output: Any
    panels: Any
    weights_step: Any
    """As are the next two: the bytes to fetch at each step, of what is needed next."""
    input_step: Any
    output_step: Any


def _pixel_streams(driver: Driver, task: _Task, tile: Tile, fetched: set[str]) -> list[Stream]:
    """The pixels that follow this task's own."""
    last = (
        driver.table + task.table + (task.tiles - 1) * (task.taps + 1) * tile.rows + (tile.rows - 1)
    )
    streams = driver.output_streams(last[0], task.output_step) if "output" in fetched else []
    if "input" in fetched:
        inputs, stride = driver.source(0)
        streams.append(Stream(inputs + last[task.taps * tile.rows] * stride, task.input_step))
    return streams


@functools.cache
def _compile(tile: Tile, fetched: tuple[str, ...]) -> int:
    driver = Driver(tile.width)
    code, task = driver.code, read(_Task, driver.task)
    (inputs, stride), (weights, _) = driver.source(0), driver.source(1)
    inputs, panel_size = inputs + task.first_input, task.taps * task.depth * tile.columns
    streams = _pixel_streams(driver, task, tile, set(fetched))
    with code.loop(0, task.panels) as panel:
        own, first = (
            weights + task.weights + panel * panel_size,
            task.first_output + panel * tile.columns,
        )
        columns = (driver.header.channels - first).intrinsic("smin", tile.columns)
        if "weights" in fetched:
            streams.append(Stream(own + panel_size, task.weights_step))
        with code.loop(0, task.tiles) as number:
            table = driver.table + task.table + number * (task.taps + 1) * tile.rows
            sums = Sums(code, tile)
            with code.loop(0, task.taps) as tap:
                pixels = [(table + (tap + 1) * tile.rows)[i] for i in range(tile.rows)]
                rows = [(x < 0).where(driver.zeros, inputs + x * stride) for x in pixels]
                sums.add(rows, own + tap * task.depth * tile.columns, task.depth, streams)
            sums.store(driver.scratch, tile.columns)
            driver.finish(driver.scratch, tile.columns, table, tile.rows, first, columns)
    return code.compile()


def _groups_of_panels(tile: Tile, outputs: int, groups: int) -> list[range]:
    """The groups that each panel has a share of."""
    size, starts = outputs // groups, range(0, outputs, tile.columns)
    return [range(x // size, ceil_div(min(x + tile.columns, outputs), size)) for x in starts]


def _pack(tile: Tile, phases: tuple[tuple[int, ...], ...], groups: int, kernel: Any) -> Any:
    (inputs, outputs), xp = kernel.shape[2:], kernel.__array_namespace__()
    panels = tile.into_panels(kernel.reshape(-1, inputs, outputs))

    def blocks(taps: np.ndarray) -> Iterator[Any]:
        for number, span in enumerate(spans):
            block = panels[taps, number]
            if len(span) > 1:  # Each column is zero for the inputs of the other groups.
                group = (np.arange(tile.columns) + number * tile.columns) // (outputs // groups)
                block = xp.concatenate([xp.where(group == x, block, 0) for x in span], 1)
            yield block

    spans = _groups_of_panels(tile, outputs, groups)
    each_phase = [np.array(taps, np.int32) for taps in phases]
    if xp is not np and all(len(span) == 1 for span in spans):  # Fewer operations to compile.
        return xp.concatenate([panels[taps].swapaxes(0, 1).ravel() for taps in each_phase])
    parts = (block.ravel() for taps in each_phase for block in blocks(taps))
    if xp is not np:
        return xp.concatenate([*parts])
    size = sum(map(len, phases)) * sum(map(len, spans)) * inputs * tile.columns
    return np.concatenate([*parts], out=aligned(size))


def plan(machine: Machine, window: Window, inputs: int, outputs: int, groups: int = 1) -> Layer:
    """`inputs` is the floats that an output reads at each tap."""
    tile = Tile.for_channels(machine, outputs // groups, SCATTERED_ROWS)
    spans, phases = _groups_of_panels(tile, outputs, groups), window.phases()
    tasks, table, weights, work = [], 0, 0, 0
    for phase in phases:
        tiles, taps = ceil_div(phase.pixels, tile.rows), len(phase.taps)
        starts = weights + np.cumsum([0, *map(len, spans)]) * taps * inputs * tile.columns
        small = starts[-1] - weights <= _SMALL_WEIGHTS
        streams = groups == len(phases) == 1
        most = (
            _LEAST_TILES // 2
            if small
            else int(np.clip(_TASK_INPUTS // (inputs * tile.rows), _LEAST_TILES, _MOST_TILES))
        )
        for first_tile, count, first, panels in share_out(
            machine, tiles, len(spans), most, 1 if small else _MOST_TILES
        ):
            runs = [(first, panels)] if groups == 1 else [(first + i, 1) for i in range(panels)]
            for panel, length in runs:
                span = spans[panel]
                task = _Task(
                    table=table + first_tile * (taps + 1) * tile.rows,
                    tiles=count,
                    taps=taps,
                    depth=len(span) * inputs,
                    first_input=span.start * inputs,
                    weights=starts[panel],
                    first_output=panel * tile.columns,
                    panels=length,
                    weights_step=0 if small else fetch_step(tile.columns, count),
                    input_step=fetch_step(tile.rows, length * taps) if streams else 0,
                    output_step=fetch_step(tile.rows * tile.columns, taps * inputs)
                    if streams
                    else 0,
                )
                tasks.append((first_tile / tiles + panel / len(spans) / tiles, task))
        work += tiles * tile.rows * (int(starts[-1] - weights) + 4 * outputs) // tile.width
        table, weights = table + tiles * (taps + 1) * tile.rows, int(starts[-1])
    # The phases of one part of an image read the same pixels, so they run one after another.
    tasks.sort(key=lambda entry: entry[0])
    steps = {name: getattr(tasks[0][1], f"{name}_step") for name in ("input", "output")}
    fetched = [name for name, step in steps.items() if step >= _WORTH_FETCHING]
    fetched += ["weights"] * any(task.weights_step for _, task in tasks)
    return Layer(
        driver=Call(_compile, (tile, tuple(fetched))),
        table=Call(Window.tiled_reads, (window, tile.rows)),
        pack=Call(_pack, (tile, tuple(tuple(x.taps.tolist()) for x in phases), groups)),
        tasks=np.array([task for _, task in tasks]),
        scratch=tile.rows * tile.columns,
        zeros=max(map(len, spans)) * inputs,
        work=work,
    )
