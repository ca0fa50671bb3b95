import csv
import json

import jax
import numpy as np
import pytest
from PIL import Image

import jaxdef
from jaxdef.cli import main
from jaxdef.studies import DetectionStudy
from jaxdef.studies.detection.ablations import balanced_rows
from jaxdef.studies.detection.comparison import ANALYSES, Comparison
from jaxdef.studies.detection.detectors import COMPARISONS, DETECTORS
from jaxdef.studies.detection.fitting import Fit, Fitted, head_recipe
from jaxdef.studies.detection.parts import describe_networks
from jaxdef.studies.detection.patches import PatchEffects
from jaxdef.studies.detection.presets import preset_for
from jaxdef.studies.detection.protocol import Protocol
from jaxdef.studies.detection.scoring import Scorer
from jaxdef.studies.detection.study import THREAT_MODELS
from jaxdef.studies.paper_figures import detection_figures


@pytest.fixture
def command(folder, detection_sizes):
    def with_arguments(*arguments):
        start = "detection", "--data", str(folder / "data.npz"), "--preset", "quick"
        sizes = [f"{name}={value}" for name, value in detection_sizes.items()]
        return [*start, *arguments, "--set", *sizes, "head_recipe.epochs=30"]

    return with_arguments


def read_rows(out):
    rows = csv.DictReader((out / "results.csv").read_text().splitlines())
    return {tuple(row.values())[:4]: float(row["value"]) for row in rows}


@pytest.mark.slow
@pytest.mark.usefixtures("_quick_umap")
def test_a_whole_study(folder, command, capsys):
    out, subjects = folder / "detection", ["lid", "frd-base-amp", "control-base"]
    chosen = ["--attacks", "fgsm", "pgd-linf", "--threat-models", "white-box", "sm-nt", "em-at"]
    analyses = [x for x in ANALYSES if x not in COMPARISONS]
    analyses += ["published-inputs"]
    whole = command("--out", str(out), *chosen, "--detectors", *subjects, "--analyses", *analyses)
    main([*whole, "--dry-run"])
    planned = [line.split()[0] for line in capsys.readouterr().out.splitlines()[:-2]]
    main(whole)
    assert list(json.loads((out / "run.json").read_text())["stages"]) == planned
    rows = read_rows(out)

    assert rows["frd-base-amp", "white-box", "pgd-linf", "auc"] > 0.7
    cells = [
        rows["lid", x, y, "auc"]
        for x in ("white-box", "sm-nt", "em-at")
        for y in ("fgsm", "pgd-linf")
    ]
    assert rows["lid", "all", "all", "auc"] == pytest.approx(np.mean(cells))
    gain = rows["frd-base-amp", "all", "all", "auc"] - np.mean(cells)
    assert rows["frd-base-amp", "all", "all", "gain_over_baselines"] == pytest.approx(
        gain, abs=1e-6
    )
    # The headline is a mean over test attacks, and the pooled figure stands beside it.
    each = [rows["lid", "white-box", x, "auc_on_attack"] for x in ("fgsm", "pgd-linf")]
    assert rows["lid", "white-box", "all", "auc"] == pytest.approx(np.mean(each))
    assert rows["lid", "white-box", "all", "pooled_auc"] != pytest.approx(np.mean(each))
    gain = [rows[x, "sm-extractor", "all", "shared_source_auc"] for x in subjects[1:]]
    found = rows["frd-base-amp", "sm-extractor", "all", "setting_gain_over_control"]
    assert found == pytest.approx(gain[0] - gain[1], abs=1e-6)
    assert rows["at-first", "white-box", "pgd-linf", "robust_accuracy"] < 0.9
    parts = {path.stem for path in (out / "report").iterdir()}
    assert {"detection", "real-attacks", "strengths", "similarity", "transfer-rate"} <= parts
    assert {"probe", "published-inputs", "gap", "settings", "patches", "layers", "umap"} <= parts
    assert {"gate", "shared-source", "newer-attacks", "adaptive"} <= parts

    # The saved guard gives the false alarms that the study reports.
    test, details = (
        np.load(folder / "data.npz")["x_test"][:32],
        json.loads((out / "run.json").read_text())["details"],
    )
    rejected = jaxdef.predict(jaxdef.load(out), test).label == jaxdef.ABSTAIN
    attack = details["chosen"][details["model"]]["training_attack"]
    assert rejected.mean() == rows[details["model"], "clean", attack, "false_alarm_rate"]
    Image.fromarray(test[0, ..., 0]).save(folder / "image.png")
    capsys.readouterr()
    main(["predict", "--model", str(out / "guards" / "lid"), str(folder / "image.png")])
    assert len(capsys.readouterr().out.split("\t")) == 3

    # A narrower run reuses the networks and examples, takes the VAEs, and drops stale guards.
    narrow = ["--detectors", "frd-base-amp", "--analyses", "none", "--vaes", str(out)]
    main(command("--out", str(out), *chosen, *narrow))
    stages = json.loads((out / "run.json").read_text())["stages"]
    assert all(x["reused"] for name, x in stages.items() if name.startswith(("train", "examples")))
    assert "train-vae-amplitude" not in stages and not (out / "guards" / "lid").exists()
    key = "frd-base-amp", "all", "all", "auc"
    assert read_rows(out)[key] == pytest.approx(rows[key], abs=0.01)


