"""BaRT's ten groups of transforms, in the order in which `Barrage` describes them."""

from collections.abc import Callable

from jax import Array

from jaxdef.defenses.bart import (
    blur,
    clahe,
    colour,
    contrast,
    fourier,
    grey,
    jpeg,
    noise,
    nonlocal_means,
    precision,
    rank,
    swirl,
    total_variation,
    wavelet,
    zoom,
)
from jaxdef.defenses.bart.dice import Dice

Sampler = Callable[[Dice, Array], Array]

GROUPS: dict[str, tuple[Sampler, ...]] = {
    "precision": (precision.random_precision,),
    "jpeg": (jpeg.random_jpeg,),
    "swirl": (swirl.random_swirl,),
    "noise": (noise.random_noise,),
    "fourier": (fourier.random_fourier,),
    "zoom": (zoom.random_crop, zoom.random_carve),
    "colour": (colour.random_hsv, colour.random_xyz, colour.random_lab, colour.random_yuv),
    "contrast": (contrast.random_equalise, clahe.random_clahe, contrast.random_stretch),
    "grey": (grey.random_grey, grey.random_partial, grey.random_pair, grey.random_single),
    "denoise": (
        blur.random_blur,
        rank.random_median,
        rank.random_mean,
        rank.random_bilateral,
        total_variation.random_chambolle,
        wavelet.random_shrink,
        nonlocal_means.random_nonlocal_means,
    ),
}


def groups_for(channels: int) -> list[tuple[Sampler, ...]]:
    """The groups for images with so many channels: all ten for colour, and eight for grayscale."""
    omitted = () if channels == 3 else ("colour", "grey")
    return [group for name, group in GROUPS.items() if name not in omitted]
