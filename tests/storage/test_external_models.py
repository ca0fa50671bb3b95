"""A checkpoint leaves a user's models out, and opens only with the same ones."""

import json
from functools import partial
from pathlib import Path

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdef
from jaxdef import InputError, Recipe, defenses, detectors
from jaxdef.storage.fingerprints.objects import Identity

GENERATOR = np.random.default_rng(0)
IMAGES, LABELS = GENERATOR.random((32, 8, 8, 3), np.float32), np.arange(32) % 3
QUICK = Recipe(1, 16, "adam", 0.001)
FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoint-v2"


class Linen(nn.Module):
    activation: str = "relu"
    width: int = 4

    @nn.compact
    def __call__(self, images):
        x = getattr(nn, self.activation)(nn.Conv(self.width, (3, 3), 2)(images))
        return nn.Dense(3)(nn.relu(nn.Dense(5)(x.reshape(len(x), -1))))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.head = nnx.Conv(3, 4, (3, 3), 2, rngs=rngs), nnx.Linear(64, 3, rngs=rngs)

    def __call__(self, images):
        return self.head(nnx.relu(self.conv(images)).reshape(len(images), -1))


def function(seed=0):
    first, second = (np.sin(seed + np.arange(a * b)).reshape(a, b) for a, b in ((192, 7), (7, 3)))
    return lambda images: jnp.tanh(images.reshape(len(images), -1) @ first) @ second


def linen(seed=0):
    return jaxdef.Classifier(Linen().apply, jax.jit(Linen().init)(jax.random.key(seed), IMAGES))


def pytorch(seed=0):
    torch = pytest.importorskip("torch")
    torch.manual_seed(seed)
    layers = torch.nn.Conv2d(3, 4, 3, 2, 1), torch.nn.ReLU(), torch.nn.Flatten()
    return torch.nn.Sequential(*layers, torch.nn.Linear(64, 3))


MODELS = {
    "function": function,
    "linen": linen,
    "nnx": lambda seed=0: Nnx(nnx.Rngs(seed)),
    "pytorch": pytorch,
}


def guard(victim, method):
    return detectors.fit(method, IMAGES, IMAGES**2, recipe=QUICK).calibrate(victim, IMAGES, 0.5)


def assert_same_verdicts(one, other):
    for x, y in zip(jaxdef.predict(one, IMAGES), jaxdef.predict(other, IMAGES), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-6)


def assert_same_contents(one, other):
    """Equal classes, settings, weights and code. Unlike a prediction, this compiles nothing."""
    identity = Identity()
    assert identity.of(one) == identity.of(other) and not identity.unidentified


def manifest(folder):
    return json.loads((folder / "jaxdef.json").read_text())


@pytest.mark.parametrize(
    "kind",
    ["function", "pytorch", *(pytest.param(x, marks=pytest.mark.slow) for x in ("linen", "nnx"))],
)
def test_a_guard_opens_with_its_own_model_and_with_no_other(tmp_path, kind):
    model = MODELS[kind]()
    jaxdef.save(tmp_path, saved := guard(model, detectors.Activations(model)))
    assert manifest(tmp_path)["format_version"] == 2
    assert_same_verdicts(jaxdef.load(tmp_path, model=MODELS[kind]()), saved)
    with pytest.raises(InputError, match=r"leaves out .* jaxdef.load\(folder, model=...\)"):
        jaxdef.load(tmp_path)
    with pytest.raises(InputError, match=r"is another: its (weights|scores .*) differ"):
        jaxdef.load(tmp_path, model=MODELS[kind](1))


@pytest.mark.slow
def test_the_same_weights_with_other_preprocessing_are_another_model_but_rounding_is_not(tmp_path):
    model = linen()
    guard(model, detectors.Activations(model)).detector.save(tmp_path)
    normalising = model.replace(apply=lambda params, x: Linen().apply(params, 2 * x - 1))
    with pytest.raises(InputError, match="its scores on a test image differ"):
        detectors.FittedDetector.restore(tmp_path, model=normalising)
    rounding = model.replace(apply=lambda params, x: Linen().apply(params, x) * 1.001)
    assert isinstance(jaxdef.load(tmp_path, model=rounding), detectors.FittedDetector)


