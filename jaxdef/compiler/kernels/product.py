"""The inner loop of every convolution: a tile of a matrix product, held in registers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxdef.compiler.kernels.code import Code, Pointer, Value
from jaxdef.compiler.kernels.machine import Machine

# A tile's share of the peak rate, by the vectors in a row: narrow ones load more for each product.
_EFFICIENCY = {1: 0.8, 2: 0.96, 3: 0.98, 4: 1.0}
_LINE_FLOATS = 16
# Rows that each need a pointer of their own; more would not fit in the registers.
SCATTERED_ROWS = 8


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Tile(NamedTuple):
    width: int
    rows: int
    vectors: int

    @classmethod
    def for_channels(cls, machine: Machine, channels: int, most_rows: int = 12) -> Self:
        def cost(tile: Self) -> float:
            return tile.panels(channels) * tile.vectors / _EFFICIENCY[tile.vectors]

        shapes = machine.tiles().items()
        return min((cls(machine.width, min(n, most_rows), v) for v, n in shapes), key=cost)

    @property
    def columns(self) -> int:
        return self.width * self.vectors

    def panels(self, channels: int) -> int:
        return ceil_div(channels, self.columns)

    def into_panels(self, weights: Any) -> Any:
        """(taps, inputs, outputs) as (taps, panels, inputs, columns), padded with zeros."""
        if spare := -weights.shape[-1] % self.columns:
            weights = weights.__array_namespace__().pad(weights, ((0, 0), (0, 0), (0, spare)))
        panels = weights.shape[-1] // self.columns
        return weights.reshape(*weights.shape[:2], panels, self.columns).swapaxes(1, 2)


def aligned(size: int) -> np.ndarray:
    """Floats that XLA can use where they lie, with no copy."""
    memory = np.empty(size + _LINE_FLOATS, np.float32)
    return memory[-memory.ctypes.data // 4 % _LINE_FLOATS :][:size]


class Stream:
    """Memory that will soon be needed, fetched a little at each step of a product."""

    def __init__(self, start: Pointer, bytes_a_step: Value) -> None:
        self._place, self._step = bytes_a_step.code.variable(start.address), bytes_a_step

    def fetch(self) -> None:
        place = self._place[0].at("i8")
        place.prefetch()
        self._place[0] = place + self._step


def fetch_step(floats: float, steps: int) -> int:
    """The bytes a step that fetch `floats` in time. A step fetches one cache line at most."""
    return min(math.ceil(4 * floats / max(steps, 1)), 4 * _LINE_FLOATS)


class Sums:
    def __init__(self, code: Code, tile: Tile) -> None:
        self._code, self._tile, zero = code, tile, code.constant(0, code.vector())
        self._sums = [[code.variable(zero) for _ in range(tile.vectors)] for _ in range(tile.rows)]

    def add(
        self,
        rows: Sequence[Pointer],
        weights: Pointer,
        depth: Value,
        streams: Sequence[Stream],
        stride: Any = 1,
    ) -> None:
        """Add the product of `depth` floats of each row with a panel, while fetching `streams`."""
        tile = self._tile
        with self._code.loop(0, depth) as k:
            for stream in streams:
                stream.fetch()
            here = weights + k * tile.columns
            vectors = [(here + i * tile.width).load() for i in range(tile.vectors)]
            for row, sums in zip(rows, self._sums, strict=True):
                value = row[k * stride].spread()
                for vector, total in zip(vectors, sums, strict=True):
                    total[0] = value.times_plus(vector, total[0])

    def store(self, target: Pointer, stride: Any) -> None:
        for sums in self._sums:
            for i, total in enumerate(sums):
                (target + i * self._tile.width).store(total[0])
            target += stride
