import jax
import numpy as np
import pytest
from scipy.fft import dctn
from scipy.ndimage import convolve
from scipy.special import log_softmax

import jaxdef
from jaxdef import detectors
from jaxdef.detectors.mrd import Blur, block_spectrum

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).random((2, 17, 9, 3), np.float32)


def test_the_spectrum_is_scipys_dct_of_the_whole_blocks():
    blocks = IMAGES[:, :16, :8].reshape(2, 2, 8, 8, 3).astype(float)
    energy = dctn(blocks, axes=(2, 3, 4), norm="ortho").reshape(2, 2, -1) ** 2 + 1 / 12 / 255**2
    expected = np.concatenate([np.log(energy.mean(1)), np.log(energy).mean(1)], 1)
    np.testing.assert_allclose(block_spectrum(IMAGES), expected, atol=2e-3)


def test_the_blur_is_binomial():
    kernel = np.outer([1, 2, 1], [1, 2, 1])[None, :, :, None] / 16
    np.testing.assert_allclose(Blur()(KEY, IMAGES), convolve(IMAGES, kernel, mode="nearest"), 1e-5)


def test_logits_keep_the_order_that_the_image_itself_gets(network, right):
    images = right.images[:4]
    found = jax.jit(detectors.MRD.__call__)(detectors.MRD(network), KEY, images)["logits"]
    before, after = (jaxdef.predict(network, x).scores for x in (images, Blur()(KEY, images)))
    order = np.argsort(-before)[:, :5]
    expected = [np.take_along_axis(log_softmax(x, 1), order, 1) for x in (before, after)]
    np.testing.assert_allclose(found[:, :10], np.concatenate(expected, 1), atol=1e-4)


@pytest.mark.parametrize("options", [{"radius": 8}, {"repeats": 0}])
def test_a_mixtures_bad_settings_are_named(options):
    with pytest.raises(jaxdef.InputError, match="pass a radius above 0"):
        detectors.mixed_triples(lambda x: x.mean((1, 2)), IMAGES, [0, 1], **options)
