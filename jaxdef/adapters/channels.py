"""Decides whether a model gets gray images or colour ones, and converts the data to suit it."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxdef.adapters.access import count_classes, counts_queries
from jaxdef.adapters.hosted import hosted_parts, raising_host_errors
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.images import to_float
from jaxdef.data.dataset import Dataset
from jaxdef.data.load import in_channels


def _takes(defense: Defense, shape: tuple[int, ...]) -> bool:
    """Whether the defense can be traced on images of this shape."""
    try:
        count_classes(defense, shape)
    except InputError:
        return False
    return True


def channels_taken(defense: Defense, shape: tuple[int, ...]) -> int:
    """The number of channels to give the model: that of `shape`, unless only the other works."""
    height, width, own = shape
    other = 3 if own == 1 else 1
    if own in (1, 3) and not _takes(defense, shape) and _takes(defense, (height, width, other)):
        return other
    return own


def _broadcasts_gray(defense: Defense, gray: np.ndarray) -> bool:
    """Whether it is a colour model that accepts gray only by broadcasting, as in `x - mean`.

    Such a model gives the same scores for a gray image and for that image repeated in three
    channels, yet its scores change when the channels of a colour image are permuted.
    """
    size = gray.shape[:2]
    if counts_queries(defense) or not all(_takes(defense, (*size, x)) for x in (1, 3)):
        return False

    def scores(image: np.ndarray) -> np.ndarray:
        with raising_host_errors(hosted_parts(defense)):
            return np.asarray(defense(jax.random.key(0), jnp.asarray(image[None])).scores)

    def agree(first: np.ndarray, second: np.ndarray) -> bool:
        return first.shape == second.shape and np.abs(first - second).max() <= 1e-3 * np.ptp(first)

    if not agree(scores(gray), scores(gray.repeat(3, axis=2))):
        return False
    tinted = np.concatenate([gray, 1 - gray, gray[::-1]], axis=2)
    return not agree(scores(tinted), scores(np.roll(tinted, 1, axis=2)))


def with_models_channels(data: Dataset, defense: Defense) -> Dataset:
    """The data in gray or in colour, as the model takes them, with a note if that changed them.

    A model that broadcasts gray files gets them repeated, as torchvision's `ImageFolder` gives
    them. On one channel, an attack would have less freedom than in that pipeline.
    """
    channels = channels_taken(defense, data.image_shape)
    are_gray_files = data.image_shape[2] == 1 and data.test.files is not None
    if are_gray_files and _broadcasts_gray(defense, to_float(data.test.pixels[0])):
        channels = 3
    return in_channels(data, channels)
