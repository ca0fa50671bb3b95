"""The inner loop of every matrix product: a tile of the result, accumulated in registers.

A tile is a few rows (pixels) by a few vectors of columns (output channels). The weights are packed
into panels, each one tile wide, so that the loop reads them in order.

In bfloat16 the loop is the same, but each 32-bit word of a row or a panel holds a pair of
neighbouring input channels, with the even one in its lower half. So it takes half as many steps.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdef.compiler.kernels.llvm_builder import FLOAT, Code, Pointer, Value
from jaxdef.compiler.kernels.machine import Machine

# The fraction of the peak rate that a tile reaches, by the vectors in its rows. A narrow tile needs
# more loads for each multiplication.
_EFFICIENCY = {1: 0.8, 2: 0.96, 3: 0.98, 4: 1.0}
_LINE_FLOATS = 16
# The most rows in a tile where each row needs its own pointer. More would spill out of registers.
MOST_GATHERED_ROWS = 8


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Tile(NamedTuple):
    """The shape of a tile: `rows` by `vectors` vectors, each of `width` floats."""

    width: int
    rows: int
    vectors: int
    pairs: bool = False
    """Whether its factors are pairs of bfloat16s. The sums are float32 either way."""
    group_columns: int = 0
    """If not 0, each run of this many columns has inputs of its own; see `narrow_groups`."""
    group_words: int = 0
    """The words from one such group's inputs to the next's."""
    quads: bool = False
    """Whether a word of its factors is four bytes, and its sums integers; see `quantised`."""

    @classmethod
    def for_channels(
        cls, machine: Machine, channels: int, most_rows: int = 12, pairs: bool = False
    ) -> Self:
        """The tile that computes this many output channels fastest, counting its padding."""

        def cost(tile: Self) -> float:
            return tile.panels(channels) * tile.vectors / _EFFICIENCY[tile.vectors]

        shapes = machine.tiles().items()
        tiles = [cls(machine.width, min(rows, most_rows), n, pairs) for n, rows in shapes]
        return min(tiles, key=cost)

    @property
    def columns(self) -> int:
        return self.width * self.vectors

    def panels(self, channels: int) -> int:
        """How many panels cover this many channels."""
        return ceil_div(channels, self.columns)

    def into_panels(self, weights: Any) -> Any:
        """Rearrange (taps, inputs, outputs) as (taps, panels, inputs, columns), zero-padded."""
        if spare := -weights.shape[-1] % self.columns:
            weights = weights.__array_namespace__().pad(weights, ((0, 0), (0, 0), (0, spare)))
        panels = weights.shape[-1] // self.columns
        return weights.reshape(*weights.shape[:2], panels, self.columns).swapaxes(1, 2)


def into_pairs(weights: Any) -> Any:
    """Round (..., inputs, outputs) to bfloat16, and join each two inputs in one uint32."""
    bits: Any
    if isinstance(weights, np.ndarray):
        bits = weights.astype(jnp.bfloat16).view(np.uint16)
        if bits.strides[-2] == bits.itemsize:  # The pairs are neighbours, as in PyTorch's layout.
            return bits.swapaxes(-1, -2).view(np.uint32).swapaxes(-1, -2)
    else:
        bits = jax.lax.bitcast_convert_type(weights.astype(jnp.bfloat16), np.uint16)
    words = bits[..., 1::2, :].astype(np.uint32)
    words <<= 16  # In place, since touching new memory takes longer than the arithmetic.
    words |= bits[..., ::2, :]
    return words


def aligned_empty(size: int, dtype: Any = np.float32) -> np.ndarray:
    """An empty array of words that starts on a cache line, so that XLA adopts it without a copy."""
    memory = np.empty(size + _LINE_FLOATS, dtype)
    start = -memory.ctypes.data // 4 % _LINE_FLOATS
    return memory[start : start + size]


def in_phases(panels: Any, phases: Sequence[Sequence[int]], head: Any = None) -> Any:
    """Flatten what `into_panels` gives by phase, panel and tap, after an optional flat `head`.

    `phases` lists each phase's taps. NumPy's weights are copied once, straight to their places.
    """
    parts = [] if head is None else [head]
    if not isinstance(panels, np.ndarray):
        parts += [panels[np.array(x, np.int32)].swapaxes(0, 1).ravel() for x in phases]
        return jnp.concatenate(parts)
    start, (_, count, *block) = sum(map(len, parts)), panels.shape
    packed = aligned_empty(start + sum(map(len, phases)) * panels[0].size, panels.dtype)
    if start:
        packed[:start] = head
    for taps in phases:
        size = len(taps) * panels[0].size
        places = packed[start : start + size].reshape(count, len(taps), *block)
        for place, tap in enumerate(taps):
            places[:, place] = panels[tap]
        start += size
    return packed


class Prefetcher:
    """Prefetches memory that will soon be needed, a little at each step of an inner loop."""

    def __init__(self, start: Pointer, bytes_per_step: Value) -> None:
        self._place = bytes_per_step.code.variable(start.address)
        self._step = bytes_per_step

    def fetch(self) -> None:
        """Emit one prefetch, and advance."""
        place = self._place[0].at("i8")
        place.prefetch()
        self._place[0] = place + self._step


@functools.cache
def prefetch_step(floats: float, steps: int) -> int:
    """The bytes to advance at each of `steps` steps to cover `floats`, but at most a cache line."""
    return min(math.ceil(4 * floats / max(steps, 1)), 4 * _LINE_FLOATS)


class Accumulators:
    """The registers that hold one tile's sums, starting at zero or each row at `start`."""

    def __init__(self, code: Code, tile: Tile, start: Pointer | None = None) -> None:
        self._code, self._tile = code, tile
        zero = code.constant(0, code.vector())
        first = [(start + i * tile.width).load() if start else zero for i in range(tile.vectors)]
        self._sums = [[*map(code.variable, first)] for _ in range(tile.rows)]

    def add(
        self,
        rows: Sequence[Pointer],
        weights: Pointer,
        depth: Value,
        prefetchers: Sequence[Prefetcher],
        stride: Any = 1,
    ) -> None:
        """Add the product of `depth` words of each row with a panel of `weights`.

        A row's words lie `stride` apart. Each step also advances the `prefetchers`.
        """
        tile = self._tile
        of_floats = Value.fma_of_pairs if tile.pairs else Value.fma
        multiply_add = Value.fma_of_quads if tile.quads else of_floats
        with self._code.loop(0, depth) as k:
            for prefetcher in prefetchers:
                prefetcher.fetch()
            here = weights + k * tile.columns
            vectors = [(here + i * tile.width).load() for i in range(tile.vectors)]
            for row, sums in zip(rows, self._sums, strict=True):
                factors = self._factors(row.address.at(FLOAT) + k * stride)
                for factor, vector, total in zip(factors, vectors, sums, strict=True):
                    total[0] = multiply_add(factor, vector, total[0])

    def _factors(self, word: Pointer) -> list[Value]:
        """For each vector of a row, the input word that each of its columns is multiplied by."""
        tile = self._tile
        groups = np.arange(tile.columns) // (tile.group_columns or tile.columns)
        repeated = functools.cache(lambda place: word[place].splat())
        factors = []
        for places in (groups * tile.group_words).reshape(tile.vectors, tile.width).tolist():
            first, last = places[0], places[-1]
            if first == last:
                factors.append(repeated(first))
            elif len(set(places)) == 2:
                lanes = [i + (x == last) * tile.width for i, x in enumerate(places)]
                factors.append(repeated(first).shuffled(repeated(last), lanes))
            else:
                mask = self._code.prefix_mask(self._code.constant(last - first + 1))
                words = (word + first).load(mask)
                factors.append(words.shuffled(words, [x - first for x in places]))
        return factors

    def row(self, number: int) -> list[Value]:
        """The vectors of one row's sums."""
        return [total[0] for total in self._sums[number]]

    def store(self, target: Pointer, stride: Any) -> None:
        """Write the tile to `target`, with `stride` floats between its rows."""
        for sums in self._sums:
            for i, total in enumerate(sums):
                (target + i * self._tile.width).store(total[0])
            target += stride
