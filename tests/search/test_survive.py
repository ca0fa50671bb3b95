"""With `survive`, verdicts are those that a user gets by saving each example with Pillow."""

import csv
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import L2, InputError, Linf, attacks
from jaxdef.attacks.transfer.base import WarpWrapper
from jaxdef.cli import main
from jaxdef.core.jpeg import Jpeg
from jaxdef.testing.toy import toy_problem
from tests.core.test_jpeg import saved_and_opened

MODEL, IMAGES, LABELS = toy_problem(16, (10, 12, 3))
QUALITY, SURVIVE, THREAT = 80, "jpeg:80", Linf(2 / 255)
PGD = attacks.PGD(steps=10)


def scores(images):
    return (images.reshape(len(images), -1) - 0.5) @ MODEL.weights


def answers(images, quality=QUALITY):
    return scores(saved_and_opened(images, quality)).argmax(1)


def margins(images):
    found, is_true = scores(saved_and_opened(images, QUALITY)), np.eye(4, dtype=bool)[LABELS]
    return found[is_true] - np.where(is_true, -np.inf, found).max(1)


def assert_holds_in_a_file(outcome, threat):
    np.testing.assert_array_equal(outcome.prediction, answers(outcome.x_adv))
    np.testing.assert_allclose(outcome.x_adv * 255, np.round(outcome.x_adv * 255), atol=1e-3)
    order = np.inf if isinstance(threat, Linf) else 2
    lengths = np.linalg.norm((outcome.x_adv - IMAGES).reshape(len(IMAGES), -1), order, axis=1)
    assert lengths.max() <= threat.eps + 1e-6
    assert outcome.success[answers(IMAGES) == LABELS].any() and not outcome.vanished.any()


@pytest.mark.parametrize("threat", [THREAT, L2(0.1)])
def test_a_gradient_attack_stops_only_at_a_success_that_holds(threat):
    outcome = jaxdef.run(PGD, MODEL, IMAGES, LABELS, threat, survive=SURVIVE)
    assert_holds_in_a_file(outcome, threat)
    assert outcome.queries[outcome.success].max() < 10


def test_a_black_box_is_searched_through_the_codec():
    box = jaxdef.BlackBox(scores, 4, returns="logits")
    outcome = jaxdef.run(attacks.Square(queries=60), box, IMAGES, LABELS, THREAT, survive=SURVIVE)
    assert_holds_in_a_file(outcome, THREAT)


def test_what_compression_alone_breaks_is_a_clean_mistake_and_is_not_attacked():
    outcome = jaxdef.run(PGD, MODEL, IMAGES, LABELS, THREAT, survive="jpeg:30")
    lost = answers(IMAGES, 30) != LABELS
    assert 0 < lost.sum() < len(lost)
    np.testing.assert_array_equal(outcome.clean_prediction, answers(IMAGES, 30))
    np.testing.assert_array_equal(outcome.uncompressed_prediction, LABELS)
    assert not outcome.distance[lost].any() and not outcome.queries[lost].any()
    assert "before compression: 100.0% correct" in repr(outcome)
    assert f"of {(~lost).sum()} correct" in repr(outcome)
    assert not outcome.warnings  # The loss of accuracy is not taken for a fault of the set-up.


def test_craft_goes_on_past_the_first_success_and_judge_agrees():
    first = jaxdef.run(PGD, MODEL, IMAGES, LABELS, THREAT, survive=SURVIVE)
    examples = jaxdef.craft(PGD, MODEL, IMAGES, LABELS, THREAT, survive=SURVIVE)
    assert (
        margins(examples)[first.success].mean() < 1.5 * margins(first.x_adv)[first.success].mean()
    )
    judged = jaxdef.judge(MODEL, IMAGES, LABELS, examples, THREAT, survive=SURVIVE)
    np.testing.assert_array_equal(judged.prediction, answers(examples))
    np.testing.assert_array_equal(judged.clean_prediction, answers(IMAGES))


