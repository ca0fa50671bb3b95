"""Checking and converting users' images and labels, on the host.

Inside the library, images are float32 NHWC in [0, 1] and labels are int32 class numbers. A
*checked* array is one that `check_images` has accepted; it may still be uint8, to save memory.
"""

import numpy as np
from numpy.typing import ArrayLike

from jaxdef.core.errors import InputError


def check_images(images: ArrayLike) -> np.ndarray:
    """Return `images` as a uint8 or floating NHWC array, without copying them."""
    array = np.asarray(images)
    if array.ndim != 4:
        raise InputError(
            f"images have shape {array.shape}; pass a batch of (count, height, width, channels)"
        )
    if array.size == 0:
        raise InputError(f"there are no images (shape {array.shape}); pass at least one")
    if array.dtype == np.uint8:
        return array
    if array.dtype == np.uint16:
        raise InputError(
            "images have type uint16, and a 16-bit array does not say which value is white; divide "
            "them by that value, such as 65535, and pass floats in [0, 1]"
        )
    if array.dtype.kind != "f":
        raise InputError(f"images have type {array.dtype}; pass uint8, or floats in [0, 1]")
    low, high = array.min(), array.max()
    if np.isnan(low):
        raise InputError("images contain NaN pixels; remove or repair those images")
    if low < 0 or high > 1:
        raise InputError(
            f"pixels range from {low:.4g} to {high:.4g}; scale them to [0, 1] and leave any "
            "normalisation to the model"
        )
    return array


def looks_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether a batch's shape suggests NCHW, where NHWC is needed."""
    return shape[1] in (1, 3) and min(shape[2:]) > 4


def to_float(images: np.ndarray) -> np.ndarray:
    """Convert checked images to float32 in [0, 1]."""
    if images.dtype == np.uint8:
        return images / np.float32(255)
    return images.astype(np.float32, copy=False)


def to_bytes(images: np.ndarray) -> np.ndarray:
    """Round checked images to 8 bits."""
    return images if images.dtype == np.uint8 else np.round(images * 255).astype(np.uint8)


def is_eight_bit(images: np.ndarray) -> bool:
    """Whether rounding checked images to 8 bits loses nothing."""
    if images.dtype == np.uint8:
        return True
    return all(np.abs(image * 255 - np.round(image * 255)).max() <= 1e-3 for image in images)


def _is_narrow(images: np.ndarray) -> bool:
    """Whether images finer than 8 bits would be left with under 64 levels by rounding."""
    return np.ptp(images) < 0.25 and not is_eight_bit(images)


def for_display(images: np.ndarray, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both arrays in 8 bits. Images with a narrow range, such as CT scans, are stretched."""
    if _is_narrow(images):
        low, high = min(images.min(), examples.min()), max(images.max(), examples.max())
        if high > low:
            images, examples = (images - low) / (high - low), (examples - low) / (high - low)
    return to_bytes(images), to_bytes(examples)


def check_survives_rounding(images: np.ndarray, user: str) -> None:
    """Refuse images that `user`, which works in 8 bits, would reduce to a few levels."""
    if _is_narrow(images):
        raise InputError(
            f"{user} works in 8 bits, and at that depth these images, which range from "
            f"{images.min():.4g} to {images.max():.4g}, would lose their detail; stretch them to "
            "[0, 1], or use jaxdef guard, which keeps their depth"
        )


def check_labels(labels: ArrayLike, count: int, classes: int, name: str = "labels") -> np.ndarray:
    """Return one int32 class number for each of `count` images."""
    array = np.asarray(labels)
    if array.shape != (count,) or array.dtype.kind not in "iu":
        raise InputError(
            f"{name} are {array.dtype} of shape {array.shape}; pass {count} integers, one an image"
        )
    if array.min() < 0 or array.max() >= classes:
        raise InputError(
            f"{name} range from {array.min()} to {array.max()}, but the model's classes are "
            f"0 to {classes - 1}; use data and a model with the same classes"
        )
    return array.astype(np.int32)
