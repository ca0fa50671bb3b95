"""The geometry of convolutions and pools: which input pixels each output pixel reads.

A tap is one position in the window, so a 3×3 convolution has nine. Pixels are numbered row by row
through the whole batch, and −1 stands for padding. The kernels find their inputs through index
tables of these numbers, and so need no code of their own for strides, padding or dilation.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

# Arrays with at most this many channels, such as images, fill too little of a vector register.
FEW_CHANNELS = 4


class Axis(NamedTuple):
    """How a window moves along the height or the width."""

    size: int
    """The length of the input."""
    taps: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    spacing: int = 1
    """The input's dilation. A strided layer's gradient has that layer's stride here."""
    dilation: int = 1
    """The distance between taps."""

    @property
    def outputs(self) -> int:
        """The length of the result along this axis."""
        reach = (self.size - 1) * self.spacing + sum(self.padding) - (self.taps - 1) * self.dilation
        return max(reach // self.stride + 1, 0)

    def reads(self) -> np.ndarray:
        """An (outputs, taps) array of the input index that each tap reads, or −1 for padding."""
        place = np.add.outer(
            np.arange(self.outputs) * self.stride, np.arange(self.taps) * self.dilation
        )
        index, between = np.divmod(place - self.padding[0], self.spacing)
        return np.where((between == 0) & (index >= 0) & (index < self.size), index, -1)

    def phases(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The outputs in groups, each with the taps that meet a real pixel for some output in it.

        With a `spacing` of s, every s-th output uses the same taps, and the other taps meet only
        the zeros between pixels. With no spacing there is one group.
        """
        reads = self.reads()
        groups = (np.arange(i, len(reads), self.spacing) for i in range(self.spacing))
        return [(x, np.flatnonzero((reads[x] >= 0).any(0))) for x in groups if len(x)]

    def transposed(self) -> "Axis":
        """The axis of the layer's input gradient, whose taps are these in reverse order."""
        reach = (self.taps - 1) * self.dilation
        before = reach - self.padding[0]
        after = self.size - 1 + reach - (self.outputs - 1) * self.stride - before
        return Axis(self.outputs, self.taps, 1, (before, after), self.stride, self.dilation)


class Phase(NamedTuple):
    """Output pixels that use the same taps: one of `Axis.phases` for each of the two axes."""

    taps: np.ndarray
    """The numbers of its taps, counted row by row through the window."""
    rows: tuple[np.ndarray, np.ndarray]
    """Its output rows, and its taps along the height."""
    columns: tuple[np.ndarray, np.ndarray]
    """Its output columns, and its taps along the width."""
    pixels: int
    """How many output pixels it has, over all images."""


class Window(NamedTuple):
    """How a window moves over a batch of NHWC maps."""

    images: int
    down: Axis
    across: Axis

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return self.down, self.across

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
        """A (pixels, 1 + taps) array: each output pixel's number, then those that it reads."""
        (rows, row_taps), (columns, column_taps) = phase.rows, phase.columns
        own = pixel_numbers(self.output_shape, rows[:, None], columns[:, None])
        read = pixel_numbers(
            (self.images, self.down.size, self.across.size),
            self.down.reads()[np.ix_(rows, row_taps)],
            self.across.reads()[np.ix_(columns, column_taps)],
        )
        return np.concatenate([own, read], 1)

    def reads(self) -> np.ndarray:
        """A flat index table: each output pixel's number, then the pixel under each tap."""
        rows, columns = ((np.arange(x.outputs), np.arange(x.taps)) for x in self.axes)
        whole = Phase(np.arange(self.taps), rows, columns, math.prod(self.output_shape))
        return self._reads(whole).ravel()

    def tiled_reads(self, rows: int) -> np.ndarray:
        """A flat index table with each phase cut into tiles of `rows` output pixels.

        A tile lists its output pixels, and then for each tap the `rows` pixels that it reads.
        """
        parts = []
        for phase in self.phases():
            edges = (0, -phase.pixels % rows), (0, 0)
            reads = np.pad(self._reads(phase), edges, constant_values=-1)
            parts.append(reads.reshape(-1, rows, reads.shape[1]).swapaxes(1, 2).ravel())
        return np.concatenate(parts)


def can_merge_row_taps(window: Window, channels: int) -> bool:
    """Whether to read each row of the window as one tap; see `few_channels.merge_row_taps`."""
    across = window.across
    plain = (across.spacing, across.dilation) == (1, 1) and min(across.padding) >= 0
    return channels <= FEW_CHANNELS and across.taps > 1 and plain


def pixel_numbers(shape: tuple[int, int, int], rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The numbers of the pixels in a grid of patches, for each image of a batch of `shape`.

    Each line of `rows` lists the rows of one patch, and each line of `columns` its columns. The
    result has a line for each image and patch. A row or column of −1 gives −1.
    """
    images, height, width = shape
    row = rows.astype(np.int32)[:, None, :, None]
    column = columns.astype(np.int32)[None, :, None, :]
    first = np.arange(images, dtype=np.int32).reshape(-1, 1, 1, 1, 1) * (height * width)
    numbers = np.where((row < 0) | (column < 0), -1, first + (row * width + column))
    return numbers.reshape(images * len(rows) * len(columns), rows.shape[1] * columns.shape[1])
