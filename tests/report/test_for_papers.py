"""Tables and plots as people see them: names, per cents, bold, captions, and 80 columns."""

import copy
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from rich.cells import cell_len

import jaxdef
from jaxdef import Linf, Results
from jaxdef.cli import main
from jaxdef.loading.naming import split_name
from jaxdef.report import kinds
from jaxdef.report.comparison import comparison_tables
from jaxdef.report.formats import as_csv, as_html, as_markdown
from jaxdef.report.latex import as_latex
from jaxdef.report.plot import as_plot, legend_below, new_panels
from jaxdef.report.terminal import print_table
from jaxdef.storage.runs.folder import read_run
from jaxdef.storage.runs.rows import Row
from jaxdef.studies.entries import choose, spellings
from jaxdef.testing.toy import toy_problem

FIXTURES = Path(__file__).parents[1] / "fixtures"
OURS = "PGD-AT (ours)"


def row(subject, value, metric="correct_rate", threat_model="white-box", eps=8):
    figures = value, 1000, value - 0.03, value + 0.03, None
    return Row(subject, threat_model, "all", metric, *figures, f"linf {eps}/255", "linf", eps / 255)


def bold(table):
    return re.findall(r"\\textbf\{(.*?)\\%\}", as_latex(table))


def test_each_format_has_headings_per_cents_bold_a_caption_and_a_label():
    table = Results([row("plain", 0.05), row(OURS, 0.456)]).pivot("subject", "threat", title="Ours")
    latex, markdown, page = as_latex(table), as_markdown(table), as_html(table)
    assert r"Model & \multicolumn{2}{c}{$L_\infty$ 8/255}" in latex
    assert r"PGD-AT (ours) & \textbf{45.6\%} & {\scriptsize [42.6, 48.6]}" in latex
    assert r"\caption{Ours. Robust accuracy. Over 1,000 images, at $L_\infty$ 8/255." in latex
    assert "| PGD-AT (ours) | **45.6%** [42.6, 48.6] |" in markdown and "| 5.0% [" in markdown
    assert "<strong>45.6%</strong>" in page and "<caption>Ours</caption>" in page
    assert r"\label{tab:ours}" in latex and 'id="tab-ours"' in page and "tab-ours" in markdown
    assert as_csv(table).splitlines()[:2] == ["subject,linf 8/255", 'plain,"0.05 [0.02, 0.08]"']
    assert as_latex(copy.deepcopy(table)) == latex


def test_only_a_sound_figure_among_its_like_is_bold():
    rows = [row("a", 0.2), row("b", 0.4), row("c", 0.4)]
    assert bold(Results(rows).pivot()) == ["40.0", "40.0"]
    rows += [
        row("weak", 0.9, "inconclusive_correct_rate"),
        row("box", 0.8, threat_model="boundary"),
    ]
    assert bold(Results(rows).pivot()) == ["40.0", "40.0"]
    assert bold(Results([x._replace(metric="wrong_rate") for x in rows[:3]]).pivot()) == ["20.0"]
    assert bold(Results(rows[1:3]).pivot()) == []


def test_a_comparison_ranks_only_runs_that_were_attacked_alike():
    runs = {name: read_run(FIXTURES / "runs-v1/evaluate") for name in "abc"}
    for run, value in zip(runs.values(), (0.25, 0.5, 0.75), strict=True):
        run.rows = [x._replace(value=value) if x.attack == "all" else x for x in run.rows]
    runs["c"].settings["attacks"]["pgd"]["steps"] = 1
    assert bold(comparison_tables(runs)[1]) == ["50.0"]
    runs["a"].arrays["paired/pixels"], runs["b"].arrays["paired/pixels"] = np.eye(2)
    assert bold(comparison_tables(runs)[1]) == []


@pytest.mark.parametrize("columns", [80, 50])
def test_a_wide_table_fits_the_terminal_with_every_figure_whole(capsys, monkeypatch, columns):
    names = ["a-model-whose-name-has-no-end" * 3, "模型" * 30, "WideResNet-70-16 with extra data"]
    rows = [
        row(x, 0.1 * eps + 0.01 * i, eps=eps) for i, x in enumerate(names) for eps in range(1, 9)
    ]
    monkeypatch.setenv("COLUMNS", str(columns))
    print_table(Results(rows).pivot("subject", "threat"))
    printed = capsys.readouterr().out
    assert max(map(cell_len, printed.splitlines())) <= columns and "…" not in printed
    for x in rows:
        assert f"{x.value:.1%} [{100 * x.low:.1f}, {100 * x.high:.1f}]" in " ".join(printed.split())


