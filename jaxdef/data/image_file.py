"""One image file as an array."""

import struct
import warnings
from pathlib import Path

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.guards import MAX_SIDE, check_side, naming

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
# How Pillow reports broken chunks and EXIF tags.
_DAMAGED = (SyntaxError, TypeError, struct.error)


def read_image(path: Path, channels: int | None = None) -> np.ndarray:
    """Return the upright image as uint8 (height, width, channels), without its alpha channel.

    By default a grayscale file gives one channel and any other three. `channels` converts
    between the two where nothing is lost.
    """
    from PIL import Image, ImageOps

    with naming(path, *_DAMAGED), warnings.catch_warnings():
        # Our own limit is lower than the one that Pillow warns of.
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        try:
            file = Image.open(path, formats=_FORMATS)
        except Image.UnidentifiedImageError as error:
            raise InputError(
                "this is not an image in a known format; save it as PNG or JPEG, or remove it"
            ) from error
        except Image.DecompressionBombError as error:
            raise InputError(
                f"the image is past the limit of {MAX_SIDE} pixels a side; shrink it"
            ) from error
        with file:
            check_side(file.height, file.width)
            image = ImageOps.exif_transpose(file)
        if image.mode in ("I", "F"):
            raise InputError("the range of these pixels is unknown; save an 8-bit or 16-bit PNG")
        if image.mode.startswith("I;16"):
            # Pillow's own conversion clips at 255 instead of scaling.
            pixels = (np.asarray(image) >> 8).astype(np.uint8)[..., None]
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
