"""Decodes one image file into an array, upright and at its full bit depth.

Pillow does the decoding. Where it would round 16-bit samples to 8 bits, this module recovers them,
since a radius may be smaller than one 8-bit level.
"""

import contextlib
import io
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.colour import flatten_alpha, is_gray
from jaxdef.data.safe_reading import MAX_SIDE, check_side, naming

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
# How Pillow reports broken chunks and EXIF tags.
_DAMAGED = (SyntaxError, TypeError, struct.error)
# TIFF's tags, and the values of theirs that matter here.
_BITS, _PHOTOMETRIC, _PLANAR, _SAMPLE_FORMAT = 258, 262, 284, 339
_WHITE_IS_ZERO, _SEPARATE_PLANES = 0, 2
_GRAY_MODES = "1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F"
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class Encoded(NamedTuple):
    """An image file's bytes, from inside another file."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name


class Header(NamedTuple):
    """What a file says of its image. The height and width are those before any EXIF rotation."""

    height: int
    width: int
    is_gray: bool
    has_alpha: bool
    has_more_frames: bool


@contextlib.contextmanager
def _opened(photo: Path | Encoded) -> Iterator["ImageFile"]:
    """Open an image lazily, check its size, and turn any failure in the block into `InputError`."""
    from PIL import Image

    with naming(photo, *_DAMAGED):
        try:
            source = photo if isinstance(photo, Path) else io.BytesIO(photo.content)
            file = Image.open(source, formats=_FORMATS)
        except Image.UnidentifiedImageError as error:
            raise InputError(
                "this is not an image in a known format; save it as PNG or JPEG, or remove it"
            ) from error
        # Such an image is past our own limit too. The warning is caught in case it is an error.
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            raise InputError(
                f"the image is past the limit of {MAX_SIDE} pixels a side; shrink it"
            ) from error
        with file:
            check_side(file.height, file.width)
            yield file


def has_image_header(path: Path) -> bool:
    """Whether a file starts as an image in a readable format does, whatever its suffix."""
    from PIL import Image

    try:
        with Image.open(path, formats=_FORMATS):
            return True
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        return True
    except (OSError, ValueError, *_DAMAGED):
        return False


def read_header(photo: Path | Encoded) -> Header:
    """Describe an image without decoding its pixels."""
    with _opened(photo) as file:
        # Ignore the second frame of a camera's JPEG (MPO), which is only a preview.
        has_more_frames = getattr(file, "is_animated", False) and file.format != "MPO"
        is_gray_file = file.mode in _GRAY_MODES or _raw_mode(file) == "LA;16B"
        return Header(
            file.height, file.width, is_gray_file, file.has_transparency_data, has_more_frames
        )


def _raw_mode(file: "ImageFile") -> str:
    """Pillow's name for how the samples are laid out in the file, such as RGB;16B."""
    if not file.tile or file.format not in ("PNG", "TIFF"):
        return ""
    arguments = file.tile[0].args
    return arguments if isinstance(arguments, str) else str(arguments[0])  # type: ignore[index]


def _upright(file: "ImageFile") -> np.ndarray:
    """Decode the image as HWC, rotated as its EXIF tag says."""
    from PIL import ImageOps

    return np.atleast_3d(np.array(ImageOps.exif_transpose(file)))


def _decoded_as(photo: Path | Encoded, raw_mode: str) -> np.ndarray:
    """Decode a PNG or TIFF file as if its samples were laid out as `raw_mode` says."""
    with _opened(photo) as file:
        file.tile = [
            tile._replace(args=raw_mode if file.format == "PNG" else (raw_mode, *tile.args[1:]))  # type: ignore[index]
            for tile in file.tile
        ]
        return _upright(file)


