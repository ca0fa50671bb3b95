"""What every command does with its output folder."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import platformdirs

from jaxdef.core.errors import InputError
from jaxdef.core.progress import say, show_progress
from jaxdef.engine.warnings import EvaluationWarning
from jaxdef.report.folder import Run, hardware, versions, write_run
from jaxdef.report.formats import print_table
from jaxdef.report.page import write_report
from jaxdef.report.tables import headline_tables
from jaxdef.store.stages import Stages
from jaxdef.studies.results import Results


def _cache_compilations() -> None:
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxdef"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@dataclasses.dataclass
class Workspace:
    folder: Path
    stages: Stages

    def finish(
        self, command: str, data: str, seed: int, settings: dict[str, Any], results: Results
    ) -> None:
        """Write the run's files, and print its tables."""
        run = Run(command, data, seed, settings, versions(), hardware(), self.stages.times, results)
        write_run(self.folder, run)
        write_report(self.folder, run)
        for table in headline_tables(run):
            print_table(table)
        for warning in results.warnings:
            say(f"Warning: {warning}")
        print(f"\nReport: {self.folder / 'report.html'}")


@contextlib.contextmanager
def workspace(folder: Path) -> Iterator[Workspace]:
    """Hold `folder` against other processes."""
    if folder.is_file():
        raise InputError(f"--out {folder} is a file; name a folder")
    (folder / "stages").mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / "stages" / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another run is using {folder}; wait, or choose another --out") from None
    _cache_compilations()
    with contextlib.ExitStack() as stack, show_progress(), warnings.catch_warnings():
        stack.callback(lock.release)
        warnings.simplefilter("ignore", EvaluationWarning)  # They are printed with the tables.
        yield Workspace(folder, Stages(folder / "stages"))
