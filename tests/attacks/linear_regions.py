"""A two-class linear model, on which the best change within any set of pixels has a closed form."""

import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jaxdef

SHAPE, COUNT = (6, 7, 2), 16
NORMAL = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
IMAGES = (np.random.default_rng(1).integers(64, 192, (COUNT, *SHAPE)) / 255).astype(np.float32)
LABELS = np.zeros(COUNT, int)
# Scattered, and a quarter of the image.
MASK = np.random.default_rng(2).permutation(42).reshape(6, 7) < 11
# For each image and pixel, the most that changing it adds to the wrong class's lead.
GAINS = np.maximum(NORMAL * (1 - IMAGES), -NORMAL * IMAGES).sum(-1)


def linear(offsets, images):
    """The lead at each clean image, which is recognised by its nearness, is its offset."""
    nearest = jnp.abs(images[:, None] - IMAGES).clip(max=0.05).sum((2, 3, 4)).argmin(1)
    clean, offset = jnp.asarray(IMAGES)[nearest], jnp.asarray(offsets)[nearest]
    lead = ((images - clean) * NORMAL).sum((1, 2, 3)) + offset
    return jnp.stack([-lead, lead], 1) / 2


def needing(gains, share):
    """A model that even images break with `share` of these gains, and odd ones just cannot."""
    shares = np.where(np.arange(COUNT) % 2, 1.001, share)
    return jaxdef.Classifier(linear, -(shares * gains).astype(np.float32))


def breaks_the_even_images(outcome):
    return outcome.success.tolist() == [True, False] * (COUNT // 2)


def best_pixels(count, mask=True):
    return np.sort((GAINS * mask).reshape(COUNT, -1))[:, -count:].sum(1)


def best_square(side, mask=True):
    return sliding_window_view(GAINS * mask, (side, side), (1, 2)).sum((3, 4)).max((1, 2))
