"""Which input pixels each output pixel of a convolution or a pool reads."""

import itertools
import math
from typing import NamedTuple

import numpy as np

# Arrays with no more channels than this fill too little of a vector.
THIN = 4


class Axis(NamedTuple):
    """A window's course along the height or the width."""

    size: int
    """Of the input."""
    taps: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    spacing: int = 1
    """Between the input's pixels. A strided layer's gradient has its stride here."""
    dilation: int = 1

    @property
    def outputs(self) -> int:
        reach = (self.size - 1) * self.spacing + sum(self.padding) - (self.taps - 1) * self.dilation
        return max(reach // self.stride + 1, 0)

    def reads(self) -> np.ndarray:
        """(outputs, taps) the input's index, or −1 for padding."""
        place = np.add.outer(
            np.arange(self.outputs) * self.stride, np.arange(self.taps) * self.dilation
        )
        index, between = np.divmod(place - self.padding[0], self.spacing)
        return np.where((between == 0) & (index >= 0) & (index < self.size), index, -1)

    def phases(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Groups of outputs, each with the only taps that meet a pixel."""
        reads = self.reads()
        groups = (np.arange(i, len(reads), self.spacing) for i in range(self.spacing))
        return [(x, np.flatnonzero((reads[x] >= 0).any(0))) for x in groups if len(x)]

    def transposed(self) -> "Axis":
        """The window of the gradient, whose taps are these in reverse."""
        reach = (self.taps - 1) * self.dilation
        before = reach - self.padding[0]
        after = self.size - 1 + reach - (self.outputs - 1) * self.stride - before
        return Axis(self.outputs, self.taps, 1, (before, after), self.stride, self.dilation)


class Phase(NamedTuple):
    taps: np.ndarray
    """Numbered row by row."""
    rows: tuple[np.ndarray, np.ndarray]
    columns: tuple[np.ndarray, np.ndarray]
    pixels: int


class Window(NamedTuple):
    images: int
    down: Axis
    across: Axis

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.images, self.down.outputs, self.across.outputs

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    def phases(self) -> list[Phase]:
        found = []
        for rows, columns in itertools.product(self.down.phases(), self.across.phases()):
            taps = np.add.outer(rows[1] * self.across.taps, columns[1]).ravel()
            found.append(Phase(taps, rows, columns, self.images * len(rows[0]) * len(columns[0])))
        return found

    def _reads(self, phase: Phase) -> np.ndarray:
        """(pixels, 1 + taps) each output pixel's number, and then those that it reads."""
        (rows, row_taps), (columns, column_taps) = phase.rows, phase.columns
        own = pixel_numbers(self.output_shape, rows[:, None], columns[:, None])
        read = pixel_numbers(
            (self.images, self.down.size, self.across.size),
            self.down.reads()[np.ix_(rows, row_taps)],
            self.across.reads()[np.ix_(columns, column_taps)],
        )
        return np.concatenate([own, read], 1)

    def reads(self) -> np.ndarray:
        """`_reads` of every output pixel and every tap, flat."""
        rows, columns = (
            (np.arange(x.outputs), np.arange(x.taps)) for x in (self.down, self.across)
        )
        whole = Phase(np.arange(self.taps), rows, columns, math.prod(self.output_shape))
        return self._reads(whole).ravel()

    def tiled_reads(self, rows: int) -> np.ndarray:
        """Each phase in tiles of `rows` output pixels: their numbers, then each tap's pixels."""
        parts = []
        for phase in self.phases():
            edges = (0, -phase.pixels % rows), (0, 0)
            reads = np.pad(self._reads(phase), edges, constant_values=-1)
            parts.append(reads.reshape(-1, rows, reads.shape[1]).swapaxes(1, 2).ravel())
        return np.concatenate(parts)


def has_thin_inputs(window: Window, channels: int) -> bool:
    """Whether a row of the window can be read as one tap; see `thin.merge_thin_inputs`."""
    across = window.across
    plain = (across.spacing, across.dilation) == (1, 1) and min(across.padding) >= 0
    return channels <= THIN and across.taps > 1 and plain


def pixel_numbers(shape: tuple[int, int, int], rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """For places of several rows by places of several columns, in each image; −1 stays −1."""
    images, height, width = shape
    row, column = np.int32(rows)[:, None, :, None], np.int32(columns)[None, :, None, :]  # type: ignore[index]
    first = np.arange(images, dtype=np.int32).reshape(-1, 1, 1, 1, 1) * (height * width)
    numbers = np.where((row < 0) | (column < 0), -1, first + (row * width + column))
    return numbers.reshape(images * len(rows) * len(columns), rows.shape[1] * columns.shape[1])
