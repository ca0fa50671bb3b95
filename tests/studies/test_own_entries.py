"""Anyone's defense, detector, attack, threat or victim is a row like the papers' own."""

import json
import re
import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import InputError, Linf, attacks, defenses, detectors, studies
from jaxdef.cli import main
from jaxdef.studies import planning
from jaxdef.studies.buzz import protocol
from jaxdef.studies.buzz.ranking import Ranking

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
SMALL = {"train_images": 256, "held_out": 100, "test_images": 64, "zone_points": 3, "queries": 30}


class Brightness(jaxdef.Detector):
    def __call__(self, key, images):
        return images[:, :2].mean((1, 2, 3))


class Linear(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.Dense(10)(images.reshape(len(images), -1))


@pytest.fixture
def study(sample, network):
    return studies.BuzzStudy(sample, victim=network, **SMALL)


def value(results, **columns):
    (row,) = results.select(**columns).rows
    return row.value


def test_a_row_has_the_figures_that_the_engine_gives_by_hand(study, network):
    mine, source = defenses.Threshold(network, 0.35), study.fit("source", seed=5)
    chosen = {"Short step": (attacks.FGSM(), Linf(0.25))}
    results = studies.rank_defenses(study, {"My Row": mine}, chosen, {"other": source})

    test = study.test[:64]
    plain, right = (jaxdef.predict(x, test.pixels).label == test.labels for x in (network, mine))
    attacked = test[np.flatnonzero(right)[:32]]
    examples = jaxdef.craft(attacks.FGSM(), source, attacked.pixels, attacked.labels, Linf(0.25))
    beta = (
        1
        - jaxdef.judge(mine, attacked.pixels, attacked.labels, examples, Linf(0.25)).success.mean()
    )
    assert 0 < beta < 1
    assert value(results, subject="my-row", threat_model="other", attack="short-step") == beta
    assert value(results, metric="delta") == pytest.approx(plain.mean() - right.mean() * beta)
    assert "Short step is FGSM, within 0.25 in linf" in " ".join(repr(results).split())


def test_a_transferred_example_outside_the_radius_does_not_count(study, network, monkeypatch):
    def rank(attack, threat):
        rows, chosen = {"vanilla": "vanilla"}, {"mine": (attack, threat)}
        results = studies.rank_defenses(study, rows, chosen, {"same": network})
        return value(results, attack="mine", metric="defense_accuracy")

    # DeepFool needs far more than this radius, and is held to it.
    assert rank(attacks.DeepFool(), jaxdef.L2(1e-4)) == 1
    monkeypatch.setattr(protocol, "craft", lambda attack, model, x, *more, **_: 1 - x / 255)
    with pytest.raises(InputError, match="beyond the radius"):
        rank(attacks.FGSM(), Linf(0.25))


def test_each_kind_of_entry_becomes_a_defense(study, network):
    assert study.defense(defenses.RandomResize()).defense is network
    guard = study.defense(Brightness())
    calibration = study.held_out.images[:25]
    assert guard.threshold == pytest.approx(np.quantile(Brightness()(None, calibration), 0.95))
    trained = study.defense(Linear(), "linear")
    assert (jaxdef.predict(trained, study.test.pixels).label == study.test.labels).mean() > 0.25
    assert len(study.defense("buzz-1-needs-1").members) == 1


def test_a_trainer_gets_floats_and_only_the_settings_that_it_leaves_open(study, network):
    calls = []

    def trainer(images, labels, recipe, seed=9, arch="mine", num_classes=None):
        calls.append((images.dtype, images.max(), recipe, seed, arch, num_classes))
        return network

    for entry in (trainer, trainer, partial(trainer, seed=3)):
        assert isinstance(study.defense(entry), jaxdef.Network)
    usual = np.float32, 1, study.preset.recipe
    assert calls == [(*usual, 0, "mine", 10), (*usual, 3, "mine", 10)]


def test_a_trainer_may_take_a_key_and_change_its_images_and_is_rerun_when_it_changes(
    study, network
):
    settings = {"scale": 255}

    def trainer(key, images, labels):
        images *= settings["scale"]
        return jaxdef.Classifier(lambda x, y: network(None, y).scores + 0 * x, images.max())

    first = study.defense(trainer)
    settings["scale"] = 2
    assert (first.params, study.defense(trainer).params) == (255, 2)
    with pytest.raises(InputError, match="needs rate"):
        study.defense(lambda images, labels, rate: network)


def test_a_global_seed_in_the_users_file_is_part_of_the_stages_key(tmp_path, sample, network):
    def drawn(seed):
        text = f"import numpy as np\nSEED = {seed}\nnp.random.seed(SEED)\n"
        (tmp_path / "mine.py").write_text(text + "def draw():\n    return np.random.rand(1)\n")
        study = studies.BuzzStudy(sample, cache=tmp_path)
        found = study.cached("draw", runpy.run_path(str(tmp_path / "mine.py"))["draw"])
        return found[0], study._stages.times["draw"]["reused"]

    first, again, other = drawn(1), drawn(1), drawn(22)
    assert again == (first[0], True) and other[0] != first[0]


def test_a_cascade_gets_the_radius_and_budget_that_its_members_would(study):
    chosen = {
        "asks": attacks.Cascade([attacks.RayS(), attacks.HopSkipJump(queries=9)]),
        "steps": attacks.Cascade([attacks.FGSM(), attacks.PGD()]),
        "least": attacks.DeepFool(),
    }
    ranking = Ranking(study, ["vanilla"], chosen, ["pure", "boundary", "white-box"])
    cascade, threat = ranking.attacks["asks"]
    assert [x.queries for x in cascade.attacks] == [30, 9] and (threat.name, threat.eps) == (
        "linf",
        0.1,
    )
    facing = {name: list(x) for name, _, x in ranking._facing()}
    assert facing == {"pure": ["steps", "least"], "boundary": ["asks"], "white-box": ["steps"]}


class Rounding(jaxdef.Transform):
    def __call__(self, key, images):
        return jnp.round(images * 7) / 7


class NaNOffTheGrid(jaxdef.Detector):
    def __call__(self, key, images):
        off = jnp.abs(images * 255 - jnp.round(images * 255)).max((1, 2, 3)) > 0.01
        return jnp.where(off, jnp.nan, -jnp.inf)


@pytest.mark.slow
def test_hard_steps_and_nan_scores_are_warned_of_even_from_the_cache(sample, network, tmp_path):
    rows = {"rounding": Rounding(), "nan": NaNOffTheGrid()}
    for _ in range(2):
        study = studies.BuzzStudy(sample, victim=network, cache=tmp_path, **SMALL)
        flat = defenses.Preprocess(Rounding(), network)
        results = studies.rank_defenses(study, rows, ["fgsm"], {"flat": flat, "same": network})
        assert (
            value(results, subject="nan", metric="gamma") == 0
            and "zones/rounding" in results.arrays
        )
        assert all(any(x in y for y in results.warnings) for x in ("gave NaN", "gradient"))
    assert all(x["reused"] for x in study._stages.times.values())
    guard, test = study.defense(NaNOffTheGrid()), study.test[:8]
    outcome = jaxdef.run(attacks.FGSM(), guard, test.pixels, test.labels, Linf(0.15))
    assert any("gave NaN" in x for x in outcome.warnings)


def test_a_detector_that_knows_the_held_out_images_is_warned_of(study):
    class Stranger(jaxdef.Detector):
        known: np.ndarray

        def __call__(self, key, images):
            return jnp.abs(images[:, None] - self.known).mean((2, 3, 4)).min(1) > 1e-4

    with pytest.warns(jaxdef.EvaluationWarning, match="rejects 100% of clean test images"):
        study.defense(Stranger(study.held_out.images))


def test_a_dry_run_lists_users_stages_and_hides_no_fault_of_theirs(study):
    rows = {"own": lambda images, labels, recipe=None: 1 / 0, "module": Linear()}
    plan = Ranking(study, rows, ["fgsm"], ["white-box"]).plan()
    assert str(plan).splitlines()[1].split() == ["train-own", "unknown"]
    assert plan.stages["train-module"] > 0 and not study._stages.times
    with pytest.raises(ZeroDivisionError):
        Ranking(study, {"bad": studies.FromStudy(lambda _: 1 / 0)}, None, None).plan()


def test_a_dry_run_leaves_a_calls_fixed_cost_out_of_its_rate(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def map_images(model, images, key, rewrite, indices=()):
        clock.now += 0.2 + 1e-5 * len(indices)

    monkeypatch.setattr(planning, "map_images", map_images)
    monkeypatch.setattr(planning, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    assert planning._timed(None, (28, 28, 1)) == pytest.approx(1e-5)


def test_one_stage_name_with_other_arguments_is_computed_anew(study):
    first, again, other = (study.cached("sum", np.cumsum, np.arange(x)) for x in (3, 3, 4))
    assert first is again and other.tolist() == [0, 1, 3, 6]


def test_attacks_go_to_the_threat_models_that_they_declare(study):
    ranking = Ranking(study, ["vanilla"], ["square", "rays", "apgd-ce", "auto"], None)
    facing = {name: list(chosen) for name, _, chosen in ranking._facing()}
    assert facing == {
        **{"pure": ["apgd-ce"], "mixed": ["apgd-ce"], "boundary": ["rays"]},
        **{"score-based": ["square"], "own-copy": ["apgd-ce"], "white-box": ["apgd-ce", "auto"]},
    }
    assert ranking.attacks["square"][0].queries == 30
    own = Ranking(study, ["vanilla"], {"long": attacks.Square(queries=77)}, None)
    assert own.attacks["long"][0].queries == 77


def test_a_service_is_ranked_under_the_attacks_that_it_allows(study, network):
    box = jaxdef.BlackBox(lambda x: x.mean((1, 2, 3)).astype(int), 10, returns="labels")
    results = studies.rank_defenses(study, {"box": box}, ["square", "rays"])
    assert {row.threat_model for row in results.rows} == {"clean", "boundary"}
    assert any("box has no square figures" in x for x in results.warnings)


def test_a_studys_batch_size_caps_what_a_model_is_shown(sample, network):
    sizes = []

    def ask(images):
        sizes.append(len(images))
        return images.mean((1, 2, 3)).astype(int)

    study = studies.BuzzStudy(sample, victim=network, batch_size=3, **SMALL)
    studies.rank_defenses(study, {"box": jaxdef.BlackBox(ask, 10)}, ["rays"])
    assert max(sizes) == 3


def test_a_model_with_its_classes_in_another_order_is_refused(study, network):
    shifted = jaxdef.Classifier(
        lambda x, y: x(None, y).scores[:, np.roll(np.arange(10), 1)], network
    )
    with pytest.raises(jaxdef.InputError, match=r"shifted: .* --classes FILE"):
        Ranking(study, {"shifted": shifted}, ["fgsm"], None)
    assert not Ranking(study, ["vanilla"], ["fgsm"], None).notes + study._warnings


@pytest.mark.parametrize(
    ("chosen", "cause"),
    [
        ({"defenses": ["buzz-3"]}, "no defense named 'buzz-3'"),
        ({"defenses": ["vanillat-high"]}, "no defense named"),
        ({"defenses": [Brightness()]}, "give each defense a name"),
        ({"defenses": {"A b": "vanilla", "a-B": "xie"}}, "named a-b, which is taken"),
        ({"defenses": {"few": lambda x: x.mean((1, 3))[:, :3]}}, "few: it has 3 outputs"),
        ({"defenses": {"text": 3}}, "text: the model is a int"),
        ({"defenses": {"kind": Brightness}}, "Brightness is a class"),
        ({"defenses": {}}, "no defense is chosen"),
        ({"attacks": {"mine": attacks.PGD}}, "PGD is a class"),
        ({"attacks": {"all": attacks.PGD()}}, "named all, which is taken"),
        ({"attacks": {"mine": (attacks.PGD(), jaxdef.L2())}}, "mine: PGD needs a finite radius"),
        ({"threat_models": ["adaptive"]}, "no threat model named 'adaptive'"),
        ({"threat_models": {"adaptive": "pure"}}, "rename it"),
    ],
)
def test_a_bad_entry_is_refused_before_anything_trains(sample, chosen, cause):
    study = studies.BuzzStudy(sample)
    with pytest.raises(InputError, match=cause):
        studies.rank_defenses(study, **chosen)
    assert not study._stages.times


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"preset": "fast"}, "no preset named"), ({"querys": 5}, "no setting named 'querys'")],
)
def test_an_unknown_preset_or_setting_is_refused(sample, options, cause):
    with pytest.raises(InputError, match=cause):
        studies.BuzzStudy(sample, **options)