@pytest.mark.slow
def test_an_attack_that_never_succeeds_is_named(folder, command):
    chosen = ["--attacks", "fgsm", "--threat-models", "em-at", "--detectors", "lid"]
    with pytest.raises(SystemExit, match="no example of fitting-white-box fooled"):
        main([*command("--out", str(folder / "detection"), *chosen), "sign_radius=0.001"])


@pytest.mark.parametrize("given", [False, True])
def test_no_source_image_is_in_two_splits(sample, network, given):
    victim = network if given else jaxdef.studies.FromStudy(lambda study: network)
    study = DetectionStudy(sample, victim=victim, train_images=None)
    splits = Protocol(study, {}, {}).splits
    # A victim that comes trained has seen the whole training split.
    seen = sample.train if given else study.train
    groups = [seen, *(splits[x] for x in ("fitting", "calibration", "test"))]
    distinct = [{image.tobytes() for image in group.pixels} for group in groups]
    assert min(map(len, distinct)) > 30 and len(set.union(*distinct)) == sum(map(len, distinct))


@pytest.mark.parametrize(("radius", "warned"), [(0.3, True), (0.001, False)])
def test_a_robust_source_that_pgd_breaks_is_named(sample, network, radius, warned):
    study = DetectionStudy(sample, victim=network, radius=radius)
    study._built["at-first"] = network
    describe_networks(scorer := Scorer(Protocol(study, {}, {})))
    assert any("at-first was adversarially" in x for x in scorer.results.warnings) == warned


def test_test_images_are_dealt_out_among_attacks_and_source_models(sample, network):
    study = DetectionStudy(sample, victim=network, test_images=60, attack_images=10)
    protocol, sources = Protocol(study, study.attacks, {}), THREAT_MODELS["sm-nt"]
    dealt = [protocol.attacked("test", sources, x, y) for y in study.attacks for x in range(2)]
    assert {*map(len, dealt)} == {5} and sorted(np.concatenate(dealt)) == [*range(60)]
    assert len(protocol.attacked("fitting", sources, 0, "cw")) == len(protocol.splits["fitting"])


def test_the_paper_preset_has_the_authors_settings():
    preset, attacks = preset_for("paper", 10), preset_for("paper", 10).attacks()
    assert (preset.compare, preset.kl_weight, preset.pixel_kl_weight) == ("concatenated", 0, 0)
    assert (attacks["bim"][1].eps, attacks["cw"][1].eps) == (0.25, np.inf)
    assert [1 + preset_for("paper", x).deepfool.overshoot for x in (10, 100)] == [5, 50]
    sigmas = [preset.noise(name, threat) for name, (_, threat) in attacks.items()]
    assert sigmas == pytest.approx([0.0525, 0.0525, 0.0325, 0.0325, 0.026, 0.015])
    prd, frd = (object.__new__(x) for x in (jaxdef.detectors.PRD, jaxdef.detectors.FRD))
    recipes = [head_recipe(preset, *x) for x in ((frd, "cw"), (frd, "pgd-l2"), (prd, "deepfool"))]
    expected = [(0.01, 5e-3), (0.05, 5e-4), (0.01, 5e-4)]
    assert [(x.learning_rate, x.weight_decay) for x in recipes] == expected


