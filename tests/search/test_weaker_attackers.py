"""`auto`'s figures for each threat model."""

import functools

import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, attacks
from jaxdef.cli import main
from jaxdef.testing.toy import toy_problem

TOY, IMAGES, LABELS = toy_problem(16)
MODEL = jaxdef.Classifier(lambda w, x: (x.reshape(len(x), -1) - 0.5) @ w, TOY.weights)
THREAT = Linf(0.008)
AUTO = attacks.Auto(steps=5, classes=1, restarts=0, queries=200, sweep_images=0, side_work="all")


@pytest.fixture(scope="module")
def outcome():
    return jaxdef.run(AUTO, MODEL, IMAGES, LABELS, THREAT)


@pytest.mark.slow
def test_each_weaker_attacker_does_what_its_attacks_do_alone(outcome):
    by_labels, by_scores = (
        jaxdef.run(kind(queries=20), MODEL, IMAGES, LABELS, THREAT)
        for kind in (attacks.ADBA, functools.partial(attacks.Square, fit_schedule=True))
    )
    found = outcome.by_threat_model
    assert outcome.threat_model == "white-box" and [*found] == ["boundary", "score-based"]
    np.testing.assert_array_equal(found["boundary"].success, by_labels.success)
    np.testing.assert_array_equal(
        found["score-based"].success, by_labels.success | by_scores.success
    )
    assert 0 < by_labels.success.sum() < outcome.success.sum() < len(IMAGES)
    for part in found.values():
        np.testing.assert_array_equal(jaxdef.predict(MODEL, part.x_adv).label, part.prediction)
    assert (outcome.queries + found["score-based"].queries).max() <= AUTO.queries
    assert "label-only attacker, on a sample of 16" in repr(outcome)


@pytest.mark.slow
def test_an_attacker_with_less_access_gets_no_stronger_attack():
    for access, weaker in ("labels", []), ("scores", ["boundary"]):
        found = jaxdef.run(AUTO.replace(access=access), MODEL, IMAGES, LABELS, THREAT)
        assert found.threat_model == {"labels": "boundary", "scores": "score-based"}[access]
        assert [*(found.by_threat_model or ())] == weaker and found.queries.max() <= AUTO.queries


@pytest.mark.slow
def test_a_short_run_gets_weaker_attackers_only_on_request():
    auto = AUTO.replace(side_work="fitting")
    without = jaxdef.run(auto, MODEL, IMAGES, LABELS, THREAT)
    assert without.by_threat_model is None and "the weaker attackers; --set" in without.side_work
    found = jaxdef.run(auto.replace(apart_images=9), MODEL, IMAGES, LABELS, THREAT)
    np.testing.assert_array_equal(found.by_threat_model["boundary"].label, LABELS[found.apart_rows])
    assert len(found.apart_rows) == 9 < found.apart_rows.max()


@pytest.mark.slow
def test_chunks_share_one_sample_and_sources_add_their_rows(tmp_path, monkeypatch):
    def rates(**options):
        auto = AUTO.replace(apart_images=12)
        results = jaxdef.evaluate(auto, {"toy": MODEL}, IMAGES, LABELS, THREAT, **options)
        rows = results.select(metric="correct_rate").rows
        return {x.attack: (x.threat_model, x.n, x.value) for x in rows}

    whole = rates(sources={"copy": MODEL})
    assert {name: x[:2] for name, x in whole.items()} == {
        "auto": ("white-box", 16),
        "auto/boundary": ("boundary", 12),
        "auto/score-based": ("score-based", 12),
        "auto-transfer": ("pure", 16),
        "auto-prior": ("score-based", 16),
        "all": ("white-box", 16),
    }
    monkeypatch.setattr("jaxdef.evaluation.model_evaluation.chunk_size", lambda shape, lanes: 8)
    for _ in range(2):  # The second reads the stages.
        chunked = rates(out=tmp_path)
        assert all(chunked[x] == whole[x] for x in ("auto/boundary", "auto/score-based"))
    assert "of 12 sampled images" in (tmp_path / "report.html").read_text()


def test_effort_without_auto_is_refused(tmp_path):
    command = "evaluate --model none --data sample --attacks pgd --norm linf --eps 0.1"
    with pytest.raises(SystemExit, match="--effort is a setting of auto"):
        main([*command.split(), "--effort", "quick", "--out", str(tmp_path)])
