"""BaRT's JPEG group: the lossy steps of baseline JPEG, with 4:2:0 chroma."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.defenses.bart.colour import YCBCR
from jaxdef.defenses.bart.dice import Dice
from jaxdef.defenses.bart.planes import mix, separable

# The JPEG standard's example quantisation tables, which are quality 50.
LUMA = [
    [16, 11, 10, 16, 24, 40, 51, 61],
    [12, 12, 14, 19, 26, 58, 60, 55],
    [14, 13, 16, 24, 40, 57, 69, 56],
    [14, 17, 22, 29, 51, 87, 80, 62],
    [18, 22, 37, 56, 68, 109, 103, 77],
    [24, 35, 55, 64, 81, 104, 113, 92],
    [49, 64, 78, 87, 103, 121, 120, 101],
    [72, 92, 95, 98, 112, 100, 103, 99],
]
CHROMA = [
    [17, 18, 24, 47, 99, 99, 99, 99],
    [18, 21, 26, 66, 99, 99, 99, 99],
    [24, 26, 56, 99, 99, 99, 99, 99],
    [47, 66, 99, 99, 99, 99, 99, 99],
    [99, 99, 99, 99, 99, 99, 99, 99],
    [99, 99, 99, 99, 99, 99, 99, 99],
    [99, 99, 99, 99, 99, 99, 99, 99],
    [99, 99, 99, 99, 99, 99, 99, 99],
]


def _block_cosines(size: int) -> np.ndarray:
    """The matrix that takes the orthonormal DCT of each run of eight pixels."""
    frequency, position = np.ogrid[:8, :8]
    basis = np.cos(np.pi * frequency * (position + 0.5) / 8)
    return np.kron(np.eye(size // 8), basis / np.linalg.norm(basis, axis=1, keepdims=True))


def _whole_blocks(size: int) -> np.ndarray:
    """The matrix that extends an axis to a multiple of eight, by repeating its last pixel."""
    return np.eye(size)[np.minimum(np.arange(size + -size % 8), size - 1)]


def _halving(size: int) -> np.ndarray:
    """The matrix that averages pairs of pixels, to subsample the chroma."""
    pairs = np.minimum(np.arange(size + size % 2), size - 1).reshape(-1, 2)
    return np.eye(size)[pairs].mean(1)


def _doubling(size: int) -> np.ndarray:
    """The matrix that interpolates subsampled chroma back to `size`, as libjpeg does."""
    half = np.eye((size + 1) // 2)
    pixel = np.arange(size)
    further = np.clip(pixel // 2 + 2 * (pixel % 2) - 1, 0, len(half) - 1)
    return 0.75 * half[pixel // 2] + 0.25 * half[further]


def _quantise(planes: Array, table: list[list[int]], quality: Array) -> Array:
    """Round the block spectra of planes whose levels are centred on zero."""
    percent = jnp.where(quality < 50, 5000 // quality, 200 - 2 * quality)
    steps = jnp.clip((jnp.array(table) * percent + 50) // 100, 1, 255)
    height, width = planes.shape[1:]
    rows, columns = _whole_blocks(height), _whole_blocks(width)
    down, across = _block_cosines(len(rows)), _block_cosines(len(columns))
    steps = jnp.tile(steps, (len(rows) // 8, len(columns) // 8))
    spectra = separable(down @ rows, planes, across @ columns) / steps
    # Whole levels often give exact ties. The nudge sends them away from zero, as libjpeg does,
    # instead of leaving them to rounding error.
    spectra = jnp.sign(spectra) * jnp.floor(jnp.abs(spectra) + 0.5005) * steps
    return jnp.clip(separable(down.T[:height], spectra, across.T[:width]), -128, 127)


def jpeg(image: Array, quality: Array) -> Array:
    """Compress and decompress an image at a quality from 1 to 100.

    The arithmetic is in floats where libjpeg's is in integers, so results differ from Pillow's by
    under one of 255 levels on average.
    """
    levels = jnp.round(image * 255) - 128
    if len(image) == 1:
        levels = _quantise(levels, LUMA, quality)
    else:
        height, width = image.shape[1:]
        planes = jnp.round(mix(YCBCR, levels))
        chroma = separable(_halving(height), planes[1:], _halving(width))
        # libjpeg rounds halves down and up in alternate columns.
        chroma = jnp.floor(chroma + np.resize([0.375, 0.625], chroma.shape[2]))
        chroma = separable(_doubling(height), _quantise(chroma, CHROMA, quality), _doubling(width))
        planes = jnp.concatenate([_quantise(planes[:1], LUMA, quality), chroma])
        levels = mix(np.linalg.inv(YCBCR), planes)
    return jnp.clip(jnp.round(levels) + 128, 0, 255) / 255


def random_jpeg(dice: Dice, image: Array) -> Array:
    return jpeg(image, dice.integer(55, 95))
