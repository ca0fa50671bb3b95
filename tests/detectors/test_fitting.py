import jax
import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, Recipe, attacks, detectors
from jaxdef.core.metrics import area_under_roc
from jaxdef.detectors.heads import ADVERSARIAL, fit_head
from jaxdef.detectors.learned import HEAD_RECIPE, _quarter_of_sources


@pytest.fixture(scope="module")
def triples(sample, network):
    return [
        detectors.make_triples(attacks.PGD(steps=5), network, x.pixels, x.labels, Linf(0.1))
        for x in (sample.train[-500:], sample.test[:150])
    ]


@pytest.mark.slow
def test_triples_keep_their_promises(sample, network, triples):
    found = triples[1]
    labels = sample.test.labels[found.source]
    np.testing.assert_array_equal(found.clean, sample.test.pixels[found.source])
    assert (jaxdef.predict(network, found.noisy).label == labels).all()
    assert (jaxdef.predict(network, found.adversarial).label != labels).all()
    noise, attack = (x.astype(int) - found.clean for x in (found.noisy, found.adversarial))
    assert np.abs(noise).max() == np.abs(attack).max() == 25
    assert 0.8 < noise.std() / attack.std() <= 1 and np.mean(noise == attack) < 0.5


METHODS = {
    "prd": lambda net, x: detectors.ActivationChange(
        net, detectors.train_vae(x.pixels[:256], "pixel", latent=32)
    ),
    "lid": lambda net, x: detectors.LID.of(net, x.pixels[:500], neighbours=(5, 20)),
    "mahalanobis": lambda net, x: detectors.Mahalanobis.of(net, x.pixels, x.labels, eps=0),
    "sid": lambda net, x: detectors.SID.of(
        net, x.pixels, x.labels, recipe=Recipe(epochs=2), ranked=True
    ),
    "kd-bu": lambda net, x: detectors.KDBU.of(net, x.pixels, x.labels),
    "magnet": lambda net, x: detectors.MagNet.of(net, x.pixels, Recipe(4, 32, "adam", 0.03)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_every_method_fits_scores_calibrates_and_restores(name, sample, network, triples, tmp_path):
    training, test = triples
    method = METHODS[name](network, sample.train[:1000])
    detector = detectors.fit(method, training.clean, training.adversarial, noisy=training.noisy)
    scores = detector.score(test.adversarial)
    assert area_under_roc(detector.score(test.clean), scores) > 0.6

    guard = detector.calibrate(network, sample.train.pixels[-900:-500], 0.2)
    assert np.mean(detector.score(sample.test.pixels[:400]) > guard.threshold) == pytest.approx(
        0.2, abs=0.1
    )
    detector.save(tmp_path / "detector")
    restored = detectors.FittedDetector.restore(tmp_path / "detector")
    np.testing.assert_array_equal(restored.score(test.adversarial), scores)


class Pixels(detectors.Method):
    head = "logistic"

    def __call__(self, key, images):
        return {"useful": images[:, 0, 0], "useless": images[:, 0, 1]}

    def choices(self, names):
        return [("useless",), ("useful",)]


def test_validation_chooses_the_group_that_tells():
    clean, adversarial = np.random.default_rng(0).random((2, 80, 1, 2, 1), np.float32) / 2
    adversarial[:, 0, 0] += 0.4
    assert detectors.fit(Pixels(), clean, adversarial).chosen == ("useful",)
    with pytest.raises(jaxdef.InputError, match="one row for each source"):
        detectors.fit(Pixels(), clean, adversarial[1:])


def test_a_unit_that_was_dead_does_not_swamp_the_score():
    labels = np.tile(np.int32([0, ADVERSARIAL]), 64)
    features = np.pad(labels[:, None], ((0, 0), (0, 7))).astype(np.float32)
    head = fit_head("mlp", features, labels, HEAD_RECIPE, 0)
    np.testing.assert_allclose(head.scores(features + 1e-3), head.scores(features), atol=0.1)


def test_a_three_way_head_sets_both_normal_classes_against_the_adversarial():
    labels = np.tile(np.int32([0, 1, ADVERSARIAL]), 400)
    features = (
        np.eye(3, 8, dtype=np.float32)[labels] + jax.random.normal(jax.random.key(0), (1200, 8)) / 8
    )
    head = fit_head("mlp", np.asarray(features), labels, HEAD_RECIPE, 0)
    assert len(head.params["head"]["bias"]) == 3
    assert np.mean((head.scores(np.asarray(features)) > 0) == (labels == ADVERSARIAL)) > 0.98


def test_rows_of_one_source_image_are_held_out_together():
    source = np.random.default_rng(0).integers(40, size=400)
    held = _quarter_of_sources(source.astype(np.uint8).reshape(-1, 1, 1, 1), 0)
    assert len({*source[held]}) == 10 and not {*source[held]} & {*source[~held]}