def test_a_ready_detector_has_the_auc_of_its_own_scores(sample, network):
    study = studies.DetectionStudy(sample, victim=network, test_images=40, sign_radius=0.2)
    results = studies.compare_detectors(study, {"bright": Brightness()}, ["fgsm"], ["white-box"])
    test = study.test[
        np.flatnonzero(jaxdef.predict(network, study.test.pixels).label == study.test.labels)
    ][:40]
    inputs = attacks.FGSM(), network, test.pixels, test.labels, Linf(0.2)
    triples = detectors.make_triples(*inputs, noise=0.21)
    *normal, attacked = (
        Brightness()(None, x / 255) for x in (triples.clean, triples.noisy, triples.adversarial)
    )
    expected = jaxdef.auc(np.stack(normal, 1), attacked).value
    assert value(results, metric="auc", threat_model="all", attack="all") == pytest.approx(
        expected, abs=0.01
    )
    guard = studies.fit_guards(study, {"bright": Brightness()}, ["fgsm"])["bright"]
    assert isinstance(guard.detector, Brightness)


def shown(out):
    return (out / "report.html").read_text(encoding="utf-8"), jaxdef.Results.load(out)


@pytest.mark.slow
def test_the_manuals_four_examples_enter_the_buzz_study(tmp_path):
    defense, detector, attack, threat = (
        f"{EXAMPLES}/my_{x}.py:build" for x in ("defense", "detector", "attack", "threat")
    )
    command = ["buzz", "--data", "sample", "--preset", "quick", "--out", str(tmp_path)]
    command += ["--defenses", "vanilla", defense, detector, "--attacks", attack, threat]
    command += ["--threat-models", "pure", "boundary", "score-based", "--set"]
    main(command := [*command, *(f"{x}={y}" for x, y in SMALL.items())])
    page, results = shown(tmp_path)
    rows = {row.subject for row in results.select(metric="delta").rows}
    assert rows == {"vanilla", "my-defense-build", "my-detector-build"}
    for name in ("my-attack-build", "my-threat-build"):
        assert len(results.select(attack=name, metric="defense_accuracy").rows) == 3
    assert all(f">my-{x}-build<" in page for x in ("defense", "detector", "threat"))
    assert re.search(r">my-attack-build \([\d,]+ queries\)<", page)

    main(command)
    stages = json.loads((tmp_path / "run.json").read_text())["stages"]
    assert all(x["reused"] for x in stages.values()) and shown(tmp_path)[1].rows == results.rows


