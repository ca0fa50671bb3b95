"""`Results`: what an evaluation or a study returns, and its ways to be shown and saved."""

import dataclasses
import math
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.core.metrics import Estimate
from jaxdef.core.output.files import write_text
from jaxdef.report.budgets import budget_note
from jaxdef.report.evaluation.conditions import selection_note
from jaxdef.report.formats import as_html, tag
from jaxdef.report.gate import Gate, gate_in
from jaxdef.report.kinds import headline_tables
from jaxdef.report.latex import as_latex
from jaxdef.report.layouts import check_column, listing, pivot
from jaxdef.report.page import report_files
from jaxdef.report.spelling import spelled_table
from jaxdef.report.summary import summary_json
from jaxdef.report.table import Table
from jaxdef.storage.runs.folder import read_run, results_csv
from jaxdef.storage.runs.publish import Publisher
from jaxdef.storage.runs.rows import PLAIN, Row, subject_name
from jaxdef.storage.runs.run import Origin, Run, current_origin

if TYPE_CHECKING:
    import pandas as pd

_PRINTED_ROWS, _PRINTED_WARNINGS = 30, 5


def _matches(value: Any, wanted: Any) -> bool:
    if isinstance(value, float) and isinstance(wanted, float | np.floating):
        return math.isclose(value, wanted, rel_tol=1e-6)  # A radius may have been a float32.
    return bool(value == wanted)


def _matching(values: Collection[Any], wanted: Any, column: str) -> list[Any]:
    """The values that `select` keeps. So "pgd-at-ours" finds "PGD-AT (ours)", and the reverse."""
    exact = [value for value in values if _matches(value, wanted)]
    if exact or column not in ("subject", "attack", "threat_model") or not isinstance(wanted, str):
        return exact
    return [value for value in values if subject_name(value) == subject_name(wanted)]


