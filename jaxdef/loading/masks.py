"""Reads the file that `--mask` names."""

from pathlib import Path

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.image_file import read_samples
from jaxdef.data.npy import DAMAGED, read_array
from jaxdef.data.safe_reading import naming


def _bright_pixels(path: Path) -> np.ndarray:
    """Where a picture is opaque and nearer to white than to black.

    An editor's soft edges and JPEG's ringing leave shades between the two, so they are rounded.
    """
    samples = read_samples(path)
    samples = samples / 255 if samples.dtype == np.uint8 else samples
    has_alpha = samples.shape[2] in (2, 4)
    colours, opacity = (samples[..., :-1], samples[..., -1]) if has_alpha else (samples, 1)
    bright = colours.mean(-1) * opacity > 0.5
    if not bright.any():
        raise InputError(f"{path} has no white pixels; paint the region white, and the rest black")
    return bright


def read_mask(path: Path) -> np.ndarray:
    """The array in an .npy file, or the white pixels of a picture. `Masked` checks the result."""
    if not path.is_file():
        raise InputError(f"the mask {path} is not a file; pass a picture or an .npy file")
    if path.suffix.lower() != ".npy":
        return _bright_pixels(path)
    with naming(path, *DAMAGED):
        return read_array(path.open("rb"), path.stat().st_size, "it")
