"""The programs in docs/examples do what their docstrings say."""

import csv
import functools
import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import jaxdef
from jaxdef.cli import main

EXAMPLES = Path(__file__).parent.parent / "docs/examples"


def evaluate(out, model, attack, *extra):
    flags = f"--data sample --norm linf --eps 0.1 --limit 16 --queries 200 --out {out}".split()
    main(["evaluate", "--model", f"{EXAMPLES}/{model}", "--attacks", attack, *flags, *extra])
    with (out / "results.csv").open() as file:
        return {(row["attack"], row["metric"]): row for row in csv.DictReader(file)}


def test_no_example_is_longer_than_40_lines():
    lengths = [len(path.read_text().splitlines()) for path in EXAMPLES.glob("*.py")]
    assert max(lengths) <= 40


@pytest.fixture(scope="module")
def attack_example(sample):
    """Attacks the model that the named example builds. Each model is attacked only once."""

    @functools.cache
    def attack(name):
        model, test = runpy.run_path(f"{EXAMPLES}/{name}.py")["build"](), sample.test[:16]
        bim = jaxdef.attacks.BIM(steps=5)
        return jaxdef.run(bim, model, test.pixels, test.labels, jaxdef.L2(1.0))

    return attack


@pytest.fixture
def trained_once(monkeypatch, network):
    """Two examples train the very network that the tests already share, so give them that one."""
    monkeypatch.setattr(jaxdef, "train", lambda images, labels, recipe: network)


LIBRARIES = {
    "flax_linen": "flax",
    "flax_nnx": "flax",
    "equinox_module": "equinox",
    "haiku_function": "haiku",
    "keras_model": "keras",
    "pytorch_module": "torch",
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_one_classifier_written_in_each_library_gets_the_same_examples(attack_example, name):
    pytest.importorskip(LIBRARIES[name])
    expected, found = attack_example("jax_function"), attack_example(name)
    assert 0 < expected.success.sum() < 16 and (found.prediction == expected.prediction).all()
    np.testing.assert_allclose(found.x_adv, expected.x_adv, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "first", "threat_model", "reused"),
    [
        ("build", "short-adba", "boundary", False),
        ("build_with_scores", "short-square", "score-based", True),
    ],
)
def test_auto_queries_a_python_function_and_reuses_only_a_versioned_one(
    tmp_path, function, first, threat_model, reused
):
    for _ in range(2):
        # So few queries would otherwise make the figure inconclusive.
        flags = "--allow=late-breaks", "--set", "auto.side_work=all"
        rows = evaluate(tmp_path, f"python_function.py:{function}", "auto", *flags)
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["details"]["passes"][0][0] == first
    assert record["stages"]["auto"]["reused"] == reused
    assert rows["auto", "correct_rate"]["threat_model"] == threat_model
    assert float(rows["all", "correct_rate"]["value"]) < float(
        rows["none", "clean_accuracy"]["value"]
    )
    assert np.load(tmp_path / "adversarial/auto.npz")["queries"].max() <= 200
    assert (tmp_path / "report/radii.png").exists()


@pytest.mark.slow
def test_an_attack_in_a_file_passes_its_checks_and_runs_from_the_command_line(tmp_path, capsys):
    runpy.run_path(f"{EXAMPLES}/my_attack.py", run_name="__main__")
    assert "passes" in capsys.readouterr().out
    rows = evaluate(tmp_path, "jax_function.py:build", f"{EXAMPLES}/my_attack.py:build")
    assert rows["my-attack-build", "success_rate"]["threat_model"] == "boundary"
    assert np.load(tmp_path / "adversarial/my-attack-build.npz")["queries"].max() == 200
    evaluate(tmp_path, "jax_function.py:build", "fgsm")
    assert [path.name for path in (tmp_path / "adversarial").iterdir()] == ["fgsm.npz"]


@pytest.mark.slow
def test_the_defense_example_abstains_and_then_falls(trained_once):
    outcome = runpy.run_path(f"{EXAMPLES}/my_defense.py", run_name="__main__")["outcome"]
    assert (outcome.clean_prediction == jaxdef.ABSTAIN).any() and outcome.wrong.mean() > 0.6


@pytest.mark.slow
def test_the_detector_example_stops_only_the_unaware_attack(trained_once):
    names = runpy.run_path(f"{EXAMPLES}/my_detector.py", run_name="__main__")
    assert names["unaware"].wrong.mean() + 0.3 < names["aware"].wrong.mean()


def test_the_threat_example_passes_its_checks(capsys):
    runpy.run_path(f"{EXAMPLES}/my_threat.py", run_name="__main__")
    assert capsys.readouterr().out == "L0(10) passes\n"


@pytest.mark.slow
def test_a_cascade_of_own_attacks_runs_from_the_command_line_within_an_own_threat(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import runpy\nfrom jaxdef import attacks\n"
        f"corners = runpy.run_path({str(EXAMPLES / 'my_attack.py')!r})['RandomCorners']\n"
        "def build():\n"
        "    return attacks.Cascade([corners(queries=5), attacks.PGD(steps=5)])\n"
    )
    flags = f"--data sample --eps 20 --limit 16 --out {tmp_path}/run".split()
    flags += [
        "--model",
        f"{EXAMPLES}/jax_function.py:build",
        "--norm",
        f"{EXAMPLES}/my_threat.py:build",
    ]
    main(["evaluate", "--attacks", f"{tmp_path}/mine.py:build", *flags])
    with (tmp_path / "run/results.csv").open() as file:
        assert {x["threat_model"] for x in csv.DictReader(file)} == {"clean", "white-box"}
    passes = json.loads((tmp_path / "run/run.json").read_text())["details"]["passes"]
    assert [name for name, *_ in passes] == ["random-corners", "pgd"] and passes[1][2] > 0
    (examples,) = (tmp_path / "run/adversarial").iterdir()
    assert np.load(examples)["distance"].max() == 20


@pytest.mark.slow
def test_auto_breaks_the_jpeg_defense_and_names_its_cut(tmp_path, capsys):
    pytest.importorskip("torch")
    settings = "--eps", "0.3", "--set", "auto.apart_images=0", "auto.sweep_images=0"
    flags = f"--data sample --limit 16 --attacks auto --norm linf --out {tmp_path}".split()
    main(["evaluate", "--model", f"{EXAMPLES}/jpeg_defense.py:build", *flags, *settings])
    printed = capsys.readouterr().out
    assert "Pillow's JPEG in `forward`" in printed and "leaves 0 of 16 images" in printed
