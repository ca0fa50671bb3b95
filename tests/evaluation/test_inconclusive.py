"""What a run says of an attack that proved too weak, and of why a defense fell."""

import csv
import json

import numpy as np
import pytest

import jaxdef
from jaxdef.cli import main
from jaxdef.engine.judge import judge_examples
from jaxdef.evaluation import model_evaluation
from jaxdef.evaluation.attacker import Attacker
from jaxdef.report.evaluation.findings import findings
from jaxdef.search.conclusive import AttackTest

IMAGES = np.random.default_rng(0).random((16, 8, 8, 1), np.float32)
WEIGHTS = np.random.default_rng(1).normal(size=(64, 2)).astype(np.float32)
THREAT = jaxdef.Linf(0.1)


def linear(images):
    return (images.reshape(len(images), -1) - 0.5) @ WEIGHTS


def black_box():
    return jaxdef.BlackBox(linear, num_classes=2, returns="logits", version="1")


LABELS = linear(IMAGES).argmax(1)


@pytest.fixture
def scripted(monkeypatch):
    """In each of two chunks, an attack changes no image, and reports the fields given for it."""
    fields = {}

    def attack(_, pair, judge, on_verdict):
        outcome = judge_examples(judge, judge.images, pair.threat, random=False)
        return outcome.replace(**fields.get(pair.name, {}))._concluded()

    monkeypatch.setattr(Attacker, "attack", attack)
    monkeypatch.setattr(model_evaluation, "chunk_size", lambda *_: 8)
    return fields


def accuracy_metrics(results):
    return {x.attack: x.metric for x in results.rows if x.metric.endswith("correct_rate")}


@pytest.mark.slow
def test_only_a_strong_attack_makes_the_worst_case_conclusive(scripted):
    # Neither chunk fails the test alone, and together they do.
    scripted["pgd"] = {"attack_test": AttackTest(4, 1)}
    scripted["bim"] = {"attack_test": AttackTest(4, 4)}
    assert AttackTest(4, 1).result == "undecided"
    weak, sound = "inconclusive_correct_rate", "correct_rate"
    for other, worst in ("fgsm", weak), ("bim", sound), ("auto", sound):
        results = jaxdef.evaluate(["pgd", other], linear, IMAGES, LABELS, THREAT)
        assert accuracy_metrics(results) == {"pgd": weak, other: sound, "all": worst}
        assert "pgd is inconclusive: it left 16 of 16 images" in " ".join(repr(results).split())

    grid = jaxdef.evaluate("pgd", linear, IMAGES, LABELS, [THREAT, jaxdef.Linf(0.2)])
    assert grid._tables()[0].rows[0][2:] == ["inconclusive (1.000)"] * 2
    assert "inconclusive at L∞ 0.1" in findings(grid._run())[0]
    allowed = jaxdef.evaluate("pgd", linear, IMAGES, LABELS, THREAT, allow="weak-attack")
    assert not allowed.inconclusive and "found only 2 of 8" in allowed.warnings[-1]


@pytest.mark.slow
def test_a_skipped_and_an_undecided_test_are_rows(scripted, tmp_path, with_report):
    scripted["pgd"] = {"attack_test": AttackTest(skipped="it takes 3 images")}
    scripted["bim"] = {"attack_test": AttackTest(4, 3)}
    jaxdef.evaluate(["pgd", "bim"], linear, IMAGES, LABELS, THREAT, out=tmp_path)
    rows = [x for x in jaxdef.Results.load(tmp_path).rows if x.metric.startswith("attack_test")]
    assert [(x.attack, x.metric, x.value, x.n) for x in rows] == [
        ("pgd", "attack_test_skipped", 0, 0),
        ("bim", "attack_test_undecided", 0.75, 8),
    ]


@pytest.mark.slow
def test_the_explanation_survives_chunks_the_cache_and_the_folder(scripted, tmp_path):
    scripted["auto"] = {
        "findings": ("the gradient is cut at JPEG",),
        "passes": (("inner", 8, 3),),
        "remedies": (("inner", "it attacked the network alone"),),
        "naive": (7, 8),
        "resubmitted": np.arange(8) < 2,
        "attack_test": AttackTest(4, 4),
    }
    for _ in range(2):
        jaxdef.evaluate("auto", linear, IMAGES, LABELS, THREAT, out=tmp_path)
    results = jaxdef.Results.load(tmp_path)
    for text in " ".join(findings(results._run())), " ".join(repr(results).split()):
        for expected in (
            "the gradient is cut at JPEG",
            "it attacked the network alone",
            "naive gradient attack leaves 14 of 16 images",
            "10 times succeeds on 4 of 16 images",
            "passed the attack test: it found 8 of 8",
        ):
            assert expected in text
    (test,) = results.select(metric="attack_test_passed").rows
    assert (test.value, test.n) == (1, 8)
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["format_version"] == 1 and record["stages"]["auto"]["reused"]


@pytest.mark.slow
def test_labels_alone_give_no_robust_accuracy_in_l1(tmp_path, monkeypatch):
    monkeypatch.setattr(model_evaluation, "chunk_size", lambda *_: 8)
    auto = jaxdef.attacks.Auto(access="labels", effort="quick", queries=400, side_work="none")
    arguments = auto, linear, IMAGES, LABELS, jaxdef.L1(0.01)
    results = jaxdef.evaluate(*arguments, out=tmp_path)
    assert results.details["inconclusive"] == {"auto": ["labels-only"]}
    assert not jaxdef.evaluate(*arguments, out=tmp_path, allow="labels-only").inconclusive


@pytest.mark.slow
def test_too_few_queries_give_no_robust_accuracy(tmp_path, capsys, with_report):
    # A linear model's break is known in closed form, and at this radius every image has one.
    margins = np.abs(np.diff(linear(IMAGES)))
    assert (margins < 0.15 * np.abs(np.diff(WEIGHTS)).sum()).all()
    np.savez(tmp_path / "data.npz", x_test=IMAGES, y_test=LABELS)
    command = ["evaluate", "--model", f"{__file__}:black_box", "--data", f"{tmp_path}/data.npz"]
    command += ["--eps", "0.15", "--effort", "quick", "--queries", "100", "--out", f"{tmp_path}/r"]
    command += ["--norm", "linf", "--attacks", "auto", "--set", "auto.sweep_images=0"]

    def metrics():
        with (tmp_path / "r/results.csv").open() as file:
            return {row["metric"] for row in csv.DictReader(file) if row["attack"] != "none"}

    with pytest.raises(SystemExit, match="4"):
        main(command)
    assert "inconclusive (" in capsys.readouterr().out
    assert "inconclusive_correct_rate" in metrics()
    assert not metrics() & {"correct_rate", "success_rate", "defense_accuracy"}
    page = (tmp_path / "r/report.html").read_text()
    assert "accuracy under attack is not known" in page and "stay correct" not in page

    main([*command, "--allow", "late-breaks"])
    assert "correct_rate" in metrics()
    assert "holds only for that budget" in " ".join(capsys.readouterr().out.split())
