"""JPEG compression, as Pillow does it by default: once by Pillow, and once in JAX with a gradient.

Baseline JPEG turns RGB into luma and chroma, halves the chroma's resolution (4:2:0), and rounds the
cosine transform of each 8×8 block to multiples of a table of steps. Decoding reverses the rest. The
JAX version does this in the fixed-point arithmetic of libjpeg-turbo, which Pillow uses, and so
gives the same pixels. A search through it sees just what the judge will see.

Its stages take integers, which they round as the library does, or floats, which they do not round.
On floats they are linear, and give the derivative. The rounding of the spectra gets a smoothed
slope, after Shin and Song, "JPEG-resistant Adversarial Images", 2017, who use a cubic. The identity
in its place would spend most of the radius on changes that are rounded away.
"""

import io
import re
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.errors import InputError
from jaxdef.core.images import to_bytes
from jaxdef.core.pytree import Pytree

# The JPEG standard's example quantisation tables, which are quality 50.
_LUMA = [
    [16, 11, 10, 16, 24, 40, 51, 61],
    [12, 12, 14, 19, 26, 58, 60, 55],
    [14, 13, 16, 24, 40, 57, 69, 56],
    [14, 17, 22, 29, 51, 87, 80, 62],
    [18, 22, 37, 56, 68, 109, 103, 77],
    [24, 35, 55, 64, 81, 104, 113, 92],
    [49, 64, 78, 87, 103, 121, 120, 101],
    [72, 92, 95, 98, 112, 100, 103, 99],
]
_CHROMA = [
    [17, 18, 24, 47, 99, 99, 99, 99],
    [18, 21, 26, 66, 99, 99, 99, 99],
    [24, 26, 56, 99, 99, 99, 99, 99],
    [47, 66, 99, 99, 99, 99, 99, 99],
    [99, 99, 99, 99, 99, 99, 99, 99],
    [99, 99, 99, 99, 99, 99, 99, 99],
    [99, 99, 99, 99, 99, 99, 99, 99],
    [99, 99, 99, 99, 99, 99, 99, 99],
]
# The 8-point cosine transform, times 2¹³·√8, with the rounding errors of the library's algorithm.
_COSINES = np.array(
    [
        [8192, 8192, 8192, 8192, 8192, 8192, 8192, 8192],
        [11363, 9633, 6437, 2260, -2260, -6437, -9633, -11363],
        [10703, 4433, -4433, -10703, -10703, -4433, 4433, 10703],
        [9633, -2259, -11362, -6436, 6436, 11362, 2259, -9633],
        [8192, -8192, -8192, 8192, 8192, -8192, -8192, 8192],
        [6437, -11362, 2261, 9633, -9633, -2261, 11362, -6437],
        [4433, -10704, 10704, -4433, -4433, 10704, -10704, 4433],
        [2260, -6436, 9633, -11363, 11363, -9633, 6436, -2260],
    ]
)
# The changes of colour space, times 2¹⁶.
_FROM_RGB = [19595, 38470, 7471], [-11059, -21709, 32768], [32768, -27439, -5329]
_TO_RGB = [65536, 0, 91881], [65536, -22554, -46802], [65536, 116130, 0]
# For its slope, quantisation is blurred over this many levels plus this share of a step.
_BLUR_LEVELS, _BLUR_SHARE = 1.0, 0.05


def _is_whole(values: Array) -> bool:
    return jnp.issubdtype(values.dtype, jnp.integer)


def _shifted(values: Array, bits: int, halves_down: Any = False) -> Array:
    """Divide by 2 ** `bits`. Integers are rounded, with halves going up unless `halves_down`."""
    if not _is_whole(values):
        return values / 2**bits
    return (values + (2 ** (bits - 1) - np.int32(halves_down))) >> bits


def _clipped(levels: Array) -> Array:
    return jnp.clip(levels, -128, 127) if _is_whole(levels) else levels


def _mixed(weights: list[int], planes: Any, halves_down: bool = False) -> Array:
    first, second, third = (x * plane for x, plane in zip(weights, planes, strict=True))
    return _shifted(first + second + third, 16, halves_down)


def _extended(plane: Array, rows: int, columns: int) -> Array:
    """Repeat the last row and column until the sides are multiples of these numbers."""
    height, width = plane.shape
    return jnp.pad(plane, [(0, -height % rows), (0, -width % columns)], "edge")