def test_a_transfer_attack_warps_the_compressed_image():
    class Shifted(WarpWrapper):
        def _warp(self, key, image):
            return jnp.roll(image, 3, 1)

    def loss(image, label):
        shown = jnp.roll(Jpeg(QUALITY)(image), 3, 1)
        return jaxdef.Untargeted(label).loss(scores(shown[None])[0])

    attack = Shifted(base=attacks.FGSM())
    examples = jaxdef.craft(attack, MODEL, IMAGES, LABELS, THREAT, survive=SURVIVE)
    gradients = jax.jit(jax.vmap(jax.grad(loss)))(IMAGES, LABELS)
    assert (np.sign(examples - IMAGES) == np.sign(gradients)).mean() > 0.99


def test_judge_holds_the_rounded_example_to_the_radius():
    examples, threat = IMAGES + np.float32(0.6 / 255), Linf(0.7 / 255)
    with pytest.raises(InputError, match="rounded to 8 bits first"):
        jaxdef.judge(MODEL, IMAGES, LABELS, examples, threat, survive=SURVIVE)


def test_a_success_that_another_jpeg_library_undoes_is_searched_to_the_end(monkeypatch):
    monkeypatch.setattr(Jpeg, "with_pillow", lambda _, x: np.uint8(saved_and_opened(x, 85) * 255))
    early, whole = (
        jaxdef.run(PGD, MODEL, IMAGES, LABELS, THREAT, survive=SURVIVE, stop_early=x)
        for x in (True, False)
    )
    assert (early.queries[early.success] == 10).any()
    assert early.success[whole.success].all()


@pytest.mark.parametrize("value", ["jpeg", "jpeg:0", "jpeg:101", "jpeg:7.5", "png:3", "", 75, True])
def test_a_bad_value_is_refused_before_the_model_is_opened(value):
    with pytest.raises(InputError, match="write jpeg:QUALITY"):
        jaxdef.evaluate("pgd", "no-such-model", IMAGES, LABELS, THREAT, survive=value)


def test_images_that_jpeg_cannot_hold_are_refused():
    model, images, labels = toy_problem(4, (4, 4, 2))
    with pytest.raises(InputError, match="gray or RGB"):
        jaxdef.run(PGD, model, images, labels, THREAT, survive=SURVIVE)


@pytest.mark.slow
def test_auto_finds_planted_breaks_and_does_not_take_the_codec_for_a_defense(network, right):
    auto = attacks.Auto(queries=200, side_work="none")
    outcome = jaxdef.run(
        auto, network, right.pixels, right.labels, Linf(4 / 255), survive="jpeg:50"
    )
    saved = jaxdef.predict(network, saved_and_opened(outcome.x_adv, 50)).label
    np.testing.assert_array_equal(outcome.prediction, saved)
    assert outcome.attack_test.result == "passed"
    assert not (outcome.findings or outcome.remedies or outcome.warnings)
    # The labels bore out the scores, so no attack by labels had to check them.
    assert "short-adba" not in [name for name, *_ in outcome.passes]


@pytest.mark.slow
def test_the_command_records_the_codec_and_reuses_no_result_of_another(network, tmp_path):
    jaxdef.save(tmp_path / "model", network)
    out, pixels = tmp_path / "run", jaxdef.load_data("sample").test.pixels
    command = f"evaluate --model {tmp_path}/model --data sample --limit 32 --out {out} "
    command += "--attacks pgd --set pgd.steps=5 --norm linf --eps 4/255 --survive"
    for quality in 90, 2:
        main([*command.split(), f"JPG:{quality}"])
        stored = np.load(out / "adversarial" / "pgd.npz")
        clean = pixels[stored["index"]]
        for name, shown in {
            "prediction": saved_and_opened(stored["x_adv"], quality),
            "clean_prediction": saved_and_opened(clean, quality),
            "uncompressed_prediction": clean,
        }.items():
            np.testing.assert_array_equal(stored[name], jaxdef.predict(network, shown).label)
    assert (stored["clean_prediction"] != stored["uncompressed_prediction"]).any()
    assert json.loads((out / "run.json").read_text())["settings"]["survive"] == "jpeg:2"
    page = (out / "report.html").read_text()
    assert "after JPEG at quality 2." in page and "Before compression" in page
    rows = csv.DictReader((out / "results.csv").read_text().splitlines())
    (share,) = (float(x["value"]) for x in rows if x["metric"] == "uncompressed_accuracy")
    assert share == pytest.approx((stored["uncompressed_prediction"] == stored["label"]).mean())
