"""The files of a run: `run.json`, `results.csv` and `figures.npz`."""

import csv
import dataclasses
import json
import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.core.files import replacing, write_text
from jaxdef.report.results import PLAIN, THREAT_COLUMNS, Results, Row
from jaxdef.storage.runs.migrations import migrate
from jaxdef.storage.runs.spreadsheet import csv_text, inert, unmarked

# Version 2 has the columns that tell threats apart. A run that needs none is still written as 1.
FORMAT_VERSION = 2
RUN_FILES = Path("run.json"), Path("results.csv"), Path("figures.npz")
# Present only while the folder may hold files of two runs.
HALF_WRITTEN = Path("stages", ".half-written")
# An evaluation's examples, and those that are not yet or no longer part of its run.
EXAMPLES, WAITING_EXAMPLES = Path("adversarial"), Path("stages", "examples")
PREDICTIONS = Path("predictions.csv")

_PACKAGES = ("jaxdef", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@dataclasses.dataclass
class Run:
    command: str
    data: str
    seed: int
    settings: dict[str, Any]
    versions: dict[str, str]
    hardware: dict[str, Any]
    stages: dict[str, dict[str, Any]]
    results: Results

    @property
    def is_grid(self) -> bool:
        return self.command == "evaluate" and "cells" in self.settings

    def row(self, subject: str, threat_model: str, attack: str, metric: str) -> Row | None:
        wanted = subject, threat_model, attack, metric
        return next((row for row in self.results.rows if row[:4] == wanted), None)

    def distinct(self, column: str, **where: str) -> list[str]:
        """The values in a column, in order, among the rows that match `where`."""
        rows = (row._asdict() for row in self.results.rows)
        return list(dict.fromkeys(row[column] for row in rows if where.items() <= row.items()))


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}


def hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "cpu": named[1] if named else platform.machine(),
        # A cluster's job may use only some of the machine's cores.
        "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
    }


def origin(
    command: str, data: str, seed: int, settings: dict[str, Any], stages: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    """The fields of a `Run` made here and now, but for its results."""
    made = {"command": command, "data": data, "seed": seed, "settings": settings}
    return made | {"versions": versions(), "hardware": hardware(), "stages": stages}


def _names_threats(run: Run) -> bool:
    """A single evaluation has its one threat in its settings."""
    is_single = run.command == "evaluate" and not run.is_grid
    return not is_single and any(row.threat for row in run.results.rows)


def results_csv(run: Run) -> str:
    def text(row: Row, column: str) -> Any:
        value = getattr(row, column)
        if isinstance(value, float) and column != "eps":
            return round(value, 8)
        return inert(value) if isinstance(value, str) else value

    left_out = () if _names_threats(run) else THREAT_COLUMNS
    columns = [x for x in Row._fields if x not in left_out]
    return csv_text([columns, *([text(row, x) for x in columns] for row in run.results.rows)])


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return value.tolist()
    raise InputError(f"a {type(value).__name__} cannot be saved among a run's settings or details")


def as_json(value: Any, indent: int) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False, default=_plain)


def write_run(folder: Path, run: Run) -> None:
    write_text(folder / "results.csv", results_csv(run))
    with replacing(folder / "figures.npz") as draft:
        np.savez_compressed(draft, allow_pickle=False, **run.results.arrays)
    is_new = _names_threats(run) or run.command == PLAIN
    record = {"format_version": 2 if is_new else 1, **vars(run)}
    results = record.pop("results")
    record |= {"details": results.details, "warnings": results.warnings}
    write_text(folder / "run.json", as_json(record, 1) + "\n")


def _parse_row(cells: dict[str, str]) -> Row:
    parsed: dict[str, Any] = {x: unmarked(cells[x]) for x in Row._fields[:4]}
    parsed |= {x: float(cells[x]) for x in ("value", "low", "high")} | {"n": int(cells["n"])}
    parsed |= {x: float(cells[x]) for x in ("paper", "eps") if cells.get(x)}
    return Row(**parsed, **{x: unmarked(cells[x]) for x in ("threat", "norm") if cells.get(x)})  # type: ignore[arg-type]


def _name_threat(run: Run) -> None:
    norm, eps = run.settings["norm"], run.settings["eps"]
    threat = run.settings.get("threat", f"{norm} {eps}")
    levels, _, scale = eps.partition("/")
    radius = float(levels) / float(scale or 1)
    run.results.rows = [x._replace(threat=threat, norm=norm, eps=radius) for x in run.results.rows]


def read_run(folder: Path) -> Run:
    """Open a run folder. Without `figures.npz` it has only the figures that its rows give."""
    if (folder / HALF_WRITTEN).exists():
        raise InputError(f"the run in {folder} stopped while writing its files; repeat its command")
    if not (folder / "run.json").is_file():
        raise InputError(f"{folder} is not a run folder: it has no run.json")
    path = folder / "run.json"
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        if (found := record.pop("format_version")) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {found} and this jaxdef reads up to "
                f"{FORMAT_VERSION}; upgrade jaxdef"
            )
        results = Results([], record.pop("details"), record.pop("warnings"), _origin=record)
        run = Run(**record, results=results)
        with (path := folder / "results.csv").open(encoding="utf-8-sig", newline="") as file:
            results.rows = [_parse_row(cells) for cells in csv.DictReader(file)]
        if not results.rows:
            raise ValueError("it has no rows")
        migrate(run)
        if run.command == "evaluate" and not run.is_grid:
            _name_threat(run)
        if (path := folder / "figures.npz").exists():
            with np.load(path) as arrays:
                results.arrays = dict(arrays)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot read {path} ({type(error).__name__}: {error}); repeat the run's command to "
            "write it again"
        ) from error
    return run