def test_several_models_find_their_places_in_any_order(tmp_path):
    victim, extractor = function(0), function(1)
    saved = guard(victim, detectors.Activations(extractor))
    jaxdef.save(tmp_path, saved)
    for models in ([extractor, victim], {"victim": victim, "extractor": extractor}):
        assert_same_contents(jaxdef.load(tmp_path, model=models), saved)
    with pytest.raises(InputError, match="a list if there were several"):
        jaxdef.load(tmp_path, model=victim)


def test_a_model_that_cannot_be_tried_is_known_by_the_weights_that_it_has_captured(tmp_path):
    jaxdef.save(tmp_path, defenses.Threshold(function(), 0.5))  # Nothing tells its images' shape.
    assert isinstance(jaxdef.load(tmp_path, model=function()), defenses.Threshold)
    with pytest.raises(InputError, match="its weights differ"):
        jaxdef.load(tmp_path, model=function(1))


@pytest.mark.parametrize("is_random", [False, True])
def test_weights_that_the_probes_and_the_norms_miss_still_count(tmp_path, is_random):
    def model(weights):
        def logits(images):  # The probes look at the first 32 classes.
            return images.mean((1, 2)) @ weights

        return defenses.Preprocess(defenses.RandomNoise(0.1 if is_random else 0.0), logits)

    class Own(jaxdef.Defense):
        inner: jaxdef.Defense

        def __call__(self, key, images):
            return self.inner(key, images)

    weights = np.sin(np.arange(120, dtype=np.float32)).reshape(3, 40)
    jaxdef.save(tmp_path, defenses.Threshold(Own(model(weights)), 0.5))
    jaxdef.load(tmp_path, model=Own(model(weights.copy())))
    with pytest.raises(InputError, match="its weights differ"):
        jaxdef.load(tmp_path, model=Own(model(weights[:, [*range(38), 39, 38]])))


def test_a_random_model_with_another_setting_is_another_model(tmp_path, monkeypatch):
    class Noisy(jaxdef.Defense):
        sigma: float

        def __call__(self, key, images):
            noise = self.sigma * jax.random.normal(key, (len(images), 3))
            return jaxdef.Verdict.from_logits(images.mean((1, 2)) + noise)

    jaxdef.save(tmp_path, defenses.Threshold(Noisy(0.1), 0.5))
    jaxdef.load(tmp_path, model=Noisy(0.1))
    with pytest.raises(InputError, match="scores on a test image differ"):
        jaxdef.load(tmp_path, model=Noisy(0.5))
    # Another version may draw other numbers from the same seed, so its scores prove nothing.
    monkeypatch.setattr(jax, "__version__", "99")
    jaxdef.load(tmp_path, model=Noisy(0.5))


def test_an_edited_global_makes_another_model(tmp_path):
    settings = {"gain": 1.0}
    apply = jax.jit(lambda weights, images: settings["gain"] * images.mean((1, 2)) @ weights)
    model = jaxdef.Classifier(apply, np.eye(3, dtype=np.float32))
    jaxdef.save(tmp_path, defenses.Threshold(model, 0.5))
    settings["gain"] = 2.0
    with pytest.raises(InputError, match="scores on a test image differ"):
        jaxdef.load(tmp_path, model=model)


def test_a_black_box_is_known_by_its_version_and_is_not_queried(tmp_path):
    queries = []

    def box(version):
        return jaxdef.BlackBox(queries.append, 3, "logits", version)

    for version in ("a", None):
        jaxdef.save(tmp_path / str(version), defenses.Threshold(box(version), 0.5))
    jaxdef.load(tmp_path / "a", model=box("a"))
    with pytest.raises(InputError, match="same version"):
        jaxdef.load(tmp_path / "a", model=box("b"))
    with pytest.warns(jaxdef.EvaluationWarning, match="cannot tell"):
        jaxdef.load(tmp_path / "None", model=box(None))
    assert not queries


