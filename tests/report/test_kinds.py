"""Each kind of run brings its own tables, and `report` finds them without importing the studies."""

import subprocess
import sys
from pathlib import Path

import pytest

from jaxdef import Results
from jaxdef.report.evaluation import columns, tables
from jaxdef.report.workspace import describe
from jaxdef.storage.runs.rows import Row
from jaxdef.studies.detection.figures import plots

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.slow
def test_a_fresh_process_imports_the_studies_only_for_a_studys_tables():
    code = f"""
import sys, jaxdef
assert "worst case" in repr(jaxdef.Results.load({str(FIXTURES / "runs-v1/evaluate")!r}))
assert not {{"jaxdef.studies", "matplotlib", "jinja2"}} & sys.modules.keys()
assert "δ pure" in repr(jaxdef.Results.load({str(FIXTURES / "run-v1")!r}))
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_rows_of_an_unknown_command_are_listed():
    results = Results([Row("net", "clean", "none", "loss", 0.5, 8, 0.2, 0.8)])
    assert "0.500 [0.200, 0.800]" in repr(describe(results, "newer", "data", 0, {}, {}))


def test_one_entry_adds_a_column_to_single_runs_and_to_grids():
    def survivors(run, attack):
        return columns.metric_text(run, attack, "defense_accuracy")

    columns.COLUMNS.append(columns.Column("survivors", survivors, note="Of the correct images."))
    try:
        single = tables.headline_tables(Results.load(FIXTURES / "runs-v1/evaluate")._run())
        cells = tables.detail_tables(Results.load(FIXTURES / "grid-v2")._run())
    finally:
        columns.COLUMNS.pop()
    for table in single[0], *cells:
        assert table.header[-1] == "survivors" and "Of the correct images." in table.note
        assert table.rows[0][-1] == "–" and "[" in table.rows[-1][-1]


def test_the_gap_plot_shows_each_black_box_setting_whatever_their_order():
    rows = [Row("lid", x, "all", "auc", 0.8, 8, 0.7, 0.9) for x in ("sm-nt", "white-box", "all")]
    run = describe(Results(rows), "detection", "data", 0, {"detectors": ["lid"]}, {})._run()
    assert "AUC sm-nt" in plots(run)[0].words
