"""Finishes a study's tables for a paper: headings, the best in bold, and a whole caption."""

from collections.abc import Callable

from jaxdef.report.best import with_best
from jaxdef.report.shown import Shown, headings, row_of
from jaxdef.report.table import Table
from jaxdef.report.text import image_counts
from jaxdef.storage.runs.run import Run
from jaxdef.studies.buzz.findings import radii_note
from jaxdef.studies.detection.findings import radius_note
from jaxdef.studies.detection.terms import TERMS
from jaxdef.studies.findings import is_users

_HEADINGS = {"of": "Subject", "n": "Images", "p_d": "p_d", "min β": "min β"}


def _heading(run: Run, names: set[str], text: str) -> str:
    """A heading with a capital, unless it begins with a name or a symbol."""
    first_word = text.replace(",", " ").split()[0]
    if first_word in names or is_users(run, first_word) or not first_word.isascii():
        return text
    return Shown(text, _HEADINGS[text]) if text in _HEADINGS else headings(text)[0]


def _finished(run: Run, names: set[str], table: Table) -> Table:
    figures = [row for line in table.rows for cell in line if (row := row_of(cell))]
    is_buzz = any(row.metric == "delta" for row in figures)
    note = f"{table.note} The images are from {run.data}"
    note += f", {image_counts(figures)} for each figure." if figures else "."
    note += radii_note(run) if is_buzz else radius_note(run)
    table = table._replace(header=[_heading(run, names, x) for x in table.header], note=note)
    is_listing = table.header[0] == "of"  # Its lines are unlike things, and no ranking.
    return table if is_listing else with_best(table)


def for_a_paper(tables: Callable[[Run], list[Table]]) -> Callable[[Run], list[Table]]:
    """Wrap a function that makes some of a study's tables, so that it finishes each."""

    def finished_tables(run: Run) -> list[Table]:
        names = {name for row in run.rows for name in (row.subject, row.attack)}
        names |= TERMS.threat_models.keys()  # Abbreviations, such as sm-nt.
        return [_finished(run, names, table) for table in tables(run)]

    return finished_tables
