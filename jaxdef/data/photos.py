"""Presents encoded images, from files or from a Parquet column, as a lazy array of one shape."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.colour import background_for, describe_conversion, is_gray, with_channels
from jaxdef.data.image_file import Encoded, read_header, read_image, read_samples
from jaxdef.data.resizing import Fit
from jaxdef.data.rows import Rows, in_threads
from jaxdef.data.safe_reading import naming
from jaxdef.data.text import composed

_SURVEYED_PHOTOS = 16


class PixelOptions(NamedTuple):
    """The form in which the user, or a model, wants the images."""

    fit: Fit | None = None
    """Resizes and crops each image."""
    channels: int | None = None
    """None keeps the data's own."""
    lazy: bool = False
    """Whether large arrays may stay in their files."""


def channels_of(photos: Iterable[Path | Encoded]) -> int:
    """A set's number of channels: 1 if some file is grayscale and none shows colour, or else 3."""
    has_gray_file = False
    for photo in photos:
        if read_header(photo).is_gray:
            has_gray_file = True
            continue
        image = read_image(photo)
        if not is_gray(image):
            return 3
        has_gray_file |= image.shape[2] == 1  # Its palette is gray.
    return 1 if has_gray_file else 3


class Photos(Rows):
    """`count` images, each of which `fetch` finds by its number, decoded when they are read.

    All must have the shape of the first one. For a training split, `like` is the test split, whose
    shape they must have instead.
    """

    def __init__(
        self,
        source: object,
        count: int,
        fetch: Callable[[int], Path | Encoded],
        options: PixelOptions,
        like: Rows | None = None,
    ) -> None:
        self._fetch, self._options = fetch, options
        self._in_files = isinstance(fetch(0), Path)
        if like is None:
            self._channels = options.channels or channels_of(map(fetch, range(count)))
            self._first = str(fetch(0))
            first = self._fitted(fetch(0))
            super().__init__(source, (count, *first.shape), first.dtype)
        else:
            self._first, self._channels = "the test split", like.shape[3]
            super().__init__(source, (count, *like.shape[1:]))

    def _fitted(self, photo: Path | Encoded) -> np.ndarray:
        """Decode a photo, and give it the wanted channels and size."""
        image = read_image(photo)
        with naming(photo):
            if self._channels == 1 and not self._options.channels and not is_gray(image):
                raise InputError("the image is in colour, but the test images are gray; convert it")
            image = with_channels(image, self._channels)
            return self._options.fit(image) if self._options.fit else image

    def _refuse_size(self, photo: Path | Encoded, height: int, width: int) -> None:
        remedy = "add --crop" if self._options.fit else "pass --resize and --crop"
        raise InputError(
            f"{photo}: the image is {width}×{height}, but {self._first} is "
            f"{self.shape[2]}×{self.shape[1]}; {remedy} to bring all images to one size"
        )

    def _decoded(self, photo: Path | Encoded) -> np.ndarray:
        """As `_fitted`, but refuse a photo whose shape differs from the others'."""
        image = self._fitted(photo)
        if image.shape != self.shape[1:]:
            self._refuse_size(photo, *image.shape[:2])
        return image

    def _read(self, numbers: list[int]) -> Iterable[np.ndarray]:
        return in_threads(self._decoded, map(self._fetch, numbers))

    def check(self) -> None:
        """Read each file's header, to refuse a damaged or wrongly sized one before any work."""
        if not self._in_files:  # Reaching the headers in a Parquet file means reading all of it.
            return
        for photo in map(self._fetch, self._numbers.tolist()):
            size = read_header(photo)[:2]
            # Compare the sides in either order, since EXIF may rotate the image.
            if not self._options.fit and sorted(size) != sorted(self.shape[1:3]):
                self._refuse_size(photo, *size)

    def notes(self) -> list[str]:
        """Warnings about conversions that a user may not expect, from a sample of the photos."""
        # Spread the sample over files, but take a Parquet file's first rows, which are quickest.
        step = max(len(self) // _SURVEYED_PHOTOS, 1) if self._in_files else 1
        notes, gray = {}, []
        for photo in map(self._fetch, self._numbers[::step][:_SURVEYED_PHOTOS].tolist()):
            with contextlib.suppress(InputError):  # A damaged file is refused when it is read.
                header, name = read_header(photo), composed(str(photo))
                gray.append(header.is_gray)
                if header.has_more_frames:
                    notes["frames"] = (
                        f"Some files, such as {name}, hold several frames or pages. Only the "
                        "first of each was read."
                    )
                if header.has_alpha and "alpha" not in notes and _is_drawn_in_alpha(photo):
                    notes["alpha"] = (
                        f"In some files, such as {name}, the picture lies in the alpha channel. It "
                        "was put on a plain background, which is white for black strokes."
                    )
        is_converted = all(gray) if self._channels == 3 else not any(gray)
        if self._options.channels and is_converted:
            notes["channels"] = describe_conversion(self._channels)
        return list(notes.values())


def _is_drawn_in_alpha(photo: Path | Encoded) -> bool:
    samples = read_samples(photo)
    return samples.shape[2] in (2, 4) and background_for(samples) is not None
