"""What every command does with its output folder."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import absl.logging

from jaxdef.adapters.identity import behaviours_in
from jaxdef.core import hosts
from jaxdef.core.compilation_cache import cache_compilations
from jaxdef.core.errors import EvaluationWarning
from jaxdef.core.progress import say, show_progress
from jaxdef.core.text import printable
from jaxdef.core.warnings import show
from jaxdef.report.formats import print_table
from jaxdef.report.results import Results
from jaxdef.storage.runs.folder import origin
from jaxdef.storage.runs.publish import Products, holding, publish_run
from jaxdef.storage.runs.publish import rebuild_report as rebuild_report
from jaxdef.storage.stages import Stages


def open_stages(folder: Path | None) -> Stages:
    """The stage cache of a run's folder. With None, nothing is kept."""
    return Stages(None if folder is None else folder / "stages", behaviours_in)


@contextlib.contextmanager
def _quiet_failed_saves() -> Iterator[None]:
    """We name the error in one line; Orbax, and its writes still under way, add tracebacks."""
    earlier = sys.unraisablehook

    def report(event: "sys.UnraisableHookArgs") -> None:
        if str(event.exc_value) != "Event loop is closed":
            earlier(event)

    absl.logging.set_verbosity("fatal")
    sys.unraisablehook = report
    yield
    sys.unraisablehook = earlier  # After a failure it stays, for the writes that outlast us.


def describe(
    results: Results,
    command: str,
    data: str,
    seed: int,
    settings: dict[str, Any],
    stage_times: Mapping[str, dict[str, Any]],
) -> Results:
    """Tell `results` where they came from, which their tables and `save` need, and return them."""
    results._origin = origin(command, data, seed, settings, dict(stage_times))
    return results


def print_results(results: Results, folder: Path) -> None:
    show(results.warnings)  # Most were shown when they were found.
    for table in results._tables():
        print_table(table)
    for sentence in results.details.get("modules", ()):
        say(sentence)
    if results.warnings:
        say(f"Warnings: {len(results.warnings)}. They stand above, and at the top of the report.")
    print(f"\nReport: {printable(str(folder / 'report.html'))}")


@dataclasses.dataclass
class Workspace:
    folder: Path | None
    stages: Stages
    prints: bool = True

    def finish(
        self,
        command: str,
        data: str,
        seed: int,
        settings: dict[str, Any],
        results: Results,
        write_products: Products | None = None,
        outdated: Iterable[Path] = (),
    ) -> None:
        """Write the run's files and products all together, and print its tables."""
        results.details |= {"not_cached": self.stages.notes} if self.stages.notes else {}
        run = describe(results, command, data, seed, settings, self.stages.times)._run()
        folder = self.folder
        if folder is None:
            return

        def write() -> None:
            publish_run(folder, run, write_products, outdated)
            if self.prints:
                print_results(results, folder)

        hosts.on_first(write)


@contextlib.contextmanager
def quiet_workspace(
    folder: Path | None, products: Iterable[Path] | None = ()
) -> Iterator[Workspace]:
    """A folder that is held, and its stages. It prints nothing, and changes no global setting."""
    with contextlib.nullcontext() if folder is None else holding(folder, products):
        yield Workspace(folder, open_stages(folder), prints=False)


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """The settings that a command may change, since the process is its own."""
    cache_compilations()
    with contextlib.ExitStack() as stack, warnings.catch_warnings(), _quiet_failed_saves():
        warnings.simplefilter("ignore", EvaluationWarning)  # They are printed with the tables.
        if hosts.is_first():
            stack.enter_context(show_progress())
        yield


@contextlib.contextmanager
def workspace(folder: Path | None, products: Iterable[Path] | None = ()) -> Iterator[Workspace]:
    """A command's folder; `holding` says what `products` are."""
    with quiet_workspace(folder, products) as space, as_command():
        yield dataclasses.replace(space, prints=True)
