import shutil
from pathlib import Path

import numpy as np

from jaxdef.cli import main
from jaxdef.storage.runs.folder import read_run, write_run

FIXTURES = Path(__file__).parent.parent / "fixtures"


def test_runs_of_different_kinds_share_a_page_and_their_names_stay_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    correct_rates = {"a/run": 0.625, r"<b>$\x$/run": 0.0}
    for folder, rate in correct_rates.items():
        run = read_run(FIXTURES / "runs-v1/evaluate")
        run.rows = [
            row._replace(subject=f"net-{rate}", value=rate, low=rate / 2, high=0.75)
            for row in run.rows
        ]
        run.arrays = {"sweep/auto": np.array([[0, 1, 0, 0, 16], [0.5, 0, 1, 0, 16]])}
        write_run(Path(folder), run)
    demo = shutil.copytree(FIXTURES / "run-v1", "demo", ignore=shutil.ignore_patterns("*.npz"))
    main(["report", *correct_rates, str(demo), "--out", "both.html"])
    page = Path("both.html").read_text(encoding="utf-8")
    correct = page[
        page.index("<caption>Robust accuracy") : page.index("<caption>Wrong under attack")
    ]
    assert "<strong>62.5%</strong> <small>[31.2, 75.0]" in correct and ">0.0% <" in correct
    assert "buzz-4" in page and page.count("<img") == 1
    assert "&lt;b&gt;" in page and "<b>" not in page
