"""Locking a run folder, and moving a finished run into it without mixing it with an earlier one.

All files are first written to a draft folder inside `stages/`, and then renamed into place. So a
full disk leaves the earlier run intact. While the renames go on, the `HALF_WRITTEN` marker exists,
and `read_run` refuses the folder.
"""

import contextlib
import dataclasses
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import filelock

from jaxdef.core.errors import InputError
from jaxdef.core.output.files import DRAFT_PREFIX, refuse_links, replacing, sync
from jaxdef.core.runtime import hosts
from jaxdef.storage.checkpoints.folder import MANIFEST
from jaxdef.storage.runs.earlier import keep_earlier_run
from jaxdef.storage.runs.folder import (
    EXAMPLES,
    HALF_WRITTEN,
    PREDICTIONS,
    REPORT_FOLDER,
    REPORT_PAGE,
    RUN_FILES,
    WAITING_EXAMPLES,
    Render,
    read_run,
    results_csv,
    write_run,
)
from jaxdef.storage.runs.ledger import Ledger
from jaxdef.storage.runs.run import Run

WriteProducts = Callable[[Path], Mapping[Path, Path] | None]
"""Writes a run's products, such as a model or `predictions.csv`, into the given draft folder.

It may return further products that already exist, as `{path in the run folder: where it is now}`.
"""


@contextlib.contextmanager
def holding(folder: Path, check: Callable[[], None] | None = None) -> Iterator[None]:
    """Lock a run folder against other runs. In a multi-process run, the first process does so.

    Args:
        folder: It is created if need be.
        check: Called before anything is created, and may raise to refuse the folder.
    """

    def lock_folder() -> None:
        if folder.is_file():
            raise InputError(f"--out {folder} is a file; name a folder")
        if check is not None:
            check()
        refuse_links(folder / "stages")
        stages = folder.resolve() / "stages"
        stages.mkdir(parents=True, exist_ok=True)
        # A singleton lock is re-entrant, so the thread that holds the folder can `save` into it.
        lock = filelock.FileLock(stages / ".lock", blocking=False, is_singleton=True)
        try:
            stack.enter_context(lock)
        except filelock.Timeout:
            message = f"another run is using {folder}; wait, or choose another --out"
            raise InputError(message) from None
        if lock.lock_counter == 1:
            for abandoned_draft in stages.glob(f"{DRAFT_PREFIX}*"):
                shutil.rmtree(abandoned_draft, ignore_errors=True)

    with contextlib.ExitStack() as stack:
        hosts.on_first(lock_folder)
        yield


def _files_in(folder: Path) -> Iterator[Path]:
    """All files below a folder, where a checkpoint's folder counts as one file."""
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not (path / MANIFEST).is_file():
            yield from _files_in(path)
        else:
            yield path


def _prepare_moves(draft: Path, ledger: Ledger, extra: Mapping[Path, Path]) -> dict[Path, Path]:
    """Check and record the draft's files and `extra`, and return where each one is now."""
    sources = {path.relative_to(draft): path for path in _files_in(draft)} | dict(extra)
    ledger.check(sources)
    for name in sources:
        (ledger.folder / name).parent.mkdir(parents=True, exist_ok=True)
    ledger.record(sources)
    return sources


def _move_into_place(
    draft: Path, ledger: Ledger, outdated: Iterable[Path], extra: Mapping[Path, Path]
) -> None:
    """Move the earlier run's files out of the way, and the new run's in, by renaming alone."""
    folder = ledger.folder
    sources = _prepare_moves(draft, ledger, extra)
    incoming = {name: source for name, source in sources.items() if source != folder / name}
    leftovers = set(ledger.ours_in(outdated)) - sources.keys()
    trash = draft / ".replaced"
    trash.mkdir()

    (folder / HALF_WRITTEN).touch()
    sync((folder / HALF_WRITTEN).parent)
    vacated: list[Path] = []
    for number, name in enumerate({*incoming, *leftovers}):
        path = folder / name
        if EXAMPLES in name.parents and path.exists() and not path.is_symlink():
            # Keep earlier examples, so that repeating their command needs no new search.
            archive = folder / WAITING_EXAMPLES / name.relative_to(EXAMPLES).with_suffix("")
            archive.mkdir(parents=True, exist_ok=True)
            path.rename(archive / f"earlier-{secrets.token_hex(8)}.npz")
            vacated += name.parents[:-2]  # A grid's MODEL/THREAT and MODEL folders.
        elif os.path.lexists(path):
            path.rename(trash / str(number))
    for name, source in incoming.items():
        source.rename(folder / name)
    for parent in {(folder / name).parent for name in incoming}:
        sync(parent)
    for parent in vacated:
        with contextlib.suppress(OSError):  # It is not empty.
            (folder / parent).rmdir()
    (folder / HALF_WRITTEN).unlink()


