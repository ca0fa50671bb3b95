"""What a model by name says about its inputs and outputs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.core.images import is_eight_bit, to_bytes, to_float
from jaxdef.data.colour import with_channels
from jaxdef.data.fitting import ResizeAndCrop, Size, check_aspect

if TYPE_CHECKING:
    from PIL.Image import Image


class Card(NamedTuple):
    shape: tuple[int, int, int]
    """Height, width and channels."""
    crop_fraction: float
    """A photo is resized to `shape` over this, and then its centre is cut out."""
    keeps_aspect: bool
    interpolation: str
    class_names: tuple[str, ...]
    resize: Callable[["Image | np.ndarray"], np.ndarray]
    """The library's own resizing and cropping, of an 8-bit photo or of HWC floats in [0, 1]."""

    def fit(self, pixels: np.ndarray) -> np.ndarray:
        """A photo as the model takes it, in [0, 1]. One of the right size keeps every pixel."""
        from PIL import Image

        check_aspect(*pixels.shape[:2])
        pixels = with_channels(pixels, self.shape[2])
        if pixels.shape == self.shape:
            return to_float(pixels)
        if is_eight_bit(pixels):
            resized = self.resize(
                Image.fromarray(to_bytes(pixels.squeeze(2) if self.shape[2] == 1 else pixels))
            )
        else:
            resized = self.resize(pixels)
        return resized.clip(0, 1).astype(np.float32)

    def fit_in_own_type(self, pixels: np.ndarray) -> np.ndarray:
        """As `fit`, but uint8 stays uint8."""
        fitted = self.fit(pixels)
        return to_bytes(fitted) if pixels.dtype == np.uint8 else fitted

    def changed(
        self, resize: int | None, crop: int | None, interpolation: str | None
    ) -> ResizeAndCrop:
        """The model's resizing and cropping, with the user's settings in place of its own."""
        size = self.shape[:2] if crop is None else (crop, crop)
        if resize is None:
            self._check_geometry()
        return ResizeAndCrop(
            self._resized(size) if resize is None else resize,
            size if crop is None else crop,
            interpolation or self.interpolation,
        )

    def _resized(self, crop: tuple[int, int]) -> Size:
        height, width = (int(side / self.crop_fraction) for side in crop)
        return max(height, width) if self.keeps_aspect else (height, width)

    def _check_geometry(self) -> None:
        """Refuse to stand in for a library that shows the model another part of a photo."""
        size = self.shape[:2]
        rows, columns = np.mgrid[0 : 1 : 2j * size[0], 0 : 1 : 3j * size[1]]
        ramps = to_bytes(np.dstack([rows, columns, columns])[..., -self.shape[2] :])
        ours = ResizeAndCrop(self._resized(size), size, self.interpolation)(ramps)
        theirs = self.fit(ramps)
        if theirs.shape != ours.shape or np.abs(theirs - to_float(ours)).mean() > 0.01:
            raise InputError(
                "this model's library prepares photos in a way that --crop or --interpolation "
                "cannot change in part; leave them out, or also pass --resize"
            )


def describe_shape(shape: tuple[int, ...]) -> str:
    height, width, channels = shape
    return f"{width}×{height} images with {channels} channel{'s' * (channels != 1)}"
