"""One image file as an array."""

import contextlib
import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.guards import MAX_SIDE, check_side, naming

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
# How Pillow reports broken chunks and EXIF tags.
_DAMAGED = (SyntaxError, TypeError, struct.error)
# TIFF's tags, and the value that means WhiteIsZero.
_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT, _WHITE_IS_ZERO = 258, 262, 339, 0


class Encoded(NamedTuple):
    """An image file's bytes, from inside another file."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name


@contextlib.contextmanager
def _opened(photo: Path | Encoded) -> Iterator["ImageFile"]:
    from PIL import Image

    with naming(photo, *_DAMAGED):
        try:
            source = photo if isinstance(photo, Path) else io.BytesIO(photo.content)
            file = Image.open(source, formats=_FORMATS)
        except Image.UnidentifiedImageError as error:
            raise InputError(
                "this is not an image in a known format; save it as PNG or JPEG, or remove it"
            ) from error
        # Our own limit is lower than the one that Pillow warns of, which may be made an error.
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            raise InputError(
                f"the image is past the limit of {MAX_SIDE} pixels a side; shrink it"
            ) from error
        with file:
            check_side(file.height, file.width)
            yield file


def read_size(photo: Path | Encoded) -> tuple[int, int]:
    """The height and width in its header, before any EXIF rotation."""
    with _opened(photo) as file:
        return file.height, file.width


def _depth(file: "ImageFile") -> tuple[int, bool] | None:
    """The bits of a deep gray image, and whether zero is white. Pillow leaves both to us."""
    tags = getattr(file, "tag_v2", {})
    if set(tags.get(_SAMPLE_FORMAT, [1])) != {1} or file.mode in ("I", "F"):
        if (file.format, file.mode) == ("PPM", "I"):  # Pillow scales these to 16 bits.
            return 16, False
        raise InputError(
            "the pixels are signed, floating or 32 bits deep, so their range is unknown; save an "
            "8-bit or 16-bit PNG"
        )
    if not file.mode.startswith("I;16"):
        return None
    return tags.get(_BITS, [16])[0], tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO


def read_image(photo: Path | Encoded, channels: int | None = None) -> np.ndarray:
    """Return the upright image as uint8 (height, width, channels), without its alpha channel.

    By default a grayscale file gives one channel and any other three. `channels` converts
    between the two where nothing is lost.
    """
    from PIL import ImageOps

    with _opened(photo) as file:
        depth, image = _depth(file), ImageOps.exif_transpose(file)
        if depth:  # Pillow's own conversion clips at 255 instead of scaling.
            pixels = (np.asarray(image) >> (depth[0] - 8)).astype(np.uint8)[..., None]
            pixels = 255 - pixels if depth[1] else pixels
        elif image.mode in ("1", "L", "LA"):
            pixels = np.array(image.convert("L"))[..., None]
        elif image.mode in ("P", "PA"):
            pixels = np.array(image.convert("RGBA"))[..., :3]
            pixels = pixels[..., :1] if is_gray(pixels) else pixels
        else:
            pixels = np.array(image.convert("RGB"))
        if channels == 1 and not is_gray(pixels):
            raise InputError("the image is in colour, but grayscale is needed; convert it")
        if channels is None or channels == pixels.shape[2]:
            return pixels
        return pixels[..., :1].repeat(channels, axis=2)


def is_gray(pixels: np.ndarray) -> bool:
    return bool((pixels == pixels[..., :1]).all())
