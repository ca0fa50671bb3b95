"""A run folder from someone else can make jaxdef write and delete nothing outside it."""

import json
import os
from pathlib import Path

import pytest

from jaxdef.cli import main
from jaxdef.core.errors import InputError
from jaxdef.report.page import report_files
from jaxdef.report.results import Results
from jaxdef.report.workspace import describe
from jaxdef.storage.runs.folder import write_run
from jaxdef.storage.runs.ledger import Ledger, _digest
from jaxdef.storage.runs.rows import Row

ROWS = [Row("net", "clean", "none", "clean_accuracy", 0.5, 8, 0.2, 0.8)]


def contents(folder):
    return {x: x.is_file() and x.read_bytes() for x in folder.rglob("*")}


@pytest.fixture
def outside(tmp_path, monkeypatch):
    """The user's own files, beside the folder `theirs`. They must be the same after the test."""
    monkeypatch.chdir(tmp_path)
    Results([*ROWS]).save("theirs")
    (mine := tmp_path / "mine").mkdir()
    for name in "thesis.tex", "results.md", ".saving-old/notes":
        (mine / name).parent.mkdir(exist_ok=True)
        (mine / name).write_text("mine")
    before = contents(mine)
    yield mine
    assert contents(mine) == before


def claim(*names):
    """Make the ledger say that jaxdef wrote these files."""
    record = json.loads((path := Path("theirs/.jaxdef-files.json")).read_text())
    record["files"] |= {name: [_digest(Path("theirs", name))] for name in names}
    path.write_text(json.dumps(record))


def test_a_cell_is_no_path(outside):
    names = "../../../mine/thesis", str(outside / "thesis"), "a/b", "a:b", "A?B", "é" * 300, "\0"
    rows = [*ROWS, ROWS[0]._replace(metric="gamma")]
    rows += [ROWS[0]._replace(threat_model=x, attack="all", metric="delta") for x in names]
    run = describe(Results(rows), "buzz", "data", 0, {}, {})._run()
    write_run(Path("crafted"), run)
    main(["report", "crafted"])
    assert len({x.name.lower() for x in Path("crafted/report").glob("*.tex")}) == len(names) + 1


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_in_a_files_place_is_replaced_and_not_followed(outside, link):
    Path("theirs/report.html").unlink()
    for name in "report.html", ".saving-.jaxdef-files.json":
        link(outside / "thesis.tex", Path("theirs", name))
    claim("report.html")
    main(["report", "theirs"])
    assert "<html" in Path("theirs/report.html").read_text()


def test_a_linked_report_folder_is_refused(outside):
    Path("theirs/report").rename("away")
    Path("theirs/report").symlink_to(outside)
    claim("report/results.md")
    with pytest.raises(SystemExit, match="report is a symbolic link"):
        main(["report", "theirs"])
    with pytest.raises(InputError, match="report is a symbolic link"):
        Results([*ROWS]).save("theirs")


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("stages", "."),
        ("stages/.lock", "thesis.tex"),
        ("stages/.half-written", "new"),
        ("stages/.saving-run", "."),
        ("stages/examples/pgd", "."),
    ],
)
def test_a_link_among_the_stages_is_refused(outside, name, target):
    Path("theirs/stages").rename("away")
    (link := Path("theirs", name)).parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(outside / target)
    with pytest.raises(InputError, match=f"{name} is a symbolic link"):
        Results([*ROWS]).save("theirs")


def test_the_ledger_cannot_claim_a_file_outside(outside):
    Path("theirs/report/old").symlink_to(outside)
    claim("report/old/thesis.tex", "report/../../mine/thesis.tex", str(outside / "thesis.tex"))
    Results([*ROWS]).save("theirs")
    with pytest.raises(InputError, match="outside"):
        Ledger(Path("theirs"), report_files).check([Path("../new")])


def test_files_that_disagree_get_a_message_and_leave_the_report_as_it_was(outside):
    record = json.loads((path := Path("theirs/run.json")).read_text())
    path.write_text(json.dumps(record | {"command": "detection"}))
    before = contents(Path("theirs"))
    with pytest.raises(SystemExit, match="do not describe one whole run"):
        main(["report", "theirs"])
    assert contents(Path("theirs")) == before


def test_the_folder_itself_and_files_that_jaxdef_leaves_alone_may_be_links(outside):
    Path("theirs/data").symlink_to(outside)
    Path("shortcut").symlink_to("theirs")
    Results([ROWS[0]._replace(value=0.25)]).save("shortcut")
    assert Results.load("theirs").rows[0].value == 0.25
