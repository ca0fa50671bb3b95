"""A figure that is known to be wrong is refused, and the remedy that is named works."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import attacks
from jaxdef.adapters.normalisation import Normalisation, with_normalisation
from jaxdef.attacks.gradient.bpda import with_gradient_of
from jaxdef.cli.normalise import parse_normalisation
from jaxdef.diagnostics.evidence import Change
from tests.diagnostics.support import (
    IMAGES,
    LABELS,
    THREAT,
    judge,
    kinds,
    logits,
    module,
    refusal,
    robust,
    run,
)

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
LEAN = np.float32([0.1, 0, 0, 0])
RIGHT = logits(IMAGES).argmax(1) == LABELS


@pytest.fixture
def no_search(monkeypatch):
    monkeypatch.setattr("jaxdef.search.problem.run_lanes", lambda *_, **__: pytest.fail("searched"))


@pytest.mark.parametrize(
    ("to_pixels", "flag"),
    [
        (lambda x: x * DEVIATION + MEAN, "imagenet"),
        (lambda x: x / 255, "0 1/255"),
        (lambda x: x[..., ::-1], "bgr"),
        (lambda x: x.reshape(-1, 3, 4, 4).transpose(0, 2, 3, 1), "channels-first"),
    ],
    ids=range(4),
)
def test_other_pixels_are_refused_and_the_flag_restores_the_accuracy(to_pixels, flag, no_search):
    def model(x):
        return logits(to_pixels(x))

    found = refusal(run, attacks.PGD(), model, 128)
    assert f"--normalise {flag}," in found.remedy
    fixed = judge(with_normalisation(model, parse_normalisation(flag.split())), 128)
    assert not fixed.warnings and fixed.correct.tolist() == RIGHT[:128].tolist()


def test_a_model_that_does_fairly_well_without_its_normalisation_is_refused():
    def model(x):
        return logits((x + 1) / 2)

    assert 0.7 < (model(IMAGES).argmax(1) == LABELS).mean() < RIGHT.mean() - 0.05
    assert refusal(judge, model).kind == "normalisation"
    assert "refused" not in kinds(judge(model, 8)).values()
    assert kinds(judge(model, allow="normalisation")) == {"normalisation": "warned"}


def test_a_gain_too_small_to_prove_is_refused_if_the_margins_rise_too():
    def model(x):
        """It takes [−1, 1], and leans toward one class on brighter pixels."""
        return (
            logits((x - x.mean((1, 2, 3), keepdims=True)) / 2 + 0.5)
            + LEAN * x.mean((1, 2, 3))[:, None]
        )

    before, after = (model(x).argmax(1) == LABELS[:96] for x in (IMAGES[:96], 2 * IMAGES[:96] - 1))
    assert not Change.between(before, after).is_decisive(np.log(2))
    assert refusal(judge, model, 96).kind == "normalisation"


def test_normalising_twice_is_refused():
    assert refusal(judge, jaxdef.normalised(logits, 0, 4)).kind == "double-normalisation"


class Noisy(jaxdef.Defense):
    def __call__(self, key, images):
        noisy = images + 0.3 * jax.random.normal(key, images.shape)
        centred = noisy - noisy.mean((1, 2, 3), keepdims=True)
        return jaxdef.Verdict.from_logits(logits(centred) - logits(0 * centred))


def test_larger_pixels_that_only_defeat_a_defense_are_no_ground_for_a_refusal():
    cautious = jaxdef.defenses.Threshold(lambda x: 8 * logits(x), 0.6)
    for defense in (Noisy(), cautious):
        assert "refused" not in kinds(judge(defense)).values()


@pytest.mark.parametrize(
    "layout", [None, "bgr", "inverted", "transposed", "channels-first", "channels-last"]
)
def test_pytorch_and_jax_normalise_alike(layout):
    step = Normalisation.of(MEAN, DEVIATION, layout)
    np.testing.assert_allclose(step.undo(step(IMAGES[:2])), IMAGES[:2], atol=1e-6)
    model = jaxdef.normalised(module(lambda _, f, x: f(x)), MEAN, DEVIATION, layout=layout)
    found = jaxdef.predict(model, IMAGES[:2]).scores
    np.testing.assert_allclose(found, logits(step(IMAGES[:2])), atol=1e-4)


def test_the_flag_is_read_as_it_is_copied_from_code():
    for text in ("imagenet", "[0.485, 0.456, 0.406] [0.229,0.224,0.225]"):
        assert str(parse_normalisation(text.split())) == "0.485 0.456 0.406 0.229 0.224 0.225"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.5", "as many deviations as means"),
        ("cifar ten", "write a number"),
        ("0.5 0", "above 0"),
        ("125 63", "divide the mean and the deviation by 255"),
        ("0.5 0.5 1 1", "is for 2 channels and the images have 3"),
    ],
)
def test_a_bad_normalisation_is_named(text, message):
    with pytest.raises(jaxdef.InputError, match=message):
        judge(with_normalisation(logits, parse_normalisation(text.split())))


def test_another_order_of_the_classes_is_refused():
    assert refusal(judge, logits, labels=np.array([1, 0, 3, 2])[LABELS]).kind == "class-order"


def test_images_that_all_load_alike_are_refused():
    black = np.zeros_like(IMAGES[:8])
    found = refusal(jaxdef.judge, logits, black, LABELS[:8], black, THREAT)
    assert (found.kind, found.counts) == ("identical-images", {"alike": 8, "checked": 8})


def test_a_radius_beyond_any_two_images_is_refused(no_search):
    found = refusal(run, attacks.PGD(), logits, 1, jaxdef.L2(128))
    assert found.facts["diameter"] == pytest.approx(48**0.5) and "--eps 128/255" in found.remedy
    dark = IMAGES[:16] / 255
    bright = jaxdef.normalised(logits, 0, 1 / 255)
    assert refusal(jaxdef.run, attacks.PGD(), bright, dark, LABELS[:16], THREAT).kind == "radius"


def _frozen_backbone(torch, logits, images):
    with torch.no_grad():
        features = logits(images)
    return features * torch.ones(4, requires_grad=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda: lambda x: logits(jax.lax.stop_gradient(x)),
        lambda: lambda x: logits(jnp.round(x * 255) / 255),
        lambda: module(_frozen_backbone),
        lambda: module(lambda torch, f, x: f(torch.tensor(x.detach().numpy()))),
    ],
    ids=range(4),
)
def test_a_gradient_that_is_cut_is_refused_before_the_search(build, no_search):
    assert refusal(run, attacks.PGD(), build(), 1).kind == "zero-gradient"


def test_a_gradient_that_is_zero_only_in_value_is_refused_after_it():
    def steps(x):
        return logits(with_gradient_of(x, 0 * x))

    assert [refusal(run, attacks.FGSM(), steps, n).kind for n in (2, 32)] == ["zero-gradient"] * 2
    naive = run(attacks.FGSM(), steps, allow="zero-gradient")
    assert naive.correct.tolist() == RIGHT[:32].tolist() != robust(32).tolist()


def test_an_image_at_which_the_relus_are_off_is_only_warned_of():
    def dead_relus(x):
        return jax.nn.relu(x - 0.9).sum((1, 2, 3))[:, None] * np.eye(4)[1] + np.eye(4)[0]

    assert kinds(run(attacks.FGSM(), dead_relus, 1))["masked-gradient"] == "warned"


def test_an_attack_on_scores_that_are_only_labels_is_refused(no_search):
    box = jaxdef.BlackBox(lambda x: np.eye(4)[logits(x).argmax(1)], 4, "logits")
    assert refusal(run, attacks.Square(), box).kind == "blind-scores"


MIXERS = {
    "extremes": lambda x: (x - x.min()) / (x.max() - x.min()),
    "maximum": lambda x: x / x.max(),
    "first": lambda x: x + 0.5 * (x - x[:1]),
}


@pytest.mark.parametrize("name", MIXERS)
def test_a_model_that_mixes_its_batch_is_refused_however_it_is_written(name):
    mix = MIXERS[name]
    for model in (lambda x: logits(mix(x)), module(lambda _, f, x: f(mix(x)))):
        assert refusal(judge, model, 1).kind == "mixed-batch"
    with pytest.raises(jaxdef.InputError, match="rest of its batch"):
        jaxdef.predict(model, IMAGES[:1])


def test_mixing_is_found_in_a_median_and_behind_a_callback(no_search):
    assert refusal(judge, lambda x: logits(x - jnp.median(x, 0)), 1).kind == "mixed-batch"
    box = jaxdef.BlackBox(lambda x: logits(x - x.mean() + 0.5), 4, "logits")
    assert refusal(run, attacks.RayS(), box, 64).kind == "mixed-batch"


def test_a_test_over_the_batch_and_statistics_of_one_image_are_no_mixing():
    def model(x):
        x = jnp.where(x.max() > 2, x / 255, x)
        return logits(x / x.max((1, 2, 3), keepdims=True))

    assert "mixed-batch" not in kinds(judge(model, 2))


def test_a_draw_that_tracing_freezes_is_refused():
    draws = np.random.default_rng(0)
    assert refusal(judge, lambda x: logits(x + draws.normal(0, 0.1, 3)), 2).kind == "frozen-draw"