@pytest.mark.slow
def test_a_pytorch_victim_and_own_detector_and_threat_enter_the_detection_study(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "mine.py").write_text(VICTIM)
    victim, out = f"{tmp_path}/mine.py:build", tmp_path / "run"
    command = ["detection", "--data", "sample", "--preset", "quick", "--out", str(out)]
    command += ["--victim", victim, "--extractor", f"{EXAMPLES}/flax_linen.py:build"]
    command += [
        "--detectors",
        "lid",
        "prd-online",
        "control-online",
        f"{EXAMPLES}/my_detector.py:build",
    ]
    command += ["--attacks", "fgsm", f"{EXAMPLES}/my_threat.py:build", "--analyses", "none"]
    command += ["--threat-models", "white-box", f"{EXAMPLES}/jax_function.py:build"]
    command += ["--set", "train_images=256", "held_out=100", "test_images=40", "sign_radius=0.2"]
    main([*command, "latent=16", "refine=false", "lid_images=20", "head_recipe.epochs=2"])
    page, results = shown(out)
    assert len(results.select(metric="auc", threat_model="jax-function-build").rows) == 4 * 3
    assert results.select(metric="gain_over_control").rows[0].subject == "prd-online"
    assert ">my-detector-build<" in page and "my-threat-build" in page and "mine-build" in page

    model = runpy.run_path(str(tmp_path / "mine.py"))["build"]()
    guard, test = jaxdef.load(out / "guards/lid", model=model), jaxdef.load_data("sample").test[:40]
    attack = results.details["chosen"]["lid"]["training_attack"]
    alarms = (jaxdef.predict(guard, test.pixels).label == jaxdef.ABSTAIN).mean()
    assert alarms == value(results, subject="lid", attack=attack, metric="false_alarm_rate")
    study = studies.BuzzStudy("sample", victim=victim, **SMALL)
    assert study.defense(str(out / "guards/lid")).threshold == guard.threshold


VICTIM = """
import torch

import jaxdef


def build():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(1, 8, 5, 2), torch.nn.ReLU(), torch.nn.Flatten()
    layers += torch.nn.Linear(8 * 144, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)
    model, train = torch.nn.Sequential(*layers), jaxdef.load_data("sample").train[:500]
    images, labels = torch.tensor(train.images).permute(0, 3, 1, 2), torch.tensor(train.labels)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels.long()).backward()
        optimiser.step()
    return model.eval()
"""
