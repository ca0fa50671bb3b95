"""Moving a finished run's files into its folder, so that they never mix with an earlier run's."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import filelock

from jaxdef.core import hosts
from jaxdef.core.errors import InputError
from jaxdef.core.files import DRAFT_PREFIX, refuse_links, sync
from jaxdef.report.page import write_report
from jaxdef.storage.checkpoint import MANIFEST
from jaxdef.storage.runs.earlier import keep_earlier_run
from jaxdef.storage.runs.folder import (
    EXAMPLES,
    HALF_WRITTEN,
    PREDICTIONS,
    RUN_FILES,
    WAITING_EXAMPLES,
    Run,
    read_run,
    results_csv,
    write_run,
)
from jaxdef.storage.runs.ledger import Ledger


def _parts(folder: Path) -> Iterator[Path]:
    """Files, and checkpoints as wholes."""
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not (path / MANIFEST).is_file():
            yield from _parts(path)
        else:
            yield path


def _announced(draft: Path, ledger: Ledger, ready: Mapping[Path, Path]) -> dict[Path, Path]:
    parts = {path.relative_to(draft): path for path in _parts(draft)} | dict(ready)
    ledger.check(parts)
    for part in parts:
        (ledger.folder / part).parent.mkdir(parents=True, exist_ok=True)
    ledger.expect(parts)
    return parts


def publish(
    draft: Path, folder: Path, outdated: Iterable[Path], ready: Mapping[Path, Path]
) -> None:
    """After the ledger, only renames happen here, so a full disk leaves the earlier run whole.

    In the relative paths `outdated`, our earlier files would pass for this run's. `ready` are
    further parts, which lie outside the draft.
    """
    ledger = Ledger(folder)
    parts = _announced(draft, ledger, ready)
    moving = {part: source for part, source in parts.items() if source != folder / part}
    (replaced := draft / ".replaced").mkdir()
    (folder / HALF_WRITTEN).touch()
    sync((folder / HALF_WRITTEN).parent)
    emptied: list[Path] = []
    for number, part in enumerate({*moving, *(set(ledger.ours_in(outdated)) - parts.keys())}):
        path = folder / part
        # Examples that this run leaves out or replaces are finished work, which another may reuse.
        if EXAMPLES in part.parents and path.exists() and not path.is_symlink():
            kept = folder / WAITING_EXAMPLES / part.relative_to(EXAMPLES).with_suffix("")
            kept.mkdir(parents=True, exist_ok=True)
            path.rename(kept / f"earlier-{secrets.token_hex(8)}.npz")
            emptied += part.parents[:-2]
        elif os.path.lexists(path):
            path.rename(replaced / str(number))
    for part, source in moving.items():
        source.rename(folder / part)
    for parent in {(folder / part).parent for part in moving}:
        sync(parent)
    for parent in emptied:  # A grid's folders, unless something is left in them.
        with contextlib.suppress(OSError):
            (folder / parent).rmdir()
    (folder / HALF_WRITTEN).unlink()
    shutil.rmtree(draft)


def _claim(folder: Path, products: Iterable[Path] | None, stack: contextlib.ExitStack) -> None:
    if folder.is_file():
        raise InputError(f"--out {folder} is a file; name a folder")
    if products is not None:
        Ledger(folder).check([*RUN_FILES, Path("report.html"), *products])
    refuse_links(folder / "stages")
    (stages := folder.resolve() / "stages").mkdir(parents=True, exist_ok=True)
    # As a singleton it lets the thread that holds the folder save into it.
    lock = filelock.FileLock(stages / ".lock", blocking=False, is_singleton=True)
    try:
        stack.enter_context(lock)
    except filelock.Timeout:
        raise InputError(f"another run is using {folder}; wait, or choose another --out") from None
    if lock.lock_counter == 1:
        for abandoned in stages.glob(f"{DRAFT_PREFIX}*"):
            shutil.rmtree(abandoned, ignore_errors=True)


@contextlib.contextmanager
def holding(folder: Path, products: Iterable[Path] | None = ()) -> Iterator[None]:
    """Hold `folder` against other runs. Of several processes, only the first touches it.

    It is refused now if the run's files or `products` would replace the user's own, hours later.
    With None, only stages will be written.
    """
    with contextlib.ExitStack() as stack:
        hosts.on_first(lambda: _claim(folder, products, stack))
        yield


Products = Callable[[Path], Mapping[Path, Path] | None]
"""Writes into a draft folder, and may return products that lie elsewhere, by relative path."""


def publish_run(
    folder: Path, run: Run, write_products: Products | None = None, outdated: Iterable[Path] = ()
) -> None:
    """Write a run's files and products all together, into a folder that is held."""
    draft = folder / "stages" / f"{DRAFT_PREFIX}run"
    try:
        ready = write_products(draft) if write_products else None
        write_run(draft, run)
        write_report(draft, run)
        keep_earlier_run(folder, draft)
        publish(draft, folder, [Path("report"), *outdated], ready or {})
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _holds(folder: Path, run: Run) -> bool:
    with contextlib.suppress(InputError):
        there = read_run(folder)
        return (there.stages, results_csv(there)) == (run.stages, results_csv(run))
    return False


def save_run(folder: Path, run: Run) -> None:
    def write() -> None:  # Another evaluation's examples must not pass for this run's.
        publish_run(folder, run, outdated=() if _holds(folder, run) else (EXAMPLES, PREDICTIONS))

    with holding(folder):
        hosts.on_first(write)


def rebuild_report(folder: Path, run: Run) -> None:
    with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=folder) as scratch:
        draft = Path(scratch)
        try:
            write_report(draft, run)
        except (InputError, OSError):
            raise
        except Exception as error:  # The files may have been edited in any way.
            raise InputError(
                f"run.json, results.csv and figures.npz in {folder} do not describe one whole run "
                f"({type(error).__name__}: {error}); repeat its command to write them again"
            ) from error
        for part, source in _announced(draft, Ledger(folder), {}).items():
            source.replace(folder / part)
