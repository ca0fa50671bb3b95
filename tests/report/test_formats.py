import csv
import html
import io
import re

import numpy as np
import pytest
from markdown_it import MarkdownIt

from jaxdef.core.output.text import printable
from jaxdef.report.formats import as_csv, as_markdown
from jaxdef.report.latex import as_latex
from jaxdef.report.plot import as_plot, new_panels
from jaxdef.report.results import Results
from jaxdef.report.table import Table
from jaxdef.report.terminal import print_table
from jaxdef.report.workspace import describe
from jaxdef.storage.runs.folder import read_run, write_run
from jaxdef.storage.runs.rows import Row, subject_name
from jaxdef.storage.runs.spreadsheet import csv_text, inert, unmarked

NASTY = "<script>a|b & 50%_{x}</script>"


def test_users_text_stays_text(tmp_path):
    results = Results([Row(NASTY, "clean", "none", "clean_accuracy", 0.5, 2, 0, 1)], {}, [NASTY])
    describe(results, "train", NASTY, 0, {"arch": NASTY}, {}).save(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script>" not in page and page.count("&lt;script&gt;") == 8
    table = Table("t", "Title", "Note", ["name"], [[NASTY]])
    assert r"\& 50\%\_\{x\}" in as_latex(table) and r"\<script>a\|b" in as_markdown(table)
    assert subject_name("=SUM(A1) My_Net") == "sum-a1-my-net"


def test_a_run_folder_reads_back_whole_even_after_a_spreadsheet(tmp_path):
    rows = [
        Row("é", "pure", "all", "delta", 0.25, 4, 0.1, 0.5, 0.3),
        Row(*"abcd", 1.0, 1, 0.0, 1.0),
    ]
    results = Results(rows, {"x": 1}, ["careful"], {"zones/a": np.eye(2)})
    write_run(tmp_path, describe(results, "buzz", "sample", 3, {}, {})._run())
    text = (tmp_path / "results.csv").read_text(encoding="utf-8")
    (tmp_path / "results.csv").write_text(text, encoding="utf-8-sig", newline="\r\n")
    found = read_run(tmp_path)
    assert (found.rows, found.details, found.warnings) == (rows, {"x": 1}, ["careful"])
    np.testing.assert_array_equal(found.arrays["zones/a"], np.eye(2))


def awkward_texts(count):
    """Seeded strings of the pieces that mean something to one format or another."""
    pieces = [*"\r\n\t\x1b\x00\x85\u202e ,;\"'=+-@\\|<>*_`&~$#![]():^.1aé", "&amp;", "](x)", "~~"]
    draws = np.random.default_rng(0)
    lengths = draws.integers(1, 7, count)
    return ["".join(pieces[i] for i in draws.integers(len(pieces), size=n)) for n in lengths]


def test_any_text_stays_in_its_csv_cell_and_is_no_formula():
    texts = [*awkward_texts(3000), "a\r=1+1.png", "'=1", "\u00a0=1"]
    rows = list(csv.reader(io.StringIO(csv_text([inert(x), 1] for x in texts), newline="")))
    assert [unmarked(text) for text, _ in rows] == texts
    assert not any(text.lstrip().startswith(tuple("=+-@")) for text, _ in rows)


def test_markdown_renders_any_text_as_itself():
    render = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render
    for text in filter(str.strip, [*awkward_texts(600), "![a](b)", "_a_", "1. a", "[a]: b"]):
        page = render(as_markdown(Table("t", "", text, ["name"], [[text]])))
        shown = re.findall(r"<(?:td|p)>([^<]*)</(?:td|p)>", page)
        assert [*map(html.unescape, shown)] == [printable(text).strip()] * 2


def test_control_characters_are_shown_and_not_obeyed(capsys):
    table = Table("t", "\x1b]0;x\x07", "a\n\n\\end", ["\u202e"], [["\x1b[2J:smile:[red]--"]])
    print_table(table)
    printed = capsys.readouterr().out
    assert r"\x1b[2J:smile:[red]" in printed and "-{}-" in as_latex(table)
    for text in printed, repr(table), table._repr_html_(), as_latex(table):
        assert not set(text) & set("\x1b\x07\u202e")


def test_a_name_that_is_not_utf8_is_written_everywhere(tmp_path):
    name = b"caf\xe9".decode(errors="surrogateescape")
    results = Results([Row(name, "clean", "none", "clean_accuracy", 0.5, 2, 0, 1)], {}, [name])
    describe(results, "train", name, 0, {}, {}).save(tmp_path)
    assert read_run(tmp_path).data == name
    for file in "results.csv", "report.html", "report/accuracy.csv", "report/accuracy.md":
        assert r"\xe9" in (tmp_path / file).read_text(encoding="utf-8")
    assert as_csv(Table("t", "", "", [name], [])) == "caf\\xe9\n"


@pytest.mark.filterwarnings("error")
def test_a_name_in_a_plot_is_no_formula():
    figure, (axes,) = new_panels(1, 2, 2)
    axes.plot([1, 100], label="$\\nonsense$")
    axes.set(title="a$^$b\udce9\x1b", yscale="log")
    legend = axes.legend()
    as_plot("p", "", figure)
    assert axes.get_title() == r"a$^$b\xe9\x1b" and not legend.get_texts()[0].get_parse_math()
    assert axes.get_yticklabels()[0].get_parse_math()