def test_each_head_chooses_its_own_setting():
    def fits(choice, *areas):
        return {x: Fit(choice, None, *y, 0) for x, y in zip(("fgsm", "cw"), areas, strict=True)}

    candidates = [fits(("a",), (0.8, 0.99), (0.5, 0.5)), fits(("b",), (0.9, 0.95), (0.4, 0.9))]
    fitted = Fitted.choosing(object.__new__(jaxdef.detectors.Mahalanobis), candidates)
    assert [x.choice for x in fitted.heads.values()] == [("b",), ("a",)]
    assert {name: x.choice for name, x in fitted.gates.items()} == {"fgsm": ("a",)}


def test_patch_effects_on_a_linear_model():
    generator = np.random.default_rng(0)
    weights = generator.normal(size=(16, 16, 1)).astype(np.float32)
    clean = 0.5 + 0.02 * weights
    pair = np.stack([clean, clean - 0.1 * np.sign(weights)])
    model = jaxdef.Classifier(lambda w, x: ((x - 0.5) * w).sum((1, 2)) * np.array([1, -2]), weights)
    effects = jax.jit(PatchEffects.__call__)(PatchEffects(model), jax.random.key(0), pair[None])[0]
    expected = 0.1 * np.abs(weights).reshape(8, 2, 8, 2).sum((1, 3))
    np.testing.assert_allclose(effects[0], [expected, 2 * expected], atol=1e-4)

    old, new = np.fft.fft2(pair[:, :2, :2, 0])
    patch = np.fft.ifft2(np.abs(new) * np.exp(1j * np.angle(old))).real
    lowered = ((clean[:2, :2, 0] - patch) * weights[:2, :2, 0]).sum()
    assert effects[1, 0, 0, 0] == pytest.approx(max(lowered, 1e-3), abs=1e-4)


def test_ctr_balance_evens_both_cases_at_each_strength():
    strength = np.repeat(["weak", "strong"], 10)
    changed = np.concatenate([np.arange(10) < 8, np.arange(10) < 3])
    rows = balanced_rows(strength, changed, 0)
    assert len(set(rows)) == 10
    assert [changed[rows[strength[rows] == x]].sum() for x in ("weak", "strong")] == [2, 3]


@pytest.mark.parametrize("data", ["cifar10", "cifar100"])
def test_table_2_is_copied_whole(data):
    figures = detection_figures(data)
    for subject in [*DETECTORS][:11]:
        mean = np.mean([figures[subject, x, "all", "auc"] for x in THREAT_MODELS])
        misprinted = (data, subject) == ("cifar10", "prd-base")
        assert (abs(figures[subject, "all", "all", "auc"] - mean) > 2e-4) == misprinted


@pytest.mark.slow
def test_the_plan_follows_the_selection(folder):
    study = DetectionStudy(folder / "data.npz", held_out=150, latent=16, cd_latent=16)
    whole = Comparison(study, None, None, None, ANALYSES).plan().stages
    part = Comparison(study, ["frd-base-joint"], None, ["sm-nt"]).plan().stages
    assert {"train-vae-amplitude", "train-vae-phase", "train-nt-first"} <= part.keys()
    assert {"train-mae", "train-vae-pixel", "train-at-first"} <= whole.keys() - part.keys()
    assert {"train-mrd-vaes", "features-mrd-parts-fitting", "adaptive-adba"} <= whole.keys()
    assert sum(part.values()) < sum(whole.values())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--detectors", "frd"], "no detector named 'frd'"),
        (["--vaes", "."], "holds no VAEs"),
        (["--set", "reference_images=3"], "reference images lack the class"),
    ],
)
def test_bad_input_is_refused_before_any_work(folder, command, arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        main(command("--out", str(folder / "never"), *arguments))
    assert not (folder / "never").exists()