def _deep_colour(photo: Path | Encoded, file: "ImageFile") -> np.ndarray:
    """The samples of a 16-bit PNG or TIFF file that has several channels.

    Pillow keeps only the high byte of each. Decoding again in the other byte order gives the low.
    """
    raw_mode = _raw_mode(file)
    if raw_mode == "LA;16B":  # Its four bytes a pixel can be read as those of 8-bit RGBA.
        return np.ascontiguousarray(_decoded_as(photo, "RGBA")).view(">u2")
    in_planes = getattr(file, "tag_v2", {}).get(_PLANAR) == _SEPARATE_PLANES
    if in_planes or raw_mode[:-1] not in ("RGB;16", "RGBA;16", "RGBX;16"):
        raise InputError(
            "its 16-bit samples are CMYK, premultiplied or in separate planes, and cannot be read "
            "at full depth; save a 16-bit PNG"
        )
    low = _decoded_as(photo, raw_mode[:-1] + _OTHER_BYTE_ORDER[raw_mode[-1]])
    return _upright(file).astype(np.uint16) << 8 | low


def _deep_colour_ppm(file: "ImageFile") -> np.ndarray | None:
    """Decode a colour PPM of over 8 bits, which Pillow would round. None for any other PPM."""
    (tile,) = file.tile
    if file.mode != "RGB" or tile.codec_name == "raw":
        return None
    largest = int(tile.args[-1])  # type: ignore[index]
    if largest < 256:
        return None
    assert file.fp
    file.fp.seek(tile.offset)
    count = file.height * file.width * 3
    if tile.codec_name == "ppm_plain":
        samples = np.array(file.fp.read().split()[:count], np.float32)
    else:
        samples = np.frombuffer(file.fp.read(2 * count), ">u2")
    return (samples.reshape(file.height, file.width, 3) / np.float32(largest)).clip(0, 1)


def _deep_samples(photo: Path | Encoded, file: "ImageFile") -> np.ndarray | None:
    """The samples as float32 in [0, 1] if the file has over 8 bits a sample, and otherwise None."""
    tags = getattr(file, "tag_v2", {})
    if file.mode == "F":
        samples = _upright(file)
        if not 0 <= samples.min() <= samples.max() <= 1:
            raise InputError(
                "its floating pixels lie outside [0, 1], so their range is unknown; scale them to "
                "that, or save a 16-bit PNG"
            )
    elif (file.format, file.mode) == ("PPM", "I"):  # Pillow scales these to 16 bits.
        samples = _upright(file).astype(np.float32) / np.float32(65535)
    elif file.format == "PPM":
        return _deep_colour_ppm(file)
    elif set(tags.get(_SAMPLE_FORMAT, [1])) != {1} or file.mode == "I":
        raise InputError(
            "the pixels are signed or 32 bits deep, so their range is unknown; save an 8-bit or "
            "16-bit PNG"
        )
    elif file.mode.startswith("I;16"):
        samples = _upright(file) / np.float32(2 ** tags.get(_BITS, [16])[0] - 1)
    elif 16 in tags.get(_BITS, ()) or ";16" in _raw_mode(file):
        samples = _deep_colour(photo, file) / np.float32(65535)
    else:
        return None
    # Pillow inverts only 8-bit files.
    return 1 - samples if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else samples


def read_samples(photo: Path | Encoded) -> np.ndarray:
    """The upright first frame. Its channels are gray or RGB, and then alpha if it has any."""
    from PIL import ImageOps

    with _opened(photo) as file:
        samples = _deep_samples(photo, file)
        if samples is not None:
            return samples
        image = ImageOps.exif_transpose(file)
        if image.mode in ("P", "PA"):
            samples = np.array(image.convert("RGBA"))
            # For a gray palette, keep one colour channel and alpha.
            return samples[..., 2:] if is_gray(samples[..., :3]) else samples
        if image.mode in ("LA", "RGBA"):
            return np.array(image)
        return np.atleast_3d(np.array(image.convert("L" if image.mode in ("1", "L") else "RGB")))


def read_image(photo: Path | Encoded) -> np.ndarray:
    """Return the upright image as (height, width, channels), with one channel or three.

    An 8-bit file gives uint8. A deeper one gives float32 in [0, 1], so that no level is lost.
    """
    samples = read_samples(photo)
    return flatten_alpha(samples) if samples.shape[2] in (2, 4) else samples
