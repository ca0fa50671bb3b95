"""What every table is made of."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from jaxdef.core.files import write_text
from jaxdef.report.results import Row
from jaxdef.storage.runs.folder import Run


class Table(NamedTuple):
    """Cells of text, which print, and go to CSV, Markdown and LaTeX."""

    name: str
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `path.csv`, `path.md` and `path.tex`."""
        from jaxdef.report.formats import FORMATS

        for suffix, as_text in FORMATS.items():
            write_text(Path(f"{os.fspath(path)}.{suffix}"), as_text(self))

    def shortened(self, most: int) -> "Table":
        if len(self.rows) <= most:
            return self
        note = f"The first {most} of {len(self.rows):,} rows. {self.note}"
        return self._replace(rows=self.rows[:most], note=note)

    def __repr__(self) -> str:
        from jaxdef.report.formats import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from jaxdef.report.formats import as_html

        return as_html(self)


def radius_text(eps: float) -> str:
    """As papers write it: 8/255 or 0.03."""
    levels = round(255 * eps, 1) if 0 < eps < 1 else 0
    exact = math.isclose(levels, 255 * eps, rel_tol=1e-6)
    is_short = math.isclose(round(eps, 4), eps, rel_tol=1e-6)
    return f"{levels:g}/255" if exact and not is_short else f"{eps:.6g}"


def cell(row: Row | None, *, interval: bool = False, paper: bool = False, digits: int = 2) -> str:
    if row is None or math.isnan(row.value):
        return "–"
    text = f"{row.value:z.{digits}f}"
    if interval:
        text += f" [{row.low:z.{digits}f}, {row.high:z.{digits}f}]"
    return text + (f" ({row.paper:.2f})" if paper and row.paper is not None else "")


def counts(rows: list[Row]) -> str:
    counts = [row.n for row in rows] or [0]
    low, high = min(counts), max(counts)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def rows_of(run: Run, metric: str, threat_model: str | None = None) -> list[Row]:
    rows = run.results.rows
    return [
        row for row in rows if row.metric == metric and threat_model in (None, row.threat_model)
    ]


def listed(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last