def replace_files(folder: Path, files: Mapping[Path, bytes]) -> None:
    """Put files in a folder that holds no run, in place of all that jaxdef wrote there before."""
    if (folder / "run.json").exists():
        raise InputError(f"{folder} holds a run; choose another --out")
    ledger = Ledger(folder, lambda run: {})
    ledger.check(files)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=folder) as draft:
        for name, content in files.items():
            Path(draft, name).write_bytes(content)
        outdated = set(ledger.ours_in([Path()])) - files.keys()
        for name, source in _prepare_moves(Path(draft), ledger, {}).items():
            source.replace(folder / name)
    for name in outdated:
        (folder / name).unlink()


@dataclasses.dataclass(frozen=True)
class Publisher:
    """Writes runs, with their reports, into one folder."""

    folder: Path
    render: Render

    def hold(self, products: Iterable[Path] | None = ()) -> contextlib.AbstractContextManager[None]:
        """Lock the folder, and refuse it now if publishing would fail hours later.

        Args:
            products: The relative paths that will be written beside the run's own files. None
                means that only stages will be written, so there is nothing to check.
        """
        if products is None:
            return holding(self.folder)
        names = [*RUN_FILES, REPORT_PAGE, *products]
        return holding(self.folder, lambda: self._ledger().check(names))

    def publish(
        self,
        run: Run,
        write_products: WriteProducts | None = None,
        outdated: Iterable[Path] = (),
        *,
        keep_earlier: bool = True,
    ) -> None:
        """Write a run's files, report and products together. The folder must be held.

        Args:
            run: What to write.
            write_products: Writes any other files.
            outdated: Relative paths, of files or folders, where an earlier run's files would be
                mistaken for this run's. Those that jaxdef wrote are removed.
            keep_earlier: Whether to keep a copy of the figures that these replace.
        """
        draft = self.folder / "stages" / f"{DRAFT_PREFIX}run"
        try:
            extra = write_products(draft) if write_products else None
            write_run(draft, run)
            self._write_report(draft, run)
            if keep_earlier:
                keep_earlier_run(self.folder, draft)
            _move_into_place(draft, self._ledger(), [REPORT_FOLDER, *outdated], extra or {})
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def save(self, run: Run) -> None:
        """Hold the folder and publish a run that comes without products."""

        def write() -> None:
            # Keep the examples and predictions only if they belong to this same run.
            outdated = () if self._already_holds(run) else (EXAMPLES, PREDICTIONS)
            self.publish(run, outdated=outdated)

        with self.hold():
            hosts.on_first(write)

    def replace_report(self, run: Run) -> None:
        """Write the report again for the run that the folder holds, and change nothing else."""
        with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=self.folder) as scratch:
            draft = Path(scratch)
            try:
                self._write_report(draft, run)
            except (InputError, OSError):
                raise
            except Exception as error:  # The files may have been edited in any way.
                raise InputError(
                    f"run.json, results.csv and figures.npz in {self.folder} do not describe one "
                    f"whole run ({type(error).__name__}: {error}); repeat its command to write "
                    "them again"
                ) from error
            for name, source in _prepare_moves(draft, self._ledger(), {}).items():
                source.replace(self.folder / name)

    def _ledger(self) -> Ledger:
        return Ledger(self.folder, self.render)

    def _write_report(self, draft: Path, run: Run) -> None:
        for name, content in self.render(run).items():
            with replacing(draft / name) as path:
                path.write_bytes(content)

    def _already_holds(self, run: Run) -> bool:
        try:
            stored = read_run(self.folder)
        except InputError:
            return False
        return stored.stages == run.stages and results_csv(stored) == results_csv(run)
