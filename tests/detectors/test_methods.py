"""Each method's features against a float64 reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import pywt
from scipy.spatial.distance import cdist, jensenshannon
from scipy.special import softmax
from sklearn.covariance import EmpiricalCovariance
from sklearn.neighbors import KernelDensity

import jaxdef
from jaxdef import detectors
from jaxdef.core.pytree import Pytree
from jaxdef.detectors.bank import Bank
from jaxdef.detectors.magnet import jensen_shannon
from jaxdef.detectors.wavelet import Wavelet
from jaxdef.search.predict import map_images

KEY = jax.random.key(0)


class Dim(jaxdef.Transform):
    def __call__(self, key, images):
        return images / 2


def layers(network, images):
    seen = jax.jit(type(network).activations)(network, images)
    return {name: np.asarray(x, float) for name, x in seen.items() if name != "logits"}


def pooled(network, images):
    return [
        x.mean((1, 2)) if x.ndim == 4 else x for _, x in sorted(layers(network, images).items())
    ]


@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 13, 1)])
def test_the_wavelet_matches_pywavelets(shape):
    images = np.random.default_rng(0).random((2, *shape), np.float32)
    low, details = pywt.dwt2(images.astype(float), "sym17", "symmetric", axes=(1, 2))
    expected = np.stack([low, *details], -1).reshape(*low.shape[:3], -1)
    np.testing.assert_allclose(Wavelet()(KEY, images), expected, atol=1e-5)


def test_lid_matches_its_formula(sample, network):
    reference, images = sample.train[:100].images, sample.test[:8].images
    method = detectors.LID.of(detectors.Layers(network), reference, neighbours=(5, 20))
    found = map_images(method, images, KEY)
    for k in (5, 20):
        pairs = zip(pooled(network, images), pooled(network, reference), strict=True)
        radii = [np.sort(cdist(*pair))[:, :k] for pair in pairs]
        expected = np.stack([-k / np.log(r / r[:, -1:]).sum(1) for r in radii], 1)
        np.testing.assert_allclose(found[f"k={k}"], expected, rtol=2e-3)


def test_lid_reads_every_convolution_and_linear_layer(network, right):
    found = detectors.LID.of(network, right.pixels, neighbours=5)._reference
    assert [found[x].shape[1] for x in sorted(found)] == [24, 48, 64, 128, 10]
    scores = jaxdef.predict(network, right.pixels).scores
    np.testing.assert_allclose(found["affine5"] + network.params["head"]["bias"], scores, atol=1e-4)


def test_mahalanobis_matches_scikit_learn(sample, network):
    train, images = sample.train[:1000], sample.test[:8].images
    method = detectors.Mahalanobis.of(network, train.pixels, train.labels, eps=(0.0, 1e-4))
    found = map_images(method, images, KEY)
    for column, (known, new) in enumerate(
        zip(pooled(network, train.images), pooled(network, images), strict=True)
    ):
        means = np.stack([known[train.labels == label].mean(0) for label in range(10)])
        gaussian = EmpiricalCovariance(assume_centered=True).fit(known - means[train.labels])
        expected = -np.min([gaussian.mahalanobis(new - mean) for mean in means], 0) / 2
        np.testing.assert_allclose(found["step=0"][:, column], expected, rtol=5e-3)
    assert (found["step=0.0001"] > found["step=0"]).all()


def test_mahalanobis_ignores_a_constant_feature():
    images = np.random.default_rng(0).random((40, 1, 3, 1), np.float32)
    images[:, 0, 2] = 0.5
    method = detectors.Mahalanobis.of(lambda x: x[:, 0, :, 0], images, np.zeros(40, int), eps=0)
    live = images[:, 0, :2, 0].astype(float)
    expected = -EmpiricalCovariance().fit(live).mahalanobis(live) / 2
    np.testing.assert_allclose(map_images(method, images, KEY)["step=0"][:, 0], expected, atol=1e-4)


def test_kernel_density_matches_scikit_learn(sample, network):
    train, images = sample.train[:300], sample.test[:8].images
    found = map_images(detectors.KDBU.of(network, train.pixels, train.labels), images, KEY)
    known, new = (layers(network, x)["features"] for x in (train.images, images))
    width = 0.3 * np.sqrt(known.var(0).sum())
    expected = [
        KernelDensity(bandwidth=width).fit(known[train.labels == label]).score(point[None])
        for point, label in zip(new, jaxdef.predict(network, images).label, strict=True)
    ]
    constant = known.shape[1] * np.log(width * np.sqrt(2 * np.pi))
    density, uncertainty = found["bandwidth=0.3"].T
    np.testing.assert_allclose(density, np.add(expected, constant), atol=1e-3)
    assert (uncertainty > 0).all()


def test_jensen_shannon_matches_scipy():
    first, second = np.random.default_rng(0).normal(size=(2, 5, 10))
    expected = jensenshannon(softmax(first, 1), softmax(second, 1), axis=1) ** 2
    np.testing.assert_allclose(jensen_shannon(first, second), expected, rtol=1e-4)


def test_the_change_is_taken_before_pooling(sample, network):
    images = sample.test[:8].images
    before, after = (layers(network, x)["stage1"] for x in (images, images / 2))
    found = map_images(detectors.ActivationChange(network, Dim()), images, KEY)
    np.testing.assert_allclose(found["stage1"], np.abs(after - before).mean((1, 2)), atol=1e-5)
    found = map_images(detectors.ActivationChange(network, Dim(), "signed"), images, KEY)
    np.testing.assert_allclose(found["stage1"][:, 24:], (after - before).mean((1, 2)), atol=1e-5)

    found = map_images(
        detectors.ActivationChange(network, Dim(), "concatenated", True), images, KEY
    )
    np.testing.assert_allclose(
        found["stage1"], np.concatenate([before, after], -1).mean((1, 2)), atol=1e-5
    )
    old, new = (jaxdef.predict(network, x).label for x in (images, images / 2))
    np.testing.assert_array_equal(found["inconsistent"][:, 0], old != new)


def test_any_model_can_be_the_extractor():
    images = np.random.default_rng(0).random((3, 2, 2, 1), np.float32)
    method = detectors.ActivationChange(lambda x: x.reshape(len(x), 4), Dim())
    np.testing.assert_allclose(method(KEY, images)["scores"], images.reshape(3, 4) / 2)

    class Own(Pytree):
        def activations(self, images):
            return {"mine": 2 * images}

    found = detectors.ActivationChange(Own(), Dim())(KEY, images)
    np.testing.assert_allclose(found["mine"], images.mean((1, 2)), rtol=1e-6)


def test_a_bank_runs_a_shared_network_once(network):
    def convolutions(methods):
        program = jax.jit(Bank.__call__).lower(Bank.of(methods), KEY, jnp.zeros((2, 28, 28, 1)))
        return program.as_text().count("stablehlo.convolution")

    control, change = detectors.Activations(network), detectors.ActivationChange(network, Dim())
    labelled = change.replace(three_way=True)
    assert convolutions({"a": control, "b": change, "c": labelled}) == 2 * 3