def _halved(plane: Array) -> Array:
    """The mean of each 2×2 square."""
    plane = _extended(plane, 2, 16)
    sums = plane.reshape(len(plane) // 2, 2, -1, 2).sum((1, 3), dtype=plane.dtype)
    return _shifted(sums, 2, halves_down=np.arange(sums.shape[1]) % 2 == 0)


def _doubled(plane: Array, height: int, width: int) -> Array:
    """Interpolate a halved plane back to this size. The library only repeats a very narrow one."""

    def twice_the_rows(rows: Array) -> Array:
        above = jnp.concatenate([rows[:1], rows[:-1]])
        below = jnp.concatenate([rows[1:], rows[-1:]])
        pairs = [3 * rows + above, 3 * rows + below] if width > 4 else [4 * rows] * 2
        return jnp.stack(pairs, 1).reshape(2 * len(rows), -1)

    plane = plane[: (height + 1) // 2, : (width + 1) // 2]
    sums = twice_the_rows(twice_the_rows(plane.T).T)[:height, :width]
    return _shifted(sums, 4, halves_down=np.arange(width) % 2 == 1)


def _spectra(plane: Array) -> Array:
    """Eight times the transform of each block, as (8, 8, rows of blocks, columns of blocks)."""
    plane, cosines = _extended(plane, 8, 8), _COSINES.astype(plane.dtype)
    blocks = plane.reshape(len(plane) // 8, 8, -1, 8)
    across = _shifted(jnp.einsum("vx,rycx->vyrc", cosines, blocks), 11)
    return _shifted(jnp.einsum("uy,vyrc->uvrc", cosines, across), 15)


def _plane(spectra: Array) -> Array:
    """The inverse of `_spectra`, but for its factor of eight and its padding."""
    cosines = _COSINES.astype(spectra.dtype)
    down = _shifted(jnp.einsum("uy,uvrc->yvrc", cosines, spectra), 11)
    blocks = _shifted(jnp.einsum("vx,yvrc->rycx", cosines, down), 18)
    return _clipped(blocks.reshape(8 * len(blocks), -1))


def _encoded(levels: Array) -> list[Array]:
    """The spectra of an image's luma and of any chroma. Its levels are centred on zero."""
    planes = list(jnp.moveaxis(levels, -1, 0))
    if len(planes) == 3:
        chroma = (_halved(_mixed(x, planes, halves_down=True)) for x in _FROM_RGB[1:])
        planes = [_mixed(_FROM_RGB[0], planes), *chroma]
    return [*map(_spectra, planes)]


def _decoded(spectra: list[Array], height: int, width: int) -> Array:
    luma, *chroma = map(_plane, spectra)
    planes = [luma[:height, :width], *(_doubled(x, height, width) for x in chroma)]
    if chroma:
        planes = [_clipped(_mixed(x, planes)) for x in _TO_RGB]
    return jnp.stack(planes, -1)


def _steps(quality: Array) -> list[Array]:
    """The quantisation table of each plane, shaped to broadcast over its spectra."""
    percent = jnp.where(quality < 50, 5000 // quality, 200 - 2 * quality)
    tables = np.array([_LUMA, _CHROMA, _CHROMA], np.int32)[..., None, None]
    return list(jnp.clip((tables * percent + 50) // 100, 1, 255).astype(jnp.int32))


def _quantised(spectra: Array, steps: Array) -> Array:
    """An eighth of `spectra`, at the nearest multiple of `steps`. Halves go away from zero."""
    # Floats divide faster. The added half keeps their rounding errors from deciding a tie.
    counts = ((jnp.abs(spectra) + 4 * steps + 0.5) / (8 * steps)).astype(jnp.int32)
    return jnp.sign(spectra) * counts * steps


def _slopes(spectra: Array, steps: Array, first_step: Array) -> Array:
    """The slope of `_quantised` once it is blurred, which peaks where a value is about to jump.

    The blur is Cauchy's, so the slope is a Poisson kernel, and is nowhere zero. Coarse steps count
    for less than the luma's `first_step`, since they take more of the radius to cross.
    """
    sharpness = jnp.exp(-2 * np.pi * (_BLUR_LEVELS / steps + _BLUR_SHARE))
    wave = jnp.cos(2 * np.pi * spectra / (8 * steps))
    kernel = (1 - sharpness**2) / (1 + 2 * sharpness * wave + sharpness**2)
    return kernel * jnp.sqrt(first_step / steps) / 8


def _levels(image: Array) -> Array:
    return jnp.round(jnp.clip(image, 0, 1) * 255).astype(jnp.int32) - 128


@jax.custom_jvp
def _round_trip(image: Array, quality: Array) -> Array:
    spectra = [*map(_quantised, _encoded(_levels(image)), _steps(quality))]
    return (_decoded(spectra, *image.shape[:2]) + 128).astype(image.dtype) / 255


@_round_trip.defjvp
def _derivative(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    image, quality = primals
    steps = _steps(quality)
    slopes = map(partial(_slopes, first_step=steps[0][0, 0]), _encoded(_levels(image)), steps)
    changes = [*map(jnp.multiply, slopes, _encoded(tangents[0]))]
    return _round_trip(image, quality), _decoded(changes, *image.shape[:2])


class Jpeg(Pytree):
    """Saving an image as a JPEG file of a `quality` from 1 to 100, and opening it again."""

    quality: Any

    def __call__(self, image: Array) -> Array:
        """One image of (height, width, channels), differentiably."""
        return _round_trip(image, jnp.asarray(self.quality))

    def with_pillow(self, images: np.ndarray) -> np.ndarray:
        """Checked images, rounded to 8 bits and passed through the real codec, as uint8."""
        from PIL import Image

        decoded = np.empty(images.shape, np.uint8)
        for row, image in enumerate(images):
            file, pixels = io.BytesIO(), to_bytes(image)
            pixels = pixels[..., 0] if pixels.shape[-1] == 1 else pixels
            Image.fromarray(pixels).save(file, "JPEG", quality=self.quality)
            decoded[row] = np.asarray(Image.open(file, formats=["JPEG"])).reshape(image.shape)
        return decoded


def check_channels(image_shape: tuple[int, ...]) -> None:
    if image_shape[-1] not in (1, 3):
        raise InputError(
            f"survive needs gray or RGB images with their channels last, and these have shape "
            f"{image_shape}"
        )


def parse_codec(text: str) -> Jpeg:
    """The codec that a value of `survive` names, such as `jpeg:75`."""
    found = re.fullmatch(r"jpe?g:([0-9]{1,3})", text.lower()) if isinstance(text, str) else None
    if not (found and 1 <= int(found[1]) <= 100):
        raise InputError(
            f"survive is {text!r}; write jpeg:QUALITY with a whole quality from 1 to 100, such as "
            "jpeg:75. For PNG and other lossless files, use eight_bit (--eight-bit)"
        )
    return Jpeg(int(found[1]))