@pytest.mark.parametrize(
    ("arch", "given"),
    [(Linen(), Linen()), pytest.param(Nnx, Nnx(nnx.Rngs(5)), marks=pytest.mark.slow)],
)
def test_a_trained_modules_weights_are_saved_and_go_back_into_it(tmp_path, arch, given):
    jaxdef.save(tmp_path, trained := jaxdef.train(IMAGES, LABELS, arch, QUICK))
    assert_same_verdicts(jaxdef.load(tmp_path, model=given), trained)
    with pytest.raises(InputError, match="other names or shapes"):
        jaxdef.load(tmp_path, model=Linen(width=5))
    with pytest.raises(InputError, match="is another"):
        jaxdef.load(tmp_path, model=Linen("tanh"))


class Normed(nn.Module):
    @nn.compact
    def __call__(self, images, train=True):
        self.sow("intermediates", "brightness", images.mean())
        x = nn.BatchNorm(not train, axis_name="devices")(nn.Conv(4, (3, 3), 2)(images))
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=not train)(x).reshape(len(x), -1))


@pytest.fixture(scope="module")
def variables():
    found = jax.jit(partial(Normed().init, train=False))(jax.random.key(0), IMAGES)
    return jax.tree.map(lambda x: x + GENERATOR.random(x.shape, np.float32) / 4, found)


@pytest.mark.parametrize(
    "held",
    [
        lambda x: (Normed(), x),
        lambda x: Normed().bind(x),
        lambda x: jaxdef.Classifier(partial(Normed().apply, train=False), flax.core.freeze(x)),
    ],
)
def test_a_linen_model_that_a_user_trained_is_saved_and_opened(tmp_path, variables, held):
    jaxdef.save(tmp_path, held(variables))
    loaded = jaxdef.load(tmp_path, model=Normed())
    expected = Normed().apply(variables, IMAGES, train=False)
    np.testing.assert_allclose(loaded(jax.random.key(0), IMAGES).scores, expected, atol=1e-5)
    with pytest.raises(InputError, match=r"weights of the Flax module Normed.*model=Net\(\)"):
        jaxdef.load(tmp_path)
    with pytest.raises(InputError, match="other names or shapes"):
        jaxdef.load(tmp_path, model=Linen())


