"""Accuracy against radius from one run, on a linear model whose curve is known."""

import csv

import numpy as np
import pytest

import jaxdef
from jaxdef import L2, EvaluationWarning, InputError, Results
from jaxdef.attacks import FGSM, FMN, DeepFool
from jaxdef.search.accuracy_curve import minimal_within
from jaxdef.testing.toy import toy_problem

TOY, IMAGES, ANSWERS = toy_problem(12, classes=2)
LABELS = np.where(np.arange(12) < 2, 1 - ANSWERS, ANSWERS)
NORMAL = TOY.weights[:, 0] - TOY.weights[:, 1]
EXACT = abs((IMAGES.reshape(12, -1) - 0.5) @ NORMAL) / np.linalg.norm(NORMAL) * (LABELS == ANSWERS)
BETWEEN = np.convolve(np.unique(EXACT), [0.5, 0.5], "valid")
RADIUS = float(BETWEEN[5])
FLAT = TOY.replace(weights=0 * TOY.weights, bias=np.float32([1, 0]))
ATTACKS = {"fmn": FMN(), "coarse": DeepFool(overshoot=0.5)}


def run(attack=ATTACKS["fmn"], model=TOY, eps=np.inf, **options):
    return jaxdef.run(attack, model, IMAGES, LABELS, L2(eps), **options)


def evaluate(attacks=ATTACKS, model=TOY, threats=None, **options):
    return jaxdef.evaluate(attacks, model, IMAGES, LABELS, threats or L2(), **options)


def curves(results):
    return {x.removeprefix("least/"): y for x, y in results.arrays.items() if "least/" in x}


def test_one_run_gives_the_exact_accuracy_at_every_radius():
    outcome, radii = run(), np.array([0, *BETWEEN, np.inf])
    np.testing.assert_array_equal(outcome.accuracy_at(radii), (radii[:, None] < EXACT).mean(1))
    assert outcome.accuracy_at(0) == 10 / 12
    assert outcome.accuracy_at(outcome.distance.max()) == 0
    assert outcome.accuracy_at(RADIUS) == run(eps=RADIUS).correct.mean()
    for bad in -1, [0.1, np.nan], "8/255":
        with pytest.raises(InputError, match="radi"):
            outcome.accuracy_at(bad)


def test_a_whole_search_serves_up_to_its_radius():
    outcome = run(eps=RADIUS, stop_early=False)
    np.testing.assert_array_equal(outcome.accuracy_at(BETWEEN[:6]), np.arange(10, 4, -1) / 12)
    with pytest.raises(InputError, match="the attack's own"):
        outcome.accuracy_at(1.1 * RADIUS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")
def test_distances_that_are_not_minimal_give_no_curve():
    noisy = TOY.replace(error_rate=0.3)
    for outcome in (
        run(eps=RADIUS),
        run(FGSM(), eps=RADIUS, stop_early=False),
        run(model=noisy, eps=RADIUS, stop_early=False),
    ):
        with pytest.raises(InputError, match="not minimal"):
            outcome.accuracy_at(0.01)
    blinded = jaxdef.attacks.Blinded(base=jaxdef.attacks.TtBA())
    assert not minimal_within(blinded, L2(RADIUS), False, False)
    assert not curves(evaluate(FMN(), threats=L2(RADIUS)))
    assert not curves(evaluate(FMN(), noisy, L2(RADIUS), stop_early=False))
    assert not curves(evaluate(FMN(), sources=TOY))


@pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")
@pytest.mark.usefixtures("with_report")
def test_images_with_no_example_stay_correct_with_a_warning(tmp_path):
    missing = (LABELS == 0).sum()
    with pytest.warns(EvaluationWarning, match=f"No example was found for {missing} of 12"):
        assert run(model=FLAT, allow="zero-gradient").accuracy_at(np.inf) == missing / 12
    results = evaluate(FMN(), FLAT, out=tmp_path, allow="zero-gradient")
    assert any(x.startswith("fmn: No example was found") for x in results.warnings)
    assert "is not reached" in (tmp_path / "report.html").read_text()


@pytest.mark.usefixtures("with_report")
def test_evaluate_stores_each_curve_and_the_lowest(tmp_path):
    evaluate(out=tmp_path)
    found = curves(Results.load(tmp_path))
    np.testing.assert_allclose(found["coarse"], 1.5 * EXACT, rtol=0.01, atol=1e-3)
    np.testing.assert_allclose(found["all"], EXACT, rtol=0.01)
    with (tmp_path / "report/accuracy-by-radius.csv").open() as file:
        rows = [(x["radius"], x["correct"]) for x in csv.DictReader(file) if x["attack"] == "all"]
    expected = np.transpose([np.unique(EXACT), np.arange(10, -1, -1) / 12])
    np.testing.assert_allclose(np.array(rows, float), expected, rtol=0.01)
    assert (tmp_path / "report/accuracy-by-radius.png").exists()
    assert f"is {np.median(found['all'][2:]):.4g}." in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fgsm was left out")
@pytest.mark.usefixtures("with_report")
def test_a_grid_has_a_curve_for_each_cell_that_ends_at_its_worst_case(tmp_path):
    attacks = {"coarse": ATTACKS["coarse"], "fgsm": FGSM()}
    results = evaluate(attacks, threats=[L2(RADIUS), L2()], stop_early=False, out=tmp_path)
    assert "cells/0/least/fgsm" not in results.arrays
    worst = results.select(metric="correct_rate", attack="all").rows[0].value
    assert np.isinf(results.arrays["cells/0/least/all"]).mean() == worst
    names = {x.name for x in tmp_path.glob("report/accuracy-by-radius*")}
    suffixes = "csv", "png", "pdf", "svg"
    assert names == {f"accuracy-by-radius-{x}.{y}" for x in (1, 2) for y in suffixes}
