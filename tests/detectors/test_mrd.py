import jax
import numpy as np
import pytest
from scipy.fft import dctn
from scipy.ndimage import convolve
from scipy.special import log_softmax, softmax
from scipy.stats import entropy

import jaxdef
from jaxdef import detectors
from jaxdef.detectors.mrd import Blur, Mirror, block_spectrum, score_agreement
from jaxdef.storage.checkpoints.codec import decode, encode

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


def test_agreement_names_no_class_and_finds_one_that_an_attack_buried():
    before, after = np.float32([[[5, 1, 0, -9, 2]], [[1, 0, 2, 6, -1]]])
    found = np.asarray(score_agreement(before, after))[0]
    shuffled = score_agreement(before[:, ::-1] + 7, after[:, ::-1])[0]
    np.testing.assert_allclose(shuffled, found, atol=1e-4)
    assert found[12] == pytest.approx(log_softmax(before[0])[3], abs=1e-4)
    divergence = entropy(softmax(after[0]), softmax(before[0]))
    assert found[25] == pytest.approx(np.log(divergence + 0.01), abs=1e-4)


def test_agreement_has_a_finite_gradient_where_the_views_are_equal(network):
    method = detectors.MRD(network, Mirror(), agreement=True)
    gradient = jax.jit(jax.grad(lambda x: method(KEY, x)["agreement"].sum()))
    assert np.isfinite(gradient(np.full((1, 28, 28, 1), 0.5, np.float32))).all()


def test_a_method_that_was_saved_without_the_agreement_setting_keeps_its_groups(network):
    structure, arrays = encode(detectors.MRD(network, agreement=True))
    del structure["fields"]["agreement"]
    groups = jax.eval_shape(decode(structure, arrays), KEY, np.zeros((1, 28, 28, 1), np.float32))
    assert sorted(groups) == ["layers", "logits", "spectrum"]


@pytest.mark.parametrize("options", [{"radius": 8}, {"repeats": 0}])
def test_a_mixtures_bad_settings_are_named(options):
    with pytest.raises(jaxdef.InputError, match="pass a radius above 0"):
        detectors.mixed_triples(lambda x: x.mean((1, 2)), IMAGES, [0, 1], **options)
