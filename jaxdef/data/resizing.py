"""Resizes and crops photos, with the same pixels as torchvision's `Resize` and `CenterCrop`."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Literal, get_args

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.rows import Rows, in_threads
from jaxdef.data.safe_reading import MAX_SIDE, naming

Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"]
Size = int | tuple[int, int]
"""One side, or a height and a width, as in torchvision."""
Fit = Callable[[np.ndarray], np.ndarray]
"""From an HWC image to one of the same type, in the size that is wanted."""

# Resizing the short side of a thinner image would make its long side take gigabytes.
_MAX_ASPECT = 100
_READ_AT_ONCE = 16


def check_aspect(height: int, width: int) -> None:
    if max(height, width) > _MAX_ASPECT * min(height, width):
        raise InputError(f"a {width}×{height} image is too thin to resize; crop it")


def _resized(pixels: np.ndarray, wanted: Size, interpolation: str) -> np.ndarray:
    """Resize to a height and width, or so that the shorter side has the wanted length."""
    from PIL import Image

    height, width, channels = pixels.shape
    if isinstance(wanted, tuple):
        size = wanted[1], wanted[0]
    else:
        check_aspect(height, width)
        longer = int(wanted * max(height, width) / min(height, width))
        size = (wanted, longer) if width <= height else (longer, wanted)
    resample = Image.Resampling[interpolation.upper()]
    if pixels.dtype == np.uint8 and channels == 3:
        return np.asarray(Image.fromarray(pixels).resize(size, resample))
    # Pillow has no mode for several float channels, so resize each channel by itself.
    planes = [Image.fromarray(pixels[..., i]).resize(size, resample) for i in range(channels)]
    resized = np.stack([np.asarray(plane) for plane in planes], -1)
    return resized if pixels.dtype == np.uint8 else resized.clip(0, 1)


def _cropped(pixels: np.ndarray, wanted: Size) -> np.ndarray:
    """Cut out the centre. A smaller image gets a black border."""
    height, width = wanted if isinstance(wanted, tuple) else (wanted, wanted)
    missing = max(height - pixels.shape[0], 0), max(width - pixels.shape[1], 0)
    pixels = np.pad(pixels, [*((x // 2, (x + 1) // 2) for x in missing), (0, 0)])
    top, left = round((pixels.shape[0] - height) / 2), round((pixels.shape[1] - width) / 2)
    # A copy, since a view would keep the whole photo in memory.
    return pixels[top : top + height, left : left + width].copy()


@dataclasses.dataclass(frozen=True)
class ResizeAndCrop:
    """A `Fit` that resizes and then crops. Either step is skipped if its size is None."""

    resize: Size | None
    crop: Size | None
    interpolation: str

    def __post_init__(self) -> None:
        for name, side in (("resize", self.resize), ("crop", self.crop)):
            if side is not None and not 1 <= np.min(side) <= np.max(side) <= MAX_SIDE:
                raise InputError(f"--{name} is {side}; it must be from 1 to {MAX_SIDE}")
        known = get_args(Interpolation)
        if self.interpolation not in known:
            raise InputError(f"--interpolation is {self.interpolation!r}; use {', '.join(known)}")

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        pixels = _resized(pixels, self.resize, self.interpolation) if self.resize else pixels
        return _cropped(pixels, self.crop) if self.crop else pixels


class Fitted(Rows):
    """A lazy view of images, with `fit` applied to each one as it is read."""

    def __init__(self, source: object, pixels: np.ndarray | Rows, fit: Fit) -> None:
        self._pixels, self._fit = pixels, fit
        with naming(source):
            first = fit(pixels[0])
        super().__init__(source, (len(pixels), *first.shape), first.dtype)

    def _read(self, numbers: list[int]) -> Iterable[np.ndarray]:
        starts = range(0, len(numbers), _READ_AT_ONCE)
        groups = (np.asarray(self._pixels[numbers[x : x + _READ_AT_ONCE]]) for x in starts)
        return in_threads(self._fit, itertools.chain.from_iterable(groups), ahead=_READ_AT_ONCE)

    def check(self) -> None:
        if isinstance(self._pixels, Rows):
            self._pixels[self._numbers].check()
