"""The names of a run folder's files, and reading and writing the three that hold its results.

`run.json` has a format version. Every earlier version can be read, and a later one is refused.

- Version 1 is written for training, the studies, and an evaluation of one model in one threat.
- Version 2 adds the columns `threat`, `norm` and `eps` to `results.csv`. It is written for grids,
  and for rows that were selected or assembled by hand.
- Version 3 adds metrics that start with `inconclusive_`. It is written only for runs that have any,
  and for grids whose models' names are not all in lower case with hyphens.
"""

import csv
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.core.output.files import replacing, write_text
from jaxdef.storage.runs.migrations import migrate
from jaxdef.storage.runs.rows import PLAIN, THREAT_COLUMNS, Row, subject_name
from jaxdef.storage.runs.run import Run
from jaxdef.storage.runs.spreadsheet import csv_text, inert, unmarked

FORMAT_VERSION = 3

# All paths are relative to the run folder.
RUN_FILES = Path("run.json"), Path("results.csv"), Path("figures.npz")
PREDICTIONS = Path("predictions.csv")
REPORT_PAGE, REPORT_FOLDER = Path("report.html"), Path("report")
EXAMPLES = Path("adversarial")
WAITING_EXAMPLES = Path("stages", "examples")
"""Adversarial examples of a run that is not yet published, or that a later run has replaced."""
HALF_WRITTEN = Path("stages", ".half-written")
"""A marker that exists only while the folder may hold a mix of two runs' files."""

Render = Callable[[Run], Mapping[Path, bytes]]
"""Makes a run's report: the content of `REPORT_PAGE` and of each file in `REPORT_FOLDER`."""


def _is_single_evaluation(run: Run) -> bool:
    return run.command == "evaluate" and not run.is_grid


def _needs_threat_columns(run: Run) -> bool:
    """A single evaluation does not, since its settings name its only threat."""
    return not _is_single_evaluation(run) and any(row.threat for row in run.rows)


def _csv_value(row: Row, column: str) -> Any:
    value = getattr(row, column)
    if isinstance(value, float) and column != "eps":
        return round(value, 8)
    return inert(value) if isinstance(value, str) else value


def results_csv(run: Run) -> str:
    """The text of `results.csv`."""
    omitted = () if _needs_threat_columns(run) else THREAT_COLUMNS
    columns = [column for column in Row._fields if column not in omitted]
    lines = [[_csv_value(row, column) for column in columns] for row in run.rows]
    return csv_text([columns, *lines])


def _array_as_list(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return value.tolist()
    raise InputError(f"a {type(value).__name__} cannot be saved among a run's settings or details")


def as_json(value: Any, indent: int) -> str:
    """Like `json.dumps`, but also takes NumPy and JAX values."""
    return json.dumps(value, indent=indent, ensure_ascii=False, default=_array_as_list)


def _format_version(run: Run) -> int:
    has_spelled_names = run.is_grid and any(x != subject_name(x) for x in run.distinct("subject"))
    if has_spelled_names or any(row.is_inconclusive for row in run.rows):
        return 3
    return 2 if _needs_threat_columns(run) or run.command == PLAIN else 1


def write_run(folder: Path, run: Run) -> None:
    """Write the `RUN_FILES`, in the oldest format version that can hold the run."""
    write_text(folder / "results.csv", results_csv(run))
    with replacing(folder / "figures.npz") as draft:
        np.savez_compressed(draft, allow_pickle=False, **run.arrays)
    record = {
        "format_version": _format_version(run),
        **run.origin,
        "details": run.details,
        "warnings": run.warnings,
    }
    write_text(folder / "run.json", as_json(record, 1) + "\n")


def _parse_row(line: dict[str, str]) -> Row:
    return Row(
        subject=unmarked(line["subject"]),
        threat_model=unmarked(line["threat_model"]),
        attack=unmarked(line["attack"]),
        metric=unmarked(line["metric"]),
        value=float(line["value"]),
        n=int(line["n"]),
        low=float(line["low"]),
        high=float(line["high"]),
        paper=float(line["paper"]) if line.get("paper") else None,
        threat=unmarked(line["threat"]) if line.get("threat") else None,
        norm=unmarked(line["norm"]) if line.get("norm") else None,
        eps=float(line["eps"]) if line.get("eps") else None,
    )


def _fill_threat_columns(run: Run) -> None:
    """Copy a single evaluation's threat from its settings into its rows, as a grid has them."""
    norm, eps = run.settings["norm"], run.settings["eps"]
    threat = run.settings.get("threat", f"{norm} {eps}")
    numerator, _, denominator = eps.partition("/")
    radius = float(numerator) / float(denominator or 1)
    run.rows = [row._replace(threat=threat, norm=norm, eps=radius) for row in run.rows]


def read_run(folder: Path) -> Run:
    """Read a run folder. `figures.npz` is optional: without it, the run has no arrays."""
    if (folder / HALF_WRITTEN).exists():
        raise InputError(f"the run in {folder} stopped while writing its files; repeat its command")
    path = folder / "run.json"  # Always the file being read, for the error message.
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no run.json")
    try:
        # A spreadsheet or an editor may have added a byte order mark, hence utf-8-sig.
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        format_version = record.pop("format_version")
        if format_version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {format_version} and this jaxdef reads up to "
                f"{FORMAT_VERSION}; upgrade jaxdef"
            )
        details, warnings = record.pop("details"), record.pop("warnings")
        run = Run(**record, rows=[], details=details, warnings=warnings, arrays={})

        path = folder / "results.csv"
        with path.open(encoding="utf-8-sig", newline="") as file:
            run.rows = [_parse_row(line) for line in csv.DictReader(file)]
        if not run.rows:
            raise ValueError("it has no rows")
        migrate(run)
        if _is_single_evaluation(run):
            _fill_threat_columns(run)

        path = folder / "figures.npz"
        if path.exists():
            with np.load(path) as arrays:
                run.arrays = dict(arrays)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot read {path} ({type(error).__name__}: {error}); repeat the run's command to "
            "write it again"
        ) from error
    return run
