"""What a model by name says about its inputs and outputs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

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
        height, width = self.shape[:2] if crop is None else (crop, crop)
        scaled = int(height / self.crop_fraction), int(width / self.crop_fraction)
        own: Size = max(scaled) if self.keeps_aspect else scaled
        return ResizeAndCrop(
            own if resize is None else resize,
            (height, width) if crop is None else crop,
            interpolation or self.interpolation,
        )


def describe_shape(shape: tuple[int, ...]) -> str:
    height, width, channels = shape
    return f"{width}×{height} images with {channels} channel{'s' * (channels != 1)}"
