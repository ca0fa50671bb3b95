import json
import shutil
from pathlib import Path

import pytest

from jaxdef import Results
from jaxdef.cli import main
from jaxdef.storage.runs.folder import read_run

ROOT = Path(__file__).parents[2]
FIXTURES, COMMITTED = ROOT / "tests/fixtures", ROOT / "experiments/results"
SQUARE = {"queries": 5000, "initial_area": 0.8}
AUTO = {"steps": 10, "sweep_images": 128}


def as_released(folder, command, settings, rows, details=None):
    """`rows` are pairs of a threat model and an attack."""
    record = json.loads((FIXTURES / "runs-v1/evaluate/run.json").read_text())
    settings = record["settings"] | settings if command == "evaluate" else settings
    record |= {"command": command, "settings": settings, "details": details or {}}
    (folder / "run.json").write_text(json.dumps(record))
    lines = [f"net,{x},{y},success_rate,0.5,2,0.1,0.9,\n" for x, y in rows]
    header = "subject,threat_model,attack,metric,value,n,low,high,paper\n"
    (folder / "results.csv").write_text("".join([header, *lines]))
    return [row.threat_model for row in Results.load(folder).rows]


@pytest.mark.parametrize(
    ("attack", "passes", "later", "expected"),
    [
        (SQUARE, [], {}, "score-based"),
        ({"flow": None}, [], {}, "score-based"),
        (AUTO, [["short-square", 2, 1], ["rays", 1, 0]], {}, "score-based"),
        (AUTO, [["rays", 2, 1]], {}, "boundary"),
        (SQUARE, [], {"threat": "linf 0.1"}, "boundary"),
    ],
)
def test_attacks_that_saw_scores_are_score_based(tmp_path, attack, passes, later, expected):
    settings = {"attacks": {"mine": attack, "rays": {"queries": 5}}} | later
    rows = [("boundary", x) for x in ("mine", "rays", "all")]
    found = as_released(tmp_path, "evaluate", settings, rows, {"passes": passes})
    assert found == [expected, "boundary", expected]


def test_cg_is_score_based_in_the_detection_study(tmp_path):
    rows = [("boundary", "cg"), ("boundary", "cg-untrained"), ("pure", "taig")]
    assert as_released(tmp_path, "detection", {}, rows) == ["score-based", "score-based", "pure"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"threat_models": ["pure", "adaptive"]}, "own-buzz"),
        ({"threat_models": ["pure"]}, "adaptive"),
    ],
)
def test_the_attacker_with_a_buzz_has_a_name_of_its_own(tmp_path, settings, expected):
    assert as_released(tmp_path, "buzz", settings, [("adaptive", "all")]) == [expected]
    assert ("own-buzz" in read_run(tmp_path).settings["threat_models"]) == (expected == "own-buzz")


def test_an_analysis_is_read_under_its_present_name(tmp_path):
    as_released(tmp_path, "detection", {"analyses": ["readings", "probe"]}, [("pure", "taig")])
    assert read_run(tmp_path).settings["analyses"] == ["published-inputs", "probe"]


def test_an_older_studys_overall_figures_cover_every_black_box_attacker(tmp_path, capsys):
    from experiments.buzz import for_the_manual

    as_released(tmp_path, "buzz", {"buzz": {}}, [("pure", "mim")])
    figures = {"pure": 0.1, "mixed": 0.3, "boundary": 0.2, "own-buzz": 0.4, "white-box": 0.9}
    lines = [f"{name},all,delta,{x}" for name, x in (figures | {"all": 0.3}).items()]
    lines += ["all,all,worst_delta,0.4", "all,all,lead,0.1", "all,all,worst_lead,-0.2"]
    lines += ["clean,none,gamma,0", "own-buzz,mim,defense_accuracy,0.5"]
    lines += ["all,all,worst_case_accuracy,0.6", "own-buzz,all,worst_case_accuracy,0.45"]
    with (tmp_path / "results.csv").open("a") as file:
        file.writelines(f"net,{line},2,-0.5,1,\n" for line in lines)
    overall = Results.load(tmp_path).select(threat_model="all").rows
    expected = [("delta", 0.4), ("paper_delta", 0.3), ("lead", -0.2), ("worst_case_accuracy", 0.45)]
    assert [(row.metric, row.value) for row in overall] == expected

    for_the_manual.main(tmp_path)
    last = "| 0.40 [−0.50, 1.00] | own-buzz `mim` | 0.30 | −0.20 [−0.50, 1.00] |\n"
    assert capsys.readouterr().out.endswith(last)


def test_a_version_2_grid_opens_whole(tmp_path):
    results = Results.load(FIXTURES / "grid-v2")
    assert results.to_csv() == (FIXTURES / "grid-v2/results.csv").read_text()
    chosen = results.select(metric="correct_rate", attack="all").pivot("subject", "eps")
    assert chosen.header == ["subject", "2/255", "6/255"] and len(chosen.rows) == 2
    results.save(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Examples from fgsm on tilted at L∞ 6/255" in page and "Bands are 95%" in page


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(x.parent.name for x in COMMITTED.glob("*/run.json")))
def test_the_committed_runs_report(tmp_path, monkeypatch, name):
    if name not in ("buzz-cifar10", "detection-cifar100"):  # Rasterise each kind of plot once.
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    folder = shutil.copytree(COMMITTED / name, tmp_path / name)
    main(["report", str(folder)])
    results = Results.load(folder)
    assert "<table" in (folder / "report.html").read_text(encoding="utf-8")
    for row in results.rows:  # A renamed row must not drop out of its table.
        if row[1:4] == ("own-buzz", "all", "delta"):
            assert f"{row.value:.2f} [" in (folder / "report/own-buzz.csv").read_text()
        if row[1:4] == ("score-based", "cg", "auc"):
            assert f"{row.value:.2f} [" in (folder / "report/real-attacks.csv").read_text()
    assert ("boundary", "cg") not in {row[1:3] for row in results.rows}
