"""Encoded images, in files or in a table's cells, as rows of one shape."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.fitting import Fit
from jaxdef.data.guards import naming
from jaxdef.data.image_file import Encoded, is_gray, read_image, read_size
from jaxdef.data.rows import Rows, in_threads

# The last five cannot be read. They are listed so that they are refused, not skipped in silence.
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"}
SUFFIXES |= {".tif", ".tiff", ".webp", ".jpe", ".heic", ".heif", ".avif", ".jp2", ".jxl"}


class Wanted(NamedTuple):
    """What the user, or a model, asks of the pixels."""

    fit: Fit | None = None
    channels: int | None = None
    lazy: bool = False


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _channels_of(images: Iterable[np.ndarray]) -> int:
    """One if some files are gray and the others were merely saved as RGB. Colour ends the look."""
    gray_file = False
    for image in images:
        if not is_gray(image):
            return 3
        gray_file |= image.shape[2] == 1
    return 1 if gray_file else 3


class Photos(Rows):
    def __init__(
        self,
        source: object,
        count: int,
        fetch: Callable[[int], Path | Encoded],
        wanted: Wanted,
        like: Rows | None = None,
    ) -> None:
        """They take the shape of the first photo, or that of the test split `like`."""
        self._fetch, self._fit, self._channels = fetch, wanted.fit, wanted.channels
        self._in_files = isinstance(fetch(0), Path)
        if like is not None:
            self._first, shape, self._channels = "the test split", like.shape[1:], like.shape[3]
        else:
            decoded = (read_image(fetch(number)) for number in range(count))
            self._channels = wanted.channels or _channels_of(decoded)
            self._first, shape = str(fetch(0)), self._fitted(fetch(0)).shape
        super().__init__(source, (count, *shape))

    def _fitted(self, photo: Path | Encoded) -> np.ndarray:
        image = read_image(photo, self._channels)
        with naming(photo):
            return self._fit(image) if self._fit else image

    def _refuse_size(self, photo: Path | Encoded, height: int, width: int) -> None:
        remedy = "add --crop" if self._fit else "pass --resize and --crop"
        raise InputError(
            f"{photo}: the image is {width}×{height}, but {self._first} is "
            f"{self.shape[2]}×{self.shape[1]}; {remedy} to bring all images to one size"
        )

    def _decoded(self, photo: Path | Encoded) -> np.ndarray:
        if (image := self._fitted(photo)).shape != self.shape[1:]:
            self._refuse_size(photo, *image.shape[:2])
        return image

    def _read(self, numbers: list[int]) -> Iterable[np.ndarray]:
        return in_threads(self._decoded, map(self._fetch, numbers))

    def check(self) -> None:
        for photo in map(self._fetch, self._numbers.tolist() if self._in_files else ()):
            size = read_size(photo)
            if not self._fit and sorted(size) != sorted(self.shape[1:3]):  # EXIF may turn it.
                self._refuse_size(photo, *size)
