"""Two ways to lay out any rows as a table: a plain listing, and a pivot table."""

from collections.abc import Sequence

from jaxdef.core.errors import InputError
from jaxdef.report.best import with_best
from jaxdef.report.metrics import metric_heading, subjects_heading
from jaxdef.report.shown import Shown, headings, shown
from jaxdef.report.table import Table
from jaxdef.report.text import (
    MISSING,
    figure_text,
    image_counts,
    listed,
    radius_text,
    threat_of,
)
from jaxdef.storage.runs.rows import Row, subject_name

_KEY_COLUMNS = "subject", "threat", "threat_model", "attack", "metric"
"""The columns that together identify a row."""

_SPECIAL_ATTACKS = {"none": "no attack", "all": "worst case"}

Labels = tuple[str, ...]


def check_column(name: str) -> str:
    """Return the name, or raise an `InputError` if rows have no such column."""
    if name not in Row._fields:
        raise InputError(f"there is no column {name!r}; choose from {', '.join(Row._fields)}")
    return name


def _label(row: Row, column: str) -> str:
    value = getattr(row, column)
    if value is None:
        return MISSING
    if column == "threat":
        return threat_of(row)
    if column == "metric":
        return Shown(value, metric_heading(value))
    if column == "attack":
        return Shown(value, _SPECIAL_ATTACKS.get(value, value))
    return radius_text(value) if column == "eps" else str(value)


def _labels(row: Row, columns: Sequence[str]) -> Labels:
    return tuple(_label(row, column) for column in columns)


def _headings(columns: Sequence[str], rows: Sequence[Row]) -> list[str]:
    names = [column.replace("_", " ") for column in columns]
    special = {"eps": "Radius", "subject": subjects_heading(rows)}
    return [Shown(name, special.get(name, name.capitalize())) for name in names]


def _note(rows: Sequence[Row], intervals: bool, paper: bool) -> str:
    threats = dict.fromkeys(shown(threat_of(row)) for row in rows if row.threat)
    note = f"Over {image_counts(rows)} images" + (f", at {listed(threats)}." if threats else ".")
    if intervals:
        note += " Square brackets hold 95% intervals."
    if paper and any(row.paper is not None for row in rows):
        note += " Round brackets hold the paper's figures, for its own networks and budgets."
    return note


def listing(rows: Sequence[Row]) -> Table:
    """A table with one line for each row."""
    has_threats = any(row.threat for row in rows)
    columns = [column for column in _KEY_COLUMNS if has_threats or column != "threat"]
    body = [
        [*_labels(row, columns), figure_text(row, interval=True, paper=True, digits=3)]
        for row in rows
    ]
    note = _note(rows, intervals=True, paper=True)
    header = [*_headings(columns, rows), *headings("value")]
    return Table("results", "Results", note, header, body, naming_columns=len(columns))


def _collision_error(first: Row, second: Row) -> InputError:
    """The error for two rows that fall in one cell of a pivot table."""
    differences = [
        f"{column} ({getattr(first, column)} and {getattr(second, column)})"
        for column in _KEY_COLUMNS
        if getattr(first, column) != getattr(second, column)
    ]
    if not differences:
        return InputError(f"there are two rows for {', '.join(first[:4])}")
    return InputError(
        f"two figures fall in one cell, and differ in {listed(differences)}; select one, or add "
        "that column to rows or columns"
    )


def _column_list(columns: str | Sequence[str]) -> list[str]:
    return [check_column(name) for name in ([columns] if isinstance(columns, str) else columns)]


def pivot(
    rows: Sequence[Row],
    down: str | Sequence[str],
    across: str | Sequence[str],
    intervals: bool = True,
    paper: bool = True,
    digits: int = 2,
    title: str = "",
) -> Table:
    """A table with a line for each value of `down`, and a column for each value of `across`.

    `Results.pivot` describes the other arguments.
    """
    down, across = _column_list(down), _column_list(across)
    if not rows:
        raise InputError("there are no rows to lay out")
    found: dict[tuple[Labels, Labels], Row] = {}
    for row in rows:
        position = _labels(row, down), _labels(row, across)
        if position in found:
            raise _collision_error(found[position], row)
        found[position] = row
    lines = dict.fromkeys(line for line, _ in found)
    columns = dict.fromkeys(column for _, column in found)

    def cell(line: Labels, column: Labels) -> str:
        row = found.get((line, column))
        return figure_text(row, interval=intervals, paper=paper, digits=digits)

    body = [[*line, *(cell(line, column) for column in columns)] for line in lines]
    header = _headings(down, rows)
    header += [Shown(", ".join(x) or "value", ", ".join(map(shown, x)) or "Value") for x in columns]
    note = _note(rows, intervals, paper)
    if "metric" not in (*down, *across):
        note = f"{listed(dict.fromkeys(metric_heading(row.metric) for row in rows))}. {note}"
    name = subject_name(title or "table")
    return with_best(Table(name, title, note, header, body, naming_columns=len(down)))
