"""How a table's text looks to people.

A table serves two readers. Its `header`, `rows` and CSV file are for programs, and hold column
names and fractions. The terminal, HTML, Markdown and LaTeX are for people, and show headings, per
cents and bold. A `Shown` cell carries both forms, and `view_of` gives the second for a whole table.
"""

import re
import unicodedata
from typing import NamedTuple, Protocol, Self

from jaxdef.core.output.text import printable
from jaxdef.storage.runs.rows import Row

# A count, a distance, or the dash of a missing figure.
_NUMBER = re.compile(r"-?\d[\d,.e+-]*|–")


class Shown(str):
    """A cell's plain text, which people see in another form.

    Attributes:
        shown: What people see.
        row: The figure that the cell gives, if it gives one.
        is_bold: Whether that figure is the best among its rivals.
    """

    shown: str
    row: Row | None
    is_bold: bool

    def __new__(
        cls, plain: str, shown: str = "", row: Row | None = None, is_bold: bool = False
    ) -> Self:
        cell = super().__new__(cls, plain)
        cell.shown, cell.row, cell.is_bold = shown or str(plain), row, is_bold
        return cell


def shown(cell: str) -> str:
    """What people see of any cell."""
    return cell.shown if isinstance(cell, Shown) else cell


def row_of(cell: str) -> Row | None:
    return cell.row if isinstance(cell, Shown) else None


def headings(*names: str) -> list[str]:
    """Column names of jaxdef's own, which people see with a capital."""
    return [Shown(name, shown(name)[:1].upper() + shown(name)[1:]) for name in names]


class TableText(Protocol):
    """The fields of a `Table`. That class imports the formats for its own methods."""

    @property
    def name(self) -> str: ...
    @property
    def title(self) -> str: ...
    @property
    def note(self) -> str: ...
    @property
    def header(self) -> list[str]: ...
    @property
    def rows(self) -> list[list[str]]: ...
    @property
    def naming_columns(self) -> int: ...
    @property
    def csv_only(self) -> tuple[str, ...]: ...
    @property
    def bold_note(self) -> str: ...


class Entry(NamedTuple):
    """A cell for people. A figure's interval is kept apart, so that values can be aligned."""

    text: str
    interval: str = ""
    is_bold: bool = False


class ViewColumn(NamedTuple):
    heading: str
    entries: list[Entry]
    is_numeric: bool


class View(NamedTuple):
    """A table for people, with no control characters. `label` names it in cross-references."""

    title: str
    note: str
    label: str
    columns: list[ViewColumn]

    def lines(self) -> list[tuple[Entry, ...]]:
        return list(zip(*(column.entries for column in self.columns), strict=True))


def _entry(cell: str) -> Entry:
    text = printable(shown(cell))
    if not isinstance(cell, Shown) or cell.row is None or cell.row.is_inconclusive:
        return Entry(text)
    value, _, interval = text.partition(" ")
    return Entry(value, interval, cell.is_bold)


def _label(table: TableText) -> str:
    """The table's name and title in ASCII, which tells it from other runs' tables in one paper."""
    text = unicodedata.normalize("NFKD", f"{table.name} {table.title}".replace("∞", "inf"))
    name, words = re.findall(r"[a-z0-9]+", table.name), re.findall(r"[a-z0-9]+", text.lower())
    return "-".join(name if words == name * 2 else words) or "table"


def view_of(table: TableText, *, has_bold: bool = True) -> View:
    """The table as people see it. Pass `has_bold` false for a medium that cannot show bold."""
    columns = []
    for number, heading in enumerate(table.header):
        if heading in table.csv_only:
            continue
        cells = [row[number] for row in table.rows]
        is_numeric = any(map(row_of, cells)) or all(map(_NUMBER.fullmatch, cells))
        is_numeric &= number >= table.naming_columns
        columns.append(ViewColumn(printable(shown(heading)), [*map(_entry, cells)], is_numeric))
    note = table.note
    if has_bold and any(entry.is_bold for column in columns for entry in column.entries):
        note = f"{note} {table.bold_note}".lstrip()
    return View(printable(table.title), printable(note), _label(table), columns)
