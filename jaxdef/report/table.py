"""The table of text that every report is built from."""

import os
from pathlib import Path
from typing import NamedTuple

from jaxdef.core.output.files import write_text
from jaxdef.report.formats import FORMATS, as_html
from jaxdef.report.terminal import as_text


class Table(NamedTuple):
    """A table of text, which prints and can be saved as CSV, Markdown and LaTeX.

    `header`, `rows` and the CSV file hold column names and fractions. The other forms show
    headings, per cents and the best figures in bold.

    Attributes:
        name: The stem of its files in a run folder's `report/`.
        title: The caption above it.
        note: The sentences below it, which say how to read it.
        header: A heading for each column.
        rows: A list of cells for each row. The first cell names the row.
        naming_columns: How many of the first columns it takes to tell the rows apart.
        csv_only: The names of columns that would tell a reader nothing, and are not shown.
        bold_note: A sentence on what bold means, which is shown if anything is bold.
    """

    name: str
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]
    naming_columns: int = 1
    csv_only: tuple[str, ...] = ()
    bold_note: str = "The best are in bold."

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `path.csv`, `path.md` and `path.tex`. The file's name starts its label."""
        named = self._replace(name=Path(path).name)
        for suffix, convert in FORMATS.items():
            write_text(Path(f"{os.fspath(path)}.{suffix}"), convert(named))

    def shortened(self, most: int) -> "Table":
        """The first `most` rows, with a note if any were dropped."""
        if len(self.rows) <= most:
            return self
        note = f"The first {most} of {len(self.rows):,} rows. {self.note}"
        return self._replace(rows=self.rows[:most], note=note)

    def with_column(self, heading: str, cells: list[str]) -> "Table":
        """The table with one more column on the right."""
        rows = [[*row, cell] for row, cell in zip(self.rows, cells, strict=True)]
        return self._replace(header=[*self.header, heading], rows=rows)

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)
