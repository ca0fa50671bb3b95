import shutil
from pathlib import Path

import numpy as np

from jaxdef.cli import main
from jaxdef.storage.runs.folder import read_run, write_run
from jaxdef.testing.toy import toy_problem

FIXTURE = Path(__file__).parent.parent / "fixtures/run-v1"


def test_runs_of_different_kinds_share_a_page_and_their_names_stay_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, images, labels = toy_problem(16)
    np.savez("data.npz", x_test=images, y_test=labels)
    Path("m.py").write_text(
        "from jaxdef.testing.toy import toy_problem\ndef f(): return toy_problem()[0]"
    )
    names = {"a/run": "0.004", r"<b>$\x$/run": "0.3"}
    for out, eps in names.items():
        flags = f"--model m.py:f --data data.npz --attacks fgsm --norm linf --eps {eps} --out {out}"
        main(["evaluate", *flags.split()])
        run = read_run(Path(out))
        run.arrays["sweep/auto"] = np.array([[0, 1, 0, 0, 16], [0.5, 0, 1, 0, 16]])
        write_run(Path(out), run)
    main(["report", *names, str(shutil.copytree(FIXTURE, "demo")), "--out", "both.html"])
    page = Path("both.html").read_text(encoding="utf-8")
    row = read_run(Path("a/run")).row("m-f", "white-box", "all", "correct_rate")
    assert 0 < row.value < 1
    assert f"<td>{row.value:.3f} [{row.low:.3f}, {row.high:.3f}]</td><td>0.000 [" in page
    assert "buzz-4" in page and page.count("<img") == 1
    assert "&lt;b&gt;" in page and "<b>" not in page
