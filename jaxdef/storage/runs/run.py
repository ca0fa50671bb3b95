"""Everything that a run folder records about a finished run."""

import dataclasses
import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypedDict

import jax
import numpy as np

from jaxdef.storage.runs.rows import INCONCLUSIVE, Row

_PACKAGES = ("jaxdef", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


class Origin(TypedDict):
    """How some results were produced. `Run` describes the fields."""

    command: str
    data: str
    seed: int
    settings: dict[str, Any]
    versions: dict[str, str]
    hardware: dict[str, Any]
    stages: dict[str, dict[str, Any]]


@dataclasses.dataclass
class Run:
    """A run's results, and how they were produced. Every table and plot is made from one.

    Attributes:
        command: The kind of run, such as "evaluate", "train" or `PLAIN`.
        data: The name of the data.
        seed: The seed of every random draw.
        settings: The command's settings, as JSON values.
        versions: Python's version and the main packages'.
        hardware: The device and the CPU.
        stages: For each stage, its `seconds` and whether it was `reused`.
        rows: The figures that are fractions. They are stored in `results.csv`.
        details: Other figures, such as distances and query counts, as JSON values.
        warnings: What was withheld or corrected, and why a figure may be wrong.
        arrays: The plots' data, named `kind/label`. They are stored in `figures.npz`.
    """

    command: str
    data: str
    seed: int
    settings: dict[str, Any]
    versions: dict[str, str]
    hardware: dict[str, Any]
    stages: dict[str, dict[str, Any]]
    rows: list[Row]
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def origin(self) -> Origin:
        return Origin(
            command=self.command,
            data=self.data,
            seed=self.seed,
            settings=self.settings,
            versions=self.versions,
            hardware=self.hardware,
            stages=self.stages,
        )

    @property
    def is_grid(self) -> bool:
        """Whether this is an evaluation of several models or several threats."""
        return self.command == "evaluate" and "cells" in self.settings

    def row(self, subject: str, threat_model: str, attack: str, metric: str) -> Row | None:
        """The first row with these four names, if there is one."""
        wanted = subject, threat_model, attack, metric
        # Comparing one name first is several times quicker, and a study has thousands of rows.
        return next((x for x in self.rows if x.subject == subject and x[:4] == wanted), None)

    def where(self, **columns: str) -> list[Row]:
        """The rows that have the given value in each of these columns."""
        return [
            row
            for row in self.rows
            if all(getattr(row, column) == value for column, value in columns.items())
        ]

    def figures(self, metric: str, **columns: str) -> list[Row]:
        """The rows for a metric that match `columns`, whether or not they are inconclusive."""
        return [x for x in self.where(**columns) if x.metric in (metric, INCONCLUSIVE + metric)]

    def distinct(self, column: str, **columns: str) -> list[str]:
        """The values of `column` among the rows that match `columns`, in order of appearance."""
        return list(dict.fromkeys(getattr(row, column) for row in self.where(**columns)))

    def arrays_in(self, group: str) -> dict[str, np.ndarray]:
        """The arrays named `group/LABEL`, by label."""
        prefix = f"{group}/"
        return {
            name.removeprefix(prefix): array
            for name, array in self.arrays.items()
            if name.startswith(prefix)
        }


def _hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "cpu": named[1] if named else platform.machine(),
        # Count the cores that this process may use, since a cluster's job may not get them all.
        "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
    }


def current_origin(
    command: str, data: str, seed: int, settings: dict[str, Any], stages: dict[str, dict[str, Any]]
) -> Origin:
    """The origin of a run in this process, with this machine's versions and hardware."""
    return Origin(
        command=command,
        data=data,
        seed=seed,
        settings=settings,
        versions={"python": platform.python_version()} | {x: version(x) for x in _PACKAGES},
        hardware=_hardware(),
        stages=stages,
    )