def test_names_keep_their_spelling_and_files_stay_safe_and_distinct(tmp_path):
    model, images, labels = toy_problem(8)
    models, attacks = {OURS: model, "PGD-AT/ours": model}, {"FGSM": "fgsm", "../FGSM+": "fgsm"}
    jaxdef.evaluate(attacks, models, images, labels, Linf(0.01), out=tmp_path)
    results = Results.load(tmp_path)
    assert {x.subject for x in results.rows} == models.keys()
    assert {x.attack for x in results.select(subject=OURS, attack="FGSM").rows} == {"FGSM"}
    assert results.select(subject="pgd-at-ours").rows == results.rows
    for file in "report.html", "report/attacks.tex", "report/attacks.md", "predictions.csv":
        text = (tmp_path / file).read_text(encoding="utf-8")
        assert OURS in text and "../FGSM+" in text
    files = [x.relative_to(tmp_path).as_posix() for x in tmp_path.glob("adversarial/**/*.npz")]
    assert len(files) == 4 and all(re.fullmatch(r"[a-z0-9/.-]+", x) for x in files)
    recorded = [x["example_files"].values() for x in results._settings["cells"]]
    assert {x for of_cell in recorded for x in of_cell} == set(files)


def test_the_command_line_takes_names(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "runs-v1", tmp_path / "runs"))
    shutil.copytree("train", "lr=0.1/My Net")
    shutil.copytree("train", "My Net+")
    assert split_name("lr=0.1/gone") == (None, "lr=0.1/gone")
    assert split_name("β=6=timm:x") == ("β=6", "timm:x")
    models = "lr=0.1/My Net", "My Net+", "TRADES (β=6)=lr=0.1/My Net"
    attack = "--attacks", "PGD (α=0.5)=pgd", "--set", "PGD (α=0.5).steps=2"
    main(
        [
            "evaluate",
            "--model",
            *models,
            *attack,
            "--data",
            "data.npz",
            "--eps",
            "0.1",
            "--out",
            "r",
        ]
    )
    run = read_run(Path("r"))
    assert run.distinct("subject") == ["My Net", "My Net+", "TRADES (β=6)"]
    assert run.settings["cells"][0]["attacks"]["PGD (α=0.5)"]["steps"] == 2


def test_a_study_shows_its_users_spellings():
    wanted = ["vanilla", f"{OURS}=madry"]
    built_in = {"vanilla": 1, "madry": 2}
    assert choose("defense", wanted, built_in, str) == {"vanilla": 1, "pgd-at-ours": 2}
    run = read_run(FIXTURES / "run-v1")
    run.rows = [x._replace(subject="pgd-at-ours") if x.subject == "buzz-4" else x for x in run.rows]
    run.settings["spellings"] = spellings(wanted, None, {"fgsm": 3})
    latex = as_latex(kinds.headline_tables(run)[0])
    assert OURS in latex and "pgd-at" not in latex and "Defense & Clean accuracy" in latex
    assert r"\textbf" in latex and "radius is" in latex


def test_a_plot_comes_as_vectors_that_repeat_and_that_journals_take():
    def files():
        figure, (axes,) = new_panels(1, 2, 2)
        axes.plot(np.arange(3), label=OURS)
        axes.legend()
        return as_plot("p", "", figure).files()

    first = files()
    assert first == files() and OURS.encode() in first["svg"]
    assert first["pdf"].startswith(b"%PDF") and b"/Type3" not in first["pdf"]


def test_long_names_stay_within_a_plot():
    figure, (axes,) = new_panels(1, 5.5, 3.4)
    legend_below(figure, {name: axes.plot([0])[0] for name in (OURS, "a long name " * 9)}, 2)
    figure.draw_without_rendering()
    assert figure.legends[0].get_window_extent().width <= figure.bbox.width


def test_a_comparisons_files_replace_none_of_the_users(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "runs-v1", tmp_path / "runs"))
    main(arguments := ["report", "evaluate", "tallied"])
    table = Path("comparison-files/robust-accuracy.tex")
    assert r"\label" in table.read_text(encoding="utf-8")
    table.write_text("edited")
    with pytest.raises(SystemExit, match="has been changed"):
        main(arguments)
    assert table.read_text() == "edited"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="It needs TeX, with adjustbox.")
def test_the_latex_compiles(tmp_path):
    runs = [read_run(FIXTURES / x) for x in ("run-v1", "grid-v2", "run-v3", "runs-v1/auto")]
    tables = [x for run in runs for x in (*kinds.headline_tables(run), *kinds.detail_tables(run))]
    names = "[a] 100% \\x_{y}^~#$&", "*TRADES (β=6, λ≤1) ×2† é ℓ₂", "a--b <c> |d|"
    tables.append(Results([row(x, 0.1 * i) for i, x in enumerate(names)]).pivot(title=names[0]))
    preamble = r"\documentclass{article}\usepackage{booktabs,adjustbox}\begin{document}"
    body = "\n\\clearpage\n".join(map(as_latex, tables))
    (tmp_path / "a.tex").write_text(f"{preamble}\n{body}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "a.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout[-1500:]
