"""Converts between gray and colour, and removes alpha.

Images here are HWC, as uint8 or as floats in [0, 1].
"""

import numpy as np

from jaxdef.core.images import to_bytes, to_float

# ITU-R 601, as in Pillow and torchvision.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# Colours that differ by less than this in every channel count as one.
_SAME_COLOUR = 0.05
# Strokes show clearly on a background that differs from them by this much in some channel.
_CLEAR_CONTRAST = 0.25


def is_gray(pixels: np.ndarray) -> bool:
    return bool((pixels == pixels[..., :1]).all())


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Repeat gray in three channels, or reduce colour to its luma as Pillow does."""
    from PIL import Image

    if pixels.shape[2] == channels:
        return pixels
    if is_gray(pixels):
        return pixels[..., :1].repeat(channels, axis=2)
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    return (pixels @ _LUMA).clip(0, 1)[..., None]


def describe_conversion(channels: int) -> str:
    """What `with_channels` did to a set of images, to tell the user."""
    if channels == 3:
        return (
            "The images are gray and the model takes colour, so the gray was repeated in three "
            "channels. An attack may change each of them."
        )
    return (
        "The images have three channels and the model takes one, so they were converted to gray, "
        "as torchvision's Grayscale does."
    )


def background_for(samples: np.ndarray) -> np.ndarray | None:
    """The colour to put behind an image that is drawn in its alpha channel, or None if it is not.

    Drawing programs save strokes as one colour of varying opacity, often black on transparent
    black. Dropping alpha would leave such an image blank, or lose its shades. The background is the
    colour of the transparent pixels if the strokes show on that, and otherwise white or black.
    """
    if (samples[..., -1] == samples[0, 0, -1]).all():
        return None
    rows = to_float(samples).reshape(-1, samples.shape[2])
    colour, alpha = rows[:, :-1], rows[:, -1]
    ink, hidden = colour[alpha.argmax()], colour[alpha.argmin()]

    def visible_share_like(reference: np.ndarray) -> float:
        """The share of the pixels that have this colour, weighted by their opacity."""
        return np.average(np.abs(colour - reference).max(1) < _SAME_COLOUR, weights=alpha)

    has_one_colour = visible_share_like(ink) > 0.99
    if has_one_colour and np.abs(ink - hidden).max() >= _CLEAR_CONTRAST:
        return hidden
    strokes_would_vanish = alpha.mean() < 0.5 and visible_share_like(hidden) > 0.5
    if has_one_colour or strokes_would_vanish:
        return np.full_like(hidden, 1 if hidden.mean() < 0.5 else 0)
    return None


def flatten_alpha(samples: np.ndarray) -> np.ndarray:
    """Drop alpha as torchvision does. An image that is drawn in alpha is put on a background."""
    background = background_for(samples)
    if background is None:
        return samples[..., :-1]
    colour, alpha = np.split(to_float(samples), [-1], axis=2)
    flat = (alpha * colour + (1 - alpha) * background).clip(0, 1)
    return to_bytes(flat) if samples.dtype == np.uint8 else flat
