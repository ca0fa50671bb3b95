"""The JPEG in JAX gives Pillow's pixels, and a gradient that an attack can use."""

import io

import jax
import numpy as np
import pytest
from PIL import Image, features

from jaxdef.core.jpeg import Jpeg


def saved_and_opened(images, quality):
    """What a user gets from Pillow for these examples."""
    opened = []
    for image in images:
        file = io.BytesIO()
        pixels = image if image.dtype == np.uint8 else np.round(image * 255).astype(np.uint8)
        Image.fromarray(pixels.squeeze()).save(file, "jpeg", quality=quality)
        opened.append(np.asarray(Image.open(file)).reshape(image.shape))
    return np.stack(opened) / np.float32(255)


@jax.jit
def through(codec, images):
    return jax.vmap(codec)(images)


@pytest.mark.skipif(not features.check("libjpeg_turbo"), reason="Pillow has another JPEG library")
@pytest.mark.parametrize("shape", [(35, 41, 3), (18, 20, 3), (7, 4, 3), (9, 11, 1)])
def test_every_pixel_is_pillows(shape):
    noise = np.random.default_rng(0).random((3, *shape))
    ramps = noise[0].cumsum(0).cumsum(1)
    images = np.uint8(255 * np.stack([ramps / ramps.max(), noise[1], noise[2].round()]))
    for quality in 1, 23, 50, 75, 100:
        expected = saved_and_opened(images, quality)
        np.testing.assert_allclose(through(Jpeg(quality), images / np.float32(255)), expected, 1e-6)
        np.testing.assert_array_equal(Jpeg(quality).with_pillow(images) / np.float32(255), expected)


@jax.jit
def pulled_back(codec, image, weights):
    return jax.grad(lambda x: (codec(x) * weights).sum())(image)


def test_where_next_to_nothing_is_lost_the_gradient_is_the_identitys():
    image, weights = np.random.default_rng(0).random((2, 16, 24, 1), np.float32)
    np.testing.assert_allclose(pulled_back(Jpeg(100), image, weights), weights, atol=0.01)


def test_the_gradient_gains_far_more_than_one_that_ignores_the_rounding():
    generator = np.random.default_rng(0)
    image = np.float32(generator.integers(100, 140, (16, 24, 1)) / 255)
    weights = generator.standard_normal(image.shape, np.float32)
    radius, point = np.float32(3 / 255), image
    for _ in range(12):
        point = point + np.sign(pulled_back(Jpeg(50), point, weights)) / 255
        point = np.clip(point, image - radius, image + radius)
    # Without compression, the best point for a linear score is the corner along its weights.
    corner = image + radius * np.sign(weights)
    before, naive, ours = (saved_and_opened([image, corner, point], 50) * weights).sum((1, 2, 3))
    assert ours - before > 1.5 * (naive - before) > 0
