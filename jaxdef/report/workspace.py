"""How a command or `evaluate` uses its run folder: lock it, cache stages in it, and publish.

    with workspace(folder) as space:
        model = space.stages.run("train", train, images, labels)
        ...
        space.finish("train", data_name, seed, settings, results)

This is where the stage cache, the run folder and the report meet.
"""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import absl.logging

from jaxdef.adapters.behaviour import stage_cache
from jaxdef.core.errors import EvaluationWarning
from jaxdef.core.output.progress import say, show_progress
from jaxdef.core.output.text import printable
from jaxdef.core.output.warnings import show
from jaxdef.core.runtime import hosts
from jaxdef.core.runtime.compilation_cache import cache_compilations
from jaxdef.report.evaluation.evidence import side_work_sentences
from jaxdef.report.gate import gate_in
from jaxdef.report.page import report_files
from jaxdef.report.results import Results
from jaxdef.report.terminal import print_paragraphs, print_table
from jaxdef.storage.cache.stages import Stages
from jaxdef.storage.runs.cells import cells_of
from jaxdef.storage.runs.folder import REPORT_PAGE
from jaxdef.storage.runs.publish import Publisher, WriteProducts
from jaxdef.storage.runs.run import Run, current_origin


def open_stages(folder: Path | None) -> Stages:
    """The stage cache of a run folder. With None, nothing is cached."""
    return stage_cache(None if folder is None else folder / "stages")


def describe(
    results: Results,
    command: str,
    data: str,
    seed: int,
    settings: dict[str, Any],
    stage_times: Mapping[str, dict[str, Any]],
) -> Results:
    """Record in `results` which run made them, and return them. Their tables depend on that."""
    results._origin = current_origin(command, data, seed, settings, dict(stage_times))
    return results


def rebuild_report(folder: Path, run: Run) -> None:
    """Write the report again for `run`, which was read from `folder`."""
    Publisher(folder, report_files).replace_report(run)


def print_ending(details: dict[str, Any], folder: Path) -> None:
    """Print the verdict of a run's gate, if it had one, and where its report is."""
    if (gate := gate_in(details)) is not None:
        print_paragraphs(gate.lines())
    print(f"\nReport: {printable(str(folder / REPORT_PAGE))}")


def _print_results(results: Results, folder: Path) -> None:
    show(results.warnings)  # This skips those that were shown when they were found.
    for table in results._tables():
        print_table(table)
    side_work = (x for cell in cells_of(results._run()) for x in side_work_sentences(cell))
    for sentence in (*dict.fromkeys(side_work), *results.details.get("modules", ())):
        say(sentence)
    if results.warnings:
        count = len(results.warnings)
        say(f"Warnings: {count}. They are printed above, and at the top of the report.")
    print_ending(results.details, folder)


@dataclasses.dataclass
class Workspace:
    """A locked run folder and its stage cache. Get one from `workspace` or `quiet_workspace`.

    Attributes:
        folder: The run folder, or None if nothing is to be written.
        stages: The cache.
        prints: Whether `finish` prints the headline tables.
    """

    folder: Path | None
    stages: Stages
    prints: bool = True
    _has_published: bool = False

    def finish(
        self,
        command: str,
        data: str,
        seed: int,
        settings: dict[str, Any],
        results: Results,
        write_products: WriteProducts | None = None,
        outdated: Iterable[Path] = (),
        *,
        early: bool = False,
    ) -> None:
        """Describe the results, publish them with their report, and print their tables.

        `Run` describes the first four arguments, and `Publisher.publish` the next two. An `early`
        call saves what stands so far and prints nothing, and the last call replaces that.
        """
        if self.stages.notes:
            results.details["not_cached"] = self.stages.notes
        run = describe(results, command, data, seed, settings, self.stages.times)._run()
        folder = results._folder = self.folder
        if folder is None:
            return

        def publish() -> None:
            publisher, is_first = Publisher(folder, report_files), not self._has_published
            publisher.publish(run, write_products, outdated, keep_earlier=is_first)
            self._has_published = True
            if self.prints and not early:
                _print_results(results, folder)

        hosts.on_first(publish)


@contextlib.contextmanager
def quiet_workspace(
    folder: Path | None, products: Iterable[Path] | None = ()
) -> Iterator[Workspace]:
    """The workspace of a library call, which prints nothing and changes no global setting.

    Args:
        folder: The run folder, or None to write nothing.
        products: As for `Publisher.hold`.
    """
    with contextlib.ExitStack() as stack:
        if folder is not None:
            stack.enter_context(Publisher(folder, report_files).hold(products))
        yield Workspace(folder, open_stages(folder), prints=False)


@contextlib.contextmanager
def _without_orbax_tracebacks() -> Iterator[None]:
    """Hide the tracebacks that Orbax logs when a save fails. jaxdef reports that in one line."""
    previous_hook = sys.unraisablehook

    def hook(event: "sys.UnraisableHookArgs") -> None:
        if str(event.exc_value) != "Event loop is closed":
            previous_hook(event)

    absl.logging.set_verbosity("fatal")
    sys.unraisablehook = hook
    yield
    # Not in a `finally`: after a failure, Orbax's background writes go on failing until exit.
    sys.unraisablehook = previous_hook


@contextlib.contextmanager
def workspace(folder: Path | None, products: Iterable[Path] | None = ()) -> Iterator[Workspace]:
    """The workspace of a command. It takes the arguments of `quiet_workspace`.

    A command owns its process, so this also turns on progress bars and the compilation cache.
    """
    with quiet_workspace(folder, products) as space, contextlib.ExitStack() as stack:
        cache_compilations()
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", EvaluationWarning)  # They are printed with the tables.
        stack.enter_context(_without_orbax_tracebacks())
        if hosts.is_first():
            stack.enter_context(show_progress())
        yield dataclasses.replace(space, prints=True)
