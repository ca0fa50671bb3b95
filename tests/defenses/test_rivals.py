import jax
import numpy as np
import pytest
from scipy.special import softmax

import jaxdef
from jaxdef import Linf, Recipe, attacks, defenses
from jaxdef.defenses.adp import adp_loss

KEY = jax.random.key(0)
RECIPE = Recipe(epochs=2)


def survives(model, split, attack):
    return jaxdef.run(attack, model, split.pixels, split.labels, Linf(0.1)).correct.mean()


def test_adp_loss_matches_its_definition_in_float64():
    logits, labels = np.random.default_rng(0).normal(0, 2, (3, 4, 6)), np.array([0, 5, 2, 2])
    losses = []
    for p, label in zip(softmax(logits, -1).swapaxes(0, 1), labels, strict=True):
        rows = np.delete(p, label, 1)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        entropy = -(p.mean(0) * np.log(p.mean(0))).sum()
        diversity = np.log(np.linalg.det(rows @ rows.T + 1e-6 * np.eye(3)))
        losses.append(-np.log(p[:, label]).sum() - 2 * entropy - 0.5 * diversity)
    found = jax.jit(adp_loss)(logits.astype("f"), labels, 2.0, 0.5)
    assert found == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.slow
def test_madry_training_buys_robustness(sample, network, right):
    train = sample.train[:2000]
    robust = defenses.train_madry(train.pixels, train.labels, Linf(0.1), recipe=RECIPE, steps=2)
    assert (
        survives(robust, right, attacks.PGD(steps=10))
        > survives(network, right, attacks.PGD(steps=10)) + 0.15
    )


@pytest.mark.slow
def test_tramer_and_muldef_resist_their_sources_examples(sample, network):
    train, test = sample.train[:2000], sample.test[:200]
    data = train.pixels, train.labels, Linf(0.1)
    examples = jaxdef.craft(attacks.FGSM(), network, test.pixels, test.labels, Linf(0.1))

    def accuracy(model):
        return (jaxdef.predict(model, examples).label == test.labels).mean()

    plain = accuracy(jaxdef.train(*data[:2], recipe=RECIPE, seed=1))
    assert accuracy(defenses.train_tramer(*data, [network], recipe=RECIPE, seed=1)) > plain + 0.04
    first, second = defenses.train_muldef(*data, members=2, recipe=RECIPE).members
    np.testing.assert_array_equal(first.params["head"]["bias"], network.params["head"]["bias"])
    assert accuracy(second) > plain + 0.02


def test_xie_places_the_whole_image_on_its_canvas():
    image = np.arange(1, 32 * 32 + 1, dtype=np.float32).reshape(32, 32, 1)
    place = jax.jit(jax.vmap(defenses.RandomResize()._place, (0, None)))
    canvases = np.asarray(place(jax.random.split(KEY, 200), image))[..., 0]
    assert canvases.shape[1:] == (36, 36)
    assert all(set(np.unique(canvas)) == set(range(1025)) for canvas in canvases)
    assert {np.count_nonzero(canvas) for canvas in canvases} == {side**2 for side in range(32, 36)}
    assert {canvas[canvas > 0][0] for canvas in canvases} == {1, 32}
    assert {canvas.any(1).argmax() for canvas in canvases} == set(range(5))


def test_odds_scores_a_quadratic_model_as_the_closed_form_says():
    # Noise of deviation σ adds k·σ² to k·x² on average, so the rival's gain is known.
    def model(images):
        level, x = images[:, 0, 0, 0], images[:, 0, 1, 0]
        return jax.numpy.stack([100 + 0 * x, 400 * level * (x - 0.5) ** 2], -1)

    def images(levels):
        return np.stack([levels, np.full_like(levels, 0.5)], -1).reshape(-1, 1, 2, 1)

    clean = np.linspace(0.2, 0.4, 64)
    detector = defenses.OddsDetector.fit(model, images(clean), draws=4000)
    found = jax.jit(detector)(KEY, images(np.array([0.3, 0.7])))
    assert found[0] == pytest.approx(0, abs=0.4)
    assert found[1] == pytest.approx(0.4 / clean.std(), rel=0.1)


def test_odds_scores_the_same_with_its_draws_at_once_or_in_turn(network, sample, monkeypatch):
    images = sample.test[:8].images
    detector = defenses.OddsDetector.fit(network, sample.train.pixels[:32], draws=3)
    at_once = detector(KEY, images)
    monkeypatch.setattr("jaxdef.defenses.odds._MOST_AT_ONCE", 0)
    np.testing.assert_allclose(detector(KEY, images), at_once, atol=1e-3)