class Perceptron(nnx.Module):
    def __init__(self, inputs, rngs, activation=nnx.relu):
        self.norm, self.drop = nnx.BatchNorm(inputs, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.head, self.activation = nnx.Linear(inputs, 3, rngs=rngs), activation

    def __call__(self, vectors):
        return self.head(self.activation(self.drop(self.norm(vectors))))


def test_an_nnx_model_that_a_user_trained_opens_with_any_instance_of_its_class(tmp_path):
    model, images = Perceptron(120, nnx.Rngs(0)), IMAGES[:, :5]
    model(images.reshape(-1, 120))  # This moves BatchNorm's statistics.
    with pytest.raises(InputError, match=r"shape \(8, 8, 3\); pass the shape"):
        jaxdef.save(tmp_path, model, image_shape=(8, 8, 3))
    jaxdef.save(tmp_path, model, image_shape=(5, 8, 3))
    model.eval()
    loaded = jaxdef.load(tmp_path, model=nnx.eval_shape(lambda: Perceptron(120, nnx.Rngs(1))))
    expected = model(images.reshape(-1, 120))
    np.testing.assert_allclose(jaxdef.predict(loaded, images).scores, expected, atol=1e-5)
    np.testing.assert_array_equal(loaded.module.norm.mean[...], model.norm.mean[...])
    for other, message in (
        (Perceptron, "pass an instance"),
        (Perceptron(60, nnx.Rngs(0)), "other names or shapes"),
        (Perceptron(120, nnx.Rngs(0), nnx.sigmoid), "scores on a test image differ"),
    ):
        with pytest.raises(InputError, match=message):
            jaxdef.load(tmp_path, model=other)


def test_a_linen_module_may_be_passed_back_in_the_form_that_was_saved(tmp_path, variables):
    jaxdef.save(tmp_path, (Normed(), variables))
    zeros = jax.tree.map(np.zeros_like, variables)
    for model in (Normed(), zeros), Normed().bind(zeros):
        np.testing.assert_equal(jaxdef.load(tmp_path, model=model).params, variables)


def test_what_an_nnx_module_has_sown_is_not_saved(tmp_path):
    trained, fresh = (nnx.Linear(12, 3, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    trained.features = nnx.Intermediate((np.ones(3),))
    jaxdef.save(tmp_path, trained)
    opened = jaxdef.load(tmp_path, model=fresh).module
    np.testing.assert_array_equal(opened.kernel[...], trained.kernel[...])


def test_a_function_around_a_module_is_not_saved_as_the_module_alone(tmp_path, variables):
    for apply in (lambda x, y: Normed().apply(x, 2 * y), partial(Normed().apply, method="other")):
        with pytest.raises(InputError, match=r"save the pair \(module, variables\)"):
            jaxdef.save(tmp_path, jaxdef.Classifier(apply, variables))


def test_a_checkpoint_of_built_in_parts_stays_in_format_1_and_takes_no_model(tmp_path, network):
    jaxdef.save(tmp_path, network)
    assert manifest(tmp_path)["format_version"] == 1
    with pytest.raises(InputError, match="would not use yours"):
        jaxdef.load(tmp_path, model=function())


def test_a_version_2_checkpoint_opens_and_gives_the_same_verdicts():
    expected = np.load(f"{FIXTURE}-verdicts.npz")
    verdict = jaxdef.predict(jaxdef.load(FIXTURE, model=[function(), Linen()]), expected["images"])
    np.testing.assert_allclose(verdict.scores, expected["scores"], atol=1e-3)
    np.testing.assert_allclose(verdict.margins, expected["margins"], atol=1e-3)


@pytest.fixture(scope="module")
def methods():
    vaes = {x: detectors.train_vae(IMAGES, x, QUICK, latent=4) for x in ("pixel", "phase")}
    return {
        "lid": lambda x: detectors.LID.of(x, np.tile(IMAGES, (4, 1, 1, 1)) ** 3),
        "mahalanobis": lambda x: detectors.Mahalanobis.of(x, IMAGES, LABELS),
        "kd-bu": lambda x: detectors.KDBU.of(x, IMAGES, LABELS),
        "sid": lambda x: detectors.SID.of(x, IMAGES, LABELS, recipe=QUICK),
        "magnet": lambda x: detectors.MagNet.of(x, IMAGES, QUICK),
        "prd": lambda x: detectors.PRD(x, vaes["pixel"], three_way=True),
        "frd": lambda x: detectors.FRD(x, vaes["phase"]),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "pytorch") for name in ("mahalanobis", "kd-bu", "sid", "magnet", "prd", "odds")),
        *(("lid", "function"), ("kd-bu", "trained"), ("frd", "nnx"), ("odds", "linen")),
    ],
)
def test_each_detector_is_fitted_on_a_users_model_and_saved(tmp_path, methods, name, kind):
    model = MODELS[kind]() if kind in MODELS else jaxdef.train(IMAGES, LABELS, Linen(), QUICK)
    if name == "odds":
        saved = defenses.Guard(model, defenses.OddsDetector.fit(model, IMAGES, draws=4), 1.0)
    else:
        saved = guard(model, methods[name](model))
    jaxdef.save(tmp_path, saved)
    loaded = jaxdef.load(tmp_path, model=model)
    assert_same_contents(loaded, saved)
    assert jaxdef.predict(loaded, IMAGES).margins.shape == (len(IMAGES), 1)