def _write_if_asked(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        write_text(Path(path), text)
    return text


@dataclasses.dataclass(repr=False)
class Results:
    """The figures of an evaluation or a study, each with its 95% interval.

    It prints as its headline tables, and goes to pandas, CSV, LaTeX and an HTML report.

    Args:
        rows: A named tuple for each figure, with the columns `subject`, `threat_model`,
            `attack`, `metric`, `value`, `n`, the interval `low` and `high`, and the `paper`'s
            figure. An evaluation's also have the `threat`'s name, its `norm` and its `eps`.
        details: Figures that are not fractions, such as distances and query counts.
        warnings: What was withheld or corrected, and why a figure may be wrong.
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
    # How the run that these came from was made. Rows that were assembled by hand have none.
    _origin: Origin | None = dataclasses.field(default=None, compare=False, kw_only=True)
    # The run folder that holds them, if one does.
    _folder: Path | None = dataclasses.field(default=None, compare=False, kw_only=True)

    @property
    def withheld(self) -> list[dict[str, str]]:
        """The figures that an evaluation left out because they would be wrong.

        Each entry has the `subject`, `threat` and `attack`, the `kind` of diagnostic, and the
        `reason` in sentences.
        """
        return self.details.get("withheld", [])

    @property
    def inconclusive(self) -> list[Row]:
        """The rows of attacks that proved too weak, whose metrics start with `inconclusive_`."""
        return [row for row in self.rows if row.is_inconclusive]

    @property
    def gate(self) -> Gate | None:
        """The verdict on an evaluation's `min_accuracy` and `baseline`; None if it had neither.

        It is true only if it passed, so a test can `assert results.gate`. Its `status` is "passed",
        "failed" or "inconclusive", its `checks` give the reasons, and its `caveats` the limits.
        """
        return gate_in(self.details)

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
            **columns: For each column, the value to keep or a collection of values. A name that
                no row has stands for those that differ from it only in case and punctuation.

        Returns:
            The rows that match in every column, in their order, with all the warnings but no
            details or arrays.
        """
        rows = self.rows
        for column, given in columns.items():
            check_column(column)
            present = dict.fromkeys(getattr(row, column) for row in self.rows)
            is_collection = isinstance(given, Iterable) and not isinstance(given, str)
            wanted = list(given) if is_collection else [given]
            kept = {value for x in wanted for value in _matching(present, x, column)}
            if not kept:
                raise InputError(
                    f"no row has {column}={given!r}; there are: {', '.join(map(str, present))}"
                )
            rows = [row for row in rows if getattr(row, column) in kept]
        selection = Results(list(rows), warnings=list(self.warnings))
        if self._origin is not None:
            # The run's own tables need all its rows. Its settings still give the query budgets.
            selection._origin = self._origin.copy()
            selection._origin["command"] = PLAIN
        return selection

    def pivot(
        self,
        rows: str | tuple[str, ...] = "subject",
        columns: str | tuple[str, ...] = "attack",
        *,
        intervals: bool = True,
        paper: bool = True,
        digits: int = 2,
        title: str = "",
    ) -> Table:
        """Lay the figures out as a table. Two figures for one cell are an error; `select` first.

        Args:
            rows: The column, or the columns, whose values name the table's rows.
            columns: The same for the table's columns.
            intervals: Show 95% intervals, in square brackets.
            paper: Show the paper's figures where there are any, in round brackets.
            digits: Decimal places of the fractions. Per cents have two fewer, and at least one.
            title: The table's caption.

        Returns:
            A table of text, with a `header` and `rows`. It prints, and `save(path)` writes it as
            `path.csv`, `path.md` and `path.tex`. `header`, `rows` and the CSV file hold fractions.
            The other forms show per cents, with the best of the subjects in bold.
        """
        table = pivot(self.rows, rows, columns, intervals, paper, digits, title)
        if self._origin is None:
            return table
        run = self._run()
        note = table.note + selection_note(run) + budget_note(run)
        return spelled_table(run, table._replace(note=note))

    def to_pandas(self) -> "pd.DataFrame":
        """Convert the rows to a data frame. pandas must be installed.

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
        """Convert the rows to CSV, as in a run's `results.csv`.

        Args:
            path: Also write them to this file.

        Returns:
            The text.
        """
        return _write_if_asked(results_csv(self._run()), path)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """Convert an evaluation's main figures and its gate's verdict to JSON, as `--json` does.

        Args:
            path: Also write them to this file.

        Returns:
            The text.
        """
        run = self._run()
        if run.command != "evaluate":
            raise InputError("only a whole evaluation has a summary in JSON; use to_csv")
        return _write_if_asked(summary_json(run, self._folder), path)

    def to_latex(self, path: str | os.PathLike[str] | None = None) -> str:
        """Convert the headline tables, or a selection's rows, to LaTeX.

        Args:
            path: Also write them to this file.

        Returns:
            The text, which needs the booktabs and adjustbox packages.
        """
        return _write_if_asked("\n".join(map(as_latex, self._tables())), path)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a run folder, with `report.html`, which `load` and `jaxdef report` open.

        Args:
            folder: An earlier run there is replaced. If a file that jaxdef did not write is in
                the way, that is an `InputError`.
        """
        if not self.rows:
            raise InputError("these results have no rows to save")
        Publisher(Path(folder), report_files).save(self._run())

    @staticmethod
    def load(folder: str | os.PathLike[str]) -> "Results":
        """Read a run folder.

        Args:
            folder: Written by `save`, by `evaluate` or by a command.

        Returns:
            Its results.
        """
        run = read_run(Path(folder))
        parts = run.rows, run.details, run.warnings, run.arrays
        return Results(*parts, _origin=run.origin, _folder=Path(folder))

    @property
    def _settings(self) -> dict[str, Any]:
        """The settings that `run.json` will record. The run that made these may add to them."""
        assert self._origin is not None
        return self._origin["settings"]

    def _run(self) -> Run:
        """These results in the form that is stored, and that reports are made from."""
        origin = self._origin or current_origin(PLAIN, "", 0, {}, {})
        return Run(
            **origin,
            rows=self.rows,
            details=self.details,
            warnings=self.warnings,
            arrays=self.arrays,
        )

    def _tables(self) -> list[Table]:
        """The run's headline tables, or a listing of the rows if it has none."""
        tables = headline_tables(self._run()) if self._origin and self.rows else []
        return tables or [listing(self.rows)]

    def _preview(self) -> tuple[list[Table], list[str]]:
        """The first rows of each table, and the first warnings."""
        tables = [table.shortened(_PRINTED_ROWS) for table in self._tables()]
        lines = [f"Warning: {warning}" for warning in self.warnings[:_PRINTED_WARNINGS]]
        if len(self.warnings) > _PRINTED_WARNINGS:
            lines.append(f"`warnings` has {len(self.warnings) - _PRINTED_WARNINGS} more.")
        return tables, lines + ([] if self.gate is None else self.gate.lines())

    def __repr__(self) -> str:
        tables, lines = self._preview()
        return "\n\n".join([*map(str, tables), *lines])

    def _repr_html_(self) -> str:
        tables, lines = self._preview()
        return "\n".join([*map(as_html, tables), *(tag("p", line) for line in lines)])
