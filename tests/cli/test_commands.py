import csv
import json
import subprocess
import sys

import filelock
import numpy as np
import pytest

import jaxdef
from jaxdef.cli import main

MODEL_FILE = """
from pathlib import Path
import numpy as np

def build():
    weights = np.load(Path(__file__).with_name("weights.npy"))
    return lambda images: (images.reshape(len(images), -1) - 0.5) @ weights

def resized(side): ...
"""
ATTACK_FILE = """
import imported_helper, jaxdef, numpy as np

def build():
    weights = imported_helper.GAIN * np.load("surrogate.npy")
    surrogate = lambda images: images.reshape(len(images), -1) @ weights
    return jaxdef.attacks.Adaptive(base=jaxdef.attacks.FGSM(), surrogate=surrogate)
"""
FLOW_FILE = """
import jaxdef.adapters.checkpoints

def build():
    return jaxdef.attacks.CGAttack(flow=jaxdef.adapters.checkpoints.read_checkpoint({!r})[0])
"""
COIN_FILE = """
import jaxdef, numpy as np

def build():
    generator = np.random.default_rng(0)
    return jaxdef.BlackBox(lambda images: (generator.random(len(images)) < 0.3).astype(int), 2)
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    weights = generator.normal(size=(48, 4)).astype(np.float32)
    images = generator.integers(90, 166, (24, 4, 4, 3), np.uint8)
    labels = ((images.reshape(24, -1) / 255 - 0.5) @ weights).argmax(1)
    labels[2] = (labels[2] + 1) % 4
    np.save("weights.npy", weights)
    np.savez("data.npz", x_test=images, y_test=labels)
    (tmp_path / "my model.py").write_text(MODEL_FILE)


def evaluate(*extra, **changes):
    flags = {"model": "my model.py:build", "data": "data.npz", "attacks": "pgd", "norm": "linf"}
    flags |= {"eps": "2/255", "out": "out", **changes}
    words = {name: x.split() if name == "attacks" else [x] for name, x in flags.items()}
    main(["evaluate", *(x for name in words for x in (f"--{name}", *words[name])), *extra])
    with open("out/results.csv") as file:  # noqa: PTH123
        return {(row["attack"], row["metric"]): row for row in csv.DictReader(file)}


def record(tmp_path):
    return json.loads((tmp_path / "out/run.json").read_text())


@pytest.mark.slow
@pytest.mark.usefixtures("with_report")
def test_evaluate_writes_the_contracts_files(tmp_path, capsys):
    rows = evaluate("--queries", "40", "--limit", "20", "--set", "pgd.steps=7", attacks="pgd rays")
    data, examples = np.load("data.npz"), {}
    for name, budget in (("pgd", 7), ("rays", 40)):
        found = examples[name] = dict(np.load(f"out/adversarial/{name}.npz"))
        change = np.abs(found["x_adv"] - data["x_test"][:20] / 255).max((1, 2, 3))
        logits = (found["x_adv"].reshape(20, -1) - 0.5) @ np.load("weights.npy")
        np.testing.assert_array_equal(found["label"], data["y_test"][:20])
        np.testing.assert_array_equal(found["prediction"], logits.argmax(1))
        np.testing.assert_array_equal(found["success"], found["prediction"] != found["label"])
        np.testing.assert_allclose(found["distance"], change, atol=1e-6)
        assert change.max() <= 2 / 255 + 1e-6 and found["queries"].max() == budget
        assert float(rows[name, "wrong_rate"]["value"]) == found["success"].mean()

    survivors = ~examples["pgd"]["success"] & ~examples["rays"]["success"]
    assert 0 < float(rows["all", "correct_rate"]["value"]) == survivors.mean() < 0.95
    clean = rows["none", "clean_accuracy"]
    assert (clean["subject"], clean["value"], clean["n"]) == ("my-model-build", "0.95", "20")
    assert record(tmp_path)["settings"]["attacks"]["pgd"]["steps"] == 7
    assert "worst case" in capsys.readouterr().out
    assert "data:image/png" in (tmp_path / "out/report.html").read_text()


def test_repeated_lists_are_joined(tmp_path):
    evaluate(
        *("--set", "pgd.steps=3", "bim.steps=4", "--attacks=bim", "--limit", "5"),
        *("--set", "pgd.step_size=0.5", "bim.steps=2"),
    )
    pgd, bim = record(tmp_path)["settings"]["attacks"].values()
    assert (pgd["steps"], pgd["step_size"], bim["steps"]) == (3, 0.5, 2)


@pytest.mark.slow
def test_a_changed_radius_model_or_data_is_never_answered_from_the_cache(tmp_path):
    def reused(**changes):
        evaluate(**changes)
        return record(tmp_path)["stages"]["pgd"]["reused"]

    assert [reused(), reused(), reused(eps="0.01")] == [False, True, False]
    weights = np.load("weights.npy")
    weights[0, 0] += 1e-3
    np.save("weights.npy", weights)
    assert not reused()
    data = dict(np.load("data.npz"))
    data["x_test"][-1, 0, 0, 0] += 1
    np.savez("data.npz", **data)
    assert not reused()
    evaluate(attacks="fgsm")
    assert [path.name for path in (tmp_path / "out/adversarial").iterdir()] == ["fgsm.npz"]


@pytest.mark.slow
def test_a_change_in_an_imported_module_or_a_surrogate_is_never_answered_from_the_cache(tmp_path):
    (tmp_path / "imported_helper.py").write_text("GAIN = 1")
    (tmp_path / "attack.py").write_text(ATTACK_FILE)

    def reused():
        evaluate(attacks="fgsm attack.py:build")
        return [stage["reused"] for stage in record(tmp_path)["stages"].values()]

    np.save("surrogate.npy", np.load("weights.npy"))
    assert [reused(), reused()] == [[False, False], [True, True]]
    np.save("surrogate.npy", -np.load("weights.npy"))
    assert reused() == [True, False]
    (tmp_path / "imported_helper.py").write_text("GAIN = 0.5")
    assert reused() == [True, False]


def test_two_attack_files_of_one_name_are_refused(tmp_path):
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mine.py").write_text("from jaxdef.attacks import FGSM as build")
    with pytest.raises(SystemExit, match="both be saved as mine-build"):
        evaluate(attacks="a/mine.py:build b/mine.py:build")


@pytest.mark.slow
@pytest.mark.usefixtures("with_report")
def test_auto_from_a_file_is_plotted(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import jaxdef\nbuild = lambda: jaxdef.attacks.Auto(steps=5, sweep_images=4)"
    )
    evaluate("--queries", "25", "--limit", "4", attacks="mine.py:build")
    assert (tmp_path / "out/report/radii.png").exists()


@pytest.mark.slow
def test_more_attacks_give_no_more_chance_successes(tmp_path):
    (tmp_path / "coin.py").write_text(COIN_FILE)
    np.savez("data.npz", x_test=np.zeros((400, 4, 4, 3), np.uint8), y_test=np.zeros(400, int))
    rows = evaluate("--queries", "1", model="coin.py:build", attacks="rays hsja")
    assert float(rows["all", "correct_rate"]["value"]) == pytest.approx(0.7, abs=0.07)


def test_a_model_that_holds_a_key_is_evaluated(tmp_path):
    wrapped = "jaxdef.Classifier(lambda key, x: build()(x), jax.random.key(0))"
    source = f"import jax, jaxdef{MODEL_FILE}def keyed(): return {wrapped}"
    (tmp_path / "keyed.py").write_text(source)
    keyed, plain = evaluate(model="keyed.py:keyed"), evaluate()
    assert keyed["all", "correct_rate"]["value"] == plain["all", "correct_rate"]["value"]


def test_targeted_eight_bit_transfer_from_an_ensemble():
    sources = "--sources", "my model.py:build", "my model.py:build"
    rows = evaluate("--targeted", "--eight-bit", *sources, eps="0.2")
    found = np.load("out/adversarial/pgd.npz")
    assert rows["pgd", "success_rate"]["threat_model"] == "pure"
    assert (found["prediction"] == found["target"]).all() and (
        found["target"] != found["label"]
    ).all()
    np.testing.assert_allclose(found["x_adv"] * 255, np.round(found["x_adv"] * 255), atol=1e-3)


def test_an_attack_that_corrects_a_wrong_image_does_not_improve_the_worst_case(tmp_path):
    (tmp_path / "opposite.py").write_text(MODEL_FILE.replace("@ weights", "@ -weights"))
    rows = evaluate("--sources", "opposite.py:build", eps="0.2")
    assert float(rows["pgd", "correct_rate"]["value"]) == 1
    assert rows["all", "correct_rate"]["value"] == rows["none", "clean_accuracy"]["value"]


def test_a_source_with_a_masked_gradient_is_refused(tmp_path):
    (tmp_path / "flat.py").write_text(MODEL_FILE.replace("(images.", "(images.round()."))
    with pytest.raises(SystemExit, match=r"About the sources: .* masked"):
        evaluate("--sources", "flat.py:build")


def test_train_then_evaluate(sample):
    train, test = sample.train[:1000], sample.test[:100]
    arrays = {"x_train": train.pixels, "y_train": train.labels}
    np.savez("small.npz", x_test=test.pixels, y_test=test.labels, **arrays)
    main(["train", "--data", "small.npz", "--arch", "small-cnn", "--epochs", "2", "--out", "net"])
    accuracy = (jaxdef.predict(jaxdef.load("net"), test.pixels).label == test.labels).mean()
    rows = evaluate(model="net", data="small.npz", eps="0.2")
    assert float(rows["none", "clean_accuracy"]["value"]) == accuracy > 0.6
    assert float(rows["all", "correct_rate"]["value"]) < 0.1


@pytest.mark.parametrize(
    ("extra", "changes", "message"),
    [
        ((), {"eps": "8"}, "8/255"),
        ((), {"eps": "1/0"}, "write a number"),
        ((), {"attacks": "pgd nope"}, "no attack is named 'nope'"),
        ((), {"attacks": "cw"}, "use l2"),
        ((), {"model": "my model.py:missing"}, "no function named 'missing'"),
        ((), {"model": "my model.py"}, "as in my model.py:build"),
        ((), {"model": "my model.py:resized"}, "must take no arguments"),
        ((), {"model": "gone"}, "gone is not a folder"),
        ((), {"data": "sample"}, r"fails on a batch of shape \(1, 28, 28, 1\)"),
        ((), {"out": "data.npz"}, "is a file"),
        (("--limit", "0"), {}, "--limit is 0"),
        (("--set", "pgd.stepz=3"), {}, "not one of: steps, step_size"),
        (("--set", "pgd.steps=2.5"), {}, "whole number"),
        (("--set", "pgd.steps=0"), {}, "at least 1"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(tmp_path, extra, changes, message):
    with pytest.raises(SystemExit, match=message) as stop:
        evaluate(*extra, **changes)
    assert "\n" not in stop.value.code and not (tmp_path / "out").exists()


def test_a_folder_in_use_is_refused(tmp_path):
    (tmp_path / "out/stages").mkdir(parents=True)
    with filelock.FileLock("out/stages/.lock"), pytest.raises(SystemExit, match="another run"):
        evaluate()


def test_help_imports_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxdef", "evaluate", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--eps" in result.stdout and "jaxlib" not in result.stderr


@pytest.mark.slow
def test_cg_trains_its_flow_on_the_sources_and_then_queries(tmp_path):
    with pytest.raises(SystemExit, match="--sources"):
        evaluate(attacks="cg")
    data = np.load("data.npz")
    np.savez("both.npz", x_train=data["x_test"], y_train=data["y_test"], **data)
    rows = evaluate(
        attacks="cg", sources="my model.py:build", data="both.npz", eps="0.2", queries="30"
    )
    assert rows["cg", "success_rate"]["threat_model"] == "score-based"
    assert float(rows["cg", "success_rate"]["value"]) > 0.5
    assert 1 <= np.load("out/adversarial/cg.npz")["queries"].max() <= 30

    (flow,) = tmp_path.glob("out/stages/train-flow*")
    (tmp_path / "mine.py").write_text(FLOW_FILE.format(str(flow)))
    again = evaluate(attacks="mine.py:build", eps="0.2", queries="30")
    assert again["mine-build", "success_rate"]["value"] == rows["cg", "success_rate"]["value"]
