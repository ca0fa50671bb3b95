"""What an evaluation or a study found.

The rest of this package is built on `Results`, so its methods import that rest when they run.
"""

import dataclasses
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.core.files import write_text
from jaxdef.core.metrics import Estimate
from jaxdef.storage.runs.rows import PLAIN, THREAT_COLUMNS, Row, subject_name

if TYPE_CHECKING:
    import pandas as pd

    from jaxdef.report.cells import Table
    from jaxdef.storage.runs.folder import Run

__all__ = ["PLAIN", "THREAT_COLUMNS", "Results", "Row", "subject_name"]
_PRINTED_ROWS, _PRINTED_WARNINGS = 30, 5


def check_column(name: str) -> str:
    if name not in Row._fields:
        raise InputError(f"there is no column {name!r}; choose from {', '.join(Row._fields)}")
    return name


def _same(held: Any, wanted: Any) -> bool:
    if isinstance(held, float) and isinstance(wanted, float | np.floating):
        return math.isclose(held, wanted, rel_tol=1e-6)  # A radius may have been a float32.
    return bool(held == wanted)


@dataclasses.dataclass(repr=False)
class Results:
    """The figures of an evaluation or a study, each with its 95% interval.

    It prints as its headline tables, and goes to pandas, CSV, LaTeX and an HTML report.

    Args:
        rows: A named tuple for each figure, with the columns `subject`, `threat_model`,
            `attack`, `metric`, `value`, `n`, the interval `low` and `high`, and the `paper`'s
            figure. An evaluation's also have the `threat`'s name, its `norm` and its `eps`.
        details: Figures that are not fractions, such as distances and query counts.
        warnings: What was withheld or corrected, and reasons to doubt the figures.
        arrays: What the plots are drawn from, named `kind/label`.

    Example:
        >>> results = jaxdef.Results()
        >>> for name, right in {"plain": 2, "hardened": 7}.items():
        ...     share = jaxdef.proportion(np.arange(10) < right)
        ...     results.add(name, "white-box", "pgd", "correct_rate", share)
        >>> results.select(subject="hardened").rows[0].value
        0.7
        >>> results.pivot("subject", "attack").rows
        [['plain', '0.20 [0.06, 0.51]'], ['hardened', '0.70 [0.40, 0.89]']]
    """

    rows: list[Row] = dataclasses.field(default_factory=list)
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    _origin: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, kw_only=True)
    """The other fields of the `Run` that these came from."""

    @property
    def withheld(self) -> list[dict[str, str]]:
        """The figures that an evaluation left out because they would be wrong.

        Each entry has the `subject`, `threat` and `attack`, the `kind` of diagnostic, and the
        `reason` in sentences.
        """
        return self.details.get("withheld", [])

    def add(
        self, subject: str, threat_model: str, attack: str, metric: str, estimate: Estimate
    ) -> None:
        """Append a row.

        Args:
            subject: The model, defense or detector.
            threat_model: What the attacker knows, such as "white-box"; "clean" for no attacker.
            attack: Its name; "all" for a figure over all attacks, and "none" for no attack.
            metric: What was measured.
            estimate: The figure and its interval.
        """
        value, low, high, n = estimate
        self.rows.append(Row(subject, threat_model, attack, metric, value, n, low, high))

    def select(self, **columns: Any) -> "Results":
        """Keep some of the rows.

        Args:
            **columns: For each column, the value to keep or a collection of values.

        Returns:
            The rows that match in every column, in their order, with all the warnings but no
            details or arrays.
        """
        rows = self.rows
        for name, given in columns.items():
            held = dict.fromkeys(getattr(row, check_column(name)) for row in self.rows)
            several = isinstance(given, Iterable) and not isinstance(given, str)
            wanted = list(given) if several else [given]
            if not (kept := {x for x in held if any(_same(x, y) for y in wanted)}):
                raise InputError(
                    f"no row has {name}={given!r}; there are: {', '.join(map(str, held))}"
                )
            rows = [row for row in rows if getattr(row, name) in kept]
        origin = self._origin and self._origin | {"command": PLAIN}
        return Results([*rows], warnings=[*self.warnings], _origin=origin)

    def pivot(
        self,
        rows: str | tuple[str, ...] = "subject",
        columns: str | tuple[str, ...] = "attack",
        *,
        intervals: bool = True,
        paper: bool = True,
        digits: int = 2,
        title: str = "",
    ) -> "Table":
        """Lay the figures out as a table. Two figures for one cell are an error; `select` first.

        Args:
            rows: The column, or the columns, whose values name the table's rows.
            columns: The same for the table's columns.
            intervals: Show 95% intervals, in square brackets.
            paper: Show the paper's figures where there are any, in round brackets.
            digits: Decimal places.
            title: The table's caption.

        Returns:
            A table of text, with a `header` and `rows`. It prints, and `save(path)` writes it as
            `path.csv`, `path.md` and `path.tex`.
        """
        from jaxdef.report.entries import budget_note
        from jaxdef.report.layouts import pivot

        table = pivot(self.rows, rows, columns, intervals, paper, digits, title)
        budgets = budget_note(self._run()) if self._origin else ""
        return table._replace(note=table.note + budgets)

    def to_pandas(self) -> "pd.DataFrame":
        """Give the rows to pandas, which must be installed.

        Returns:
            A data frame with a row for each figure.
        """
        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError(
                "to_pandas needs pandas: pip install pandas, or use to_csv"
            ) from error
        frame = pd.DataFrame(self.rows, columns=Row._fields)
        return frame.astype({"paper": float, "eps": float})

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """Give the rows as in a run's `results.csv`.

        Args:
            path: Also write them to this file.

        Returns:
            The text.
        """
        from jaxdef.storage.runs.folder import results_csv

        return _written(results_csv(self._run()), path)

    def to_latex(self, path: str | os.PathLike[str] | None = None) -> str:
        """Give the headline tables, or a selection's rows, as LaTeX.

        Args:
            path: Also write them to this file.

        Returns:
            The text, which needs the booktabs and adjustbox packages.
        """
        from jaxdef.report.formats import as_latex

        return _written("\n".join(map(as_latex, self._tables())), path)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a run folder, with `report.html`, which `load` and `jaxdef report` open.

        Args:
            folder: An earlier run there is replaced. A file that jaxdef did not write never is.
        """
        from jaxdef.storage.runs.publish import save_run

        if not self.rows:
            raise InputError("these results have no rows to save")
        save_run(Path(folder), self._run())

    @staticmethod
    def load(folder: str | os.PathLike[str]) -> "Results":
        """Read a run folder.

        Args:
            folder: Written by `save`, by `evaluate` or by a command.

        Returns:
            Its results.
        """
        from jaxdef.storage.runs.folder import read_run

        return read_run(Path(folder)).results

    def _run(self) -> "Run":
        from jaxdef.storage.runs.folder import Run, origin

        return Run(**(self._origin or origin(PLAIN, "", 0, {}, {})), results=self)

    def _tables(self) -> list["Table"]:
        from jaxdef.report.layouts import listing
        from jaxdef.report.tables import headline_tables

        whole = self._origin and self.rows
        return (headline_tables(self._run()) if whole else []) or [listing(self.rows)]

    def _shown(self) -> tuple[list["Table"], list[str]]:
        tables = [table.shortened(_PRINTED_ROWS) for table in self._tables()]
        lines = [f"Warning: {x}" for x in self.warnings[:_PRINTED_WARNINGS]]
        more = len(self.warnings) - len(lines)
        return tables, lines + [f"`warnings` has {more} more."] * bool(more)

    def __repr__(self) -> str:
        tables, lines = self._shown()
        return "\n\n".join(map(str, [*tables, *lines]))

    def _repr_html_(self) -> str:
        from jaxdef.report.formats import as_html, tag

        tables, lines = self._shown()
        return "\n".join([*map(as_html, tables), *(tag("p", x) for x in lines)])


def _written(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        write_text(Path(path), text)
    return text
