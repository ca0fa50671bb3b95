import shutil
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest

import jaxdef
from jaxdef import Estimate, InputError, Results
from jaxdef.report.workspace import describe, workspace

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture
def results():
    found = Results(warnings=["careful"])
    for subject, value in {"plain": 0.25, "=<b>&": -0.5}.items():
        for attack, shift in {"pgd": 0, "rays": 0.125}.items():
            estimate = Estimate(value + shift, value - 0.1, value + 0.2, 8)
            found.add(subject, "white-box", attack, "gain", estimate)
    return found


def test_selecting_and_pivoting(results):
    assert [x.value for x in results.select(subject="plain").rows] == [0.25, 0.375]
    chosen = results.select(attack={"rays"}, value=[0.375, 7])
    assert len(chosen.rows) == 1 and chosen.warnings == ["careful"]
    table = results.pivot(intervals=False, digits=3)
    assert table.header == ["subject", "pgd", "rays"]
    assert table.rows == [["plain", "0.250", "0.375"], ["=<b>&", "-0.500", "-0.375"]]
    assert "plain   0.250   0.375" in str(table)
    wide = results.pivot("metric", ("subject", "attack"))
    assert (wide.header[1], wide.rows[0][1]) == ("plain, pgd", "0.25 [0.15, 0.45]")
    with pytest.raises(InputError, match=r"differ in attack \(pgd and rays\)"):
        results.pivot("subject", "metric")
    with pytest.raises(InputError, match="there are: pgd, rays"):
        results.select(attack="pdg")
    with pytest.raises(InputError, match="no column 'model'"):
        results.select(model="plain")


def test_every_format_keeps_text_as_text_and_figures_as_figures(results, tmp_path):
    results.pivot(title="Gains").save(tmp_path / "tables/v1.2")
    assert {x.name for x in (tmp_path / "tables").iterdir()} == {"v1.2.csv", "v1.2.md", "v1.2.tex"}
    assert "\n'=<b>&,\"-0.50 [" in (tmp_path / "tables/v1.2.csv").read_text()
    assert "\n'=<b>&,white-box,pgd,gain,-0.5,8," in results.to_csv(tmp_path / "rows.csv")
    assert (tmp_path / "rows.csv").read_text() == results.to_csv()
    assert r"=\textless{}b\textgreater{}\& & white-box" in results.to_latex()
    assert "<b>" not in results._repr_html_() and "<p>Warning: careful" in results._repr_html_()


def test_pandas_is_optional(results, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ImportError, match="pip install pandas"):
        patch.setitem(sys.modules, "pandas", None)
        results.to_pandas()
    pytest.importorskip("pandas")
    assert results.to_pandas().groupby("subject").value.max()["plain"] == 0.375


def test_the_repr_is_short(results):
    results.rows *= 500
    results.warnings *= 100
    assert len(repr(results).splitlines()) < 50 and "of 2,000 rows" in repr(results)
    assert "worst case" in repr(Results.load(FIXTURES / "runs-v1/evaluate"))


def test_saving_is_silent_and_loses_no_file_of_the_users(results, tmp_path, capsys):
    results.details["count"] = np.int64(3)
    results.save(tmp_path)
    assert capsys.readouterr() == ("", "")
    assert Results.load(tmp_path).select(attack="pgd").rows == results.select(attack="pgd").rows
    with filelock.FileLock(tmp_path / "stages/.lock"), pytest.raises(InputError, match="another"):
        results.save(tmp_path)
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match="has been changed"):
        results.save(tmp_path)
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_saving_beside_the_stages_of_the_same_process(tmp_path):
    with workspace(tmp_path) as space:
        hits = space.stages.run("count", np.arange, 4) < 3
        results = Results()
        results.add("net", "clean", "none", "clean_accuracy", jaxdef.proportion(hits))
        describe(results, "train", "sample", 0, {"arch": "net"}, space.stages.times).save(tmp_path)
    assert "classifies 75.0%" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert len([*tmp_path.glob("stages/count-*")]) == 1


def test_examples_stay_only_beside_their_own_run(results, tmp_path):
    folder = shutil.copytree(FIXTURES / "runs-v1/tallied", tmp_path / "run")
    Results.load(folder).save(folder)
    assert (folder / "adversarial/pgd.npz").exists()
    results.save(folder)
    assert not (folder / "adversarial/pgd.npz").exists()
    assert [*folder.glob("stages/examples/pgd/earlier-*.npz")]
