import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef.core.metrics import auc
from jaxdef.detectors.learned import fit_detector
from jaxdef.detectors.reconstruction.autoencoder import _Coding, train_vae
from jaxdef.detectors.reconstruction.difference import ActivationDifference
from jaxdef.detectors.reconstruction.spectrum import join, split
from jaxdef.engine.predict import map_images

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).random((2, 7, 10, 3), np.float32)


def test_splitting_matches_numpy_and_joining_returns_the_image():
    amplitude, phase = split(IMAGES)
    spectrum = np.fft.fft2(IMAGES, axes=(1, 2), norm="ortho")
    np.testing.assert_allclose(amplitude * np.exp(1j * phase), spectrum, atol=1e-5)
    np.testing.assert_allclose(join(amplitude, phase), IMAGES, atol=1e-5)


@pytest.mark.parametrize("level", [0.0, 0.5])
def test_gradients_are_finite_on_a_constant_image(level):
    def total(images):
        return sum(part.sum() for part in (*split(images), join(*split(images))))

    assert np.isfinite(jax.jit(jax.grad(total))(jnp.full((1, 8, 8, 3), level))).all()


@pytest.mark.parametrize("domain", ["pixel", "amplitude", "phase"])
def test_a_perfect_autoencoder_would_return_the_image(domain):
    coding = _Coding(domain, 1, np.float32(-2))
    np.testing.assert_allclose(coding.decode(coding.encode(IMAGES), IMAGES), IMAGES, atol=0.06)


def test_prd_tells_white_box_examples_from_clean_images(sample, network):
    train, fitting, test = sample.train[:2000], sample.train[-400:], sample.test[:200]
    vae = train_vae(train.pixels, "pixel", jaxdef.Recipe(2, 64, "adam", 0.003), latent=32)
    error = np.mean((map_images(vae, test.pixels, KEY) - test.images) ** 2)
    assert error < 0.5 * np.mean((train.images.mean(0) - test.images) ** 2)

    def attacked(x):
        return jaxdef.craft(
            jaxdef.attacks.PGD(steps=10), network, x.pixels, x.labels, jaxdef.Linf(0.1)
        )

    features, recipe = ActivationDifference(network, vae, "stage2"), jaxdef.Recipe(20, 64, "adam")
    detector = fit_detector(features, fitting.pixels, attacked(fitting), recipe)
    assert auc(*(map_images(detector, x, KEY) for x in (test.pixels, attacked(test)))).value > 0.85
