"""A published model's card: the size of its inputs, how it prepares photos, and its classes."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.core.images import is_eight_bit, to_bytes, to_float
from jaxdef.data.colour import with_channels
from jaxdef.data.resizing import ResizeAndCrop, Size, check_aspect

if TYPE_CHECKING:
    from PIL.Image import Image


class Card(NamedTuple):
    """What a timm or Hugging Face model declares about its inputs and outputs."""

    shape: tuple[int, int, int]
    """Height, width and channels."""
    crop_fraction: float
    """A photo is resized to `shape` divided by this, and then its centre is cut out."""
    keeps_aspect: bool
    """Whether resizing keeps a photo's aspect ratio, as opposed to squashing it."""
    interpolation: str
    class_names: tuple[str, ...]
    resize: Callable[["Image | np.ndarray"], np.ndarray]
    """The library's own resizing and cropping, of an 8-bit photo or of HWC floats in [0, 1]."""

    @classmethod
    def of(cls, fit: ResizeAndCrop, shape: tuple[int, int, int], names: Sequence[str]) -> Self:
        """The card of a model that takes images of this shape, which `fit` makes of photos."""

        def resize(photo: "Image | np.ndarray") -> np.ndarray:
            return to_float(fit(np.atleast_3d(np.asarray(photo))))

        fraction = min(shape[:2]) / np.min(fit.resize) if fit.resize else 1.0
        keeps_aspect = not isinstance(fit.resize, tuple)
        return cls(shape, float(fraction), keeps_aspect, fit.interpolation, tuple(names), resize)

    @property
    def preprocessing(self) -> list[Any]:
        """How it prepares photos, as JSON values."""
        return [[*self.shape], self.crop_fraction, self.keeps_aspect, self.interpolation]

    def fit(self, pixels: np.ndarray) -> np.ndarray:
        """Prepare a photo for the model, as floats in [0, 1].

        A photo that already has the model's size keeps every pixel, so that a saved adversarial
        example stays one.
        """
        from PIL import Image

        check_aspect(*pixels.shape[:2])
        pixels = with_channels(pixels, self.shape[2])
        if pixels.shape == self.shape:
            return to_float(pixels)
        if is_eight_bit(pixels):
            for_pillow = pixels.squeeze(2) if self.shape[2] == 1 else pixels
            resized = self.resize(Image.fromarray(to_bytes(for_pillow)))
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
        """The size to resize to before cutting out `crop`."""
        height, width = (int(side / self.crop_fraction) for side in crop)
        return max(height, width) if self.keeps_aspect else (height, width)

    def _check_geometry(self) -> None:
        """Refuse if `ResizeAndCrop` would show the model another part of a photo than `fit`.

        The two are compared on an image whose pixels encode their own positions.
        """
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
    noun = "channel" if channels == 1 else "channels"
    return f"{width}×{height} images with {channels} {noun}"
