"""The record of which files in a run folder jaxdef wrote, so that it never replaces any other.

`.jaxdef-files.json` holds a digest of each such file. A file that is not listed, or that has been
edited since, belongs to the user. The folder may come from someone else, so no path that leaves
it, by `..` or through a symbolic link, is trusted even if the ledger lists it.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from jaxdef.core.errors import InputError
from jaxdef.core.output.files import link_error, write_text
from jaxdef.storage.checkpoints.folder import MANIFEST
from jaxdef.storage.runs.folder import (
    EXAMPLES,
    HALF_WRITTEN,
    REPORT_PAGE,
    RUN_FILES,
    Render,
    read_run,
)
from jaxdef.storage.runs.rows import subject_name

_LEDGER = ".jaxdef-files.json"
_BYTES_AT_EACH_END = 1 << 22


def _digest(path: Path) -> str:
    """The digest of a file or of a checkpoint's folder, or "" for anything else.

    Only the two ends of a large file are read. That is enough for an archive, whose end holds its
    members' checksums.
    """
    if path.is_dir():
        # A checkpoint is replaced as a whole, so it must hold no file of the user's.
        if {x.name for x in path.iterdir()} - {MANIFEST, "arrays", ".DS_Store"}:
            return ""
        path = path / MANIFEST
    if not path.is_file():
        return ""
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        digest.update(file.read(_BYTES_AT_EACH_END))
        file.seek(max(size - _BYTES_AT_EACH_END, file.tell()))
        digest.update(file.read())
    return f"{size}-{digest.hexdigest()[:16]}"


def _leaves_folder(name: Path) -> bool:
    return bool(name.anchor) or ".." in name.parts


def _linked_parent(folder: Path, name: Path) -> Path | None:
    """A symbolic link among the folders between `folder` and the file, if there is one.

    The file itself may be a link, since renaming replaces a link and does not follow it.
    """
    parents = (folder / parent for parent in name.parents[:-1])
    return next((parent for parent in parents if parent.is_symlink()), None)


def _has_content(path: Path) -> bool:
    if path.is_dir():
        return any(path.iterdir())
    return path.exists() and path.stat().st_size > 0


def _files_without_ledger(folder: Path, render: Render) -> list[Path]:
    """The files that a run wrote before jaxdef kept a ledger, inferred from its `run.json`."""
    try:
        record = json.loads((folder / "run.json").read_bytes())
        if "format_version" not in record:  # Some other program's run.json.
            return []
        command, settings = record["command"], record["settings"]
        names = [*RUN_FILES, REPORT_PAGE]
        if command == "evaluate":
            names += [EXAMPLES / f"{subject_name(attack)}.npz" for attack in settings["attacks"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []
    if command in ("train", "detection"):
        guards = (path.relative_to(folder) for path in folder.glob("guards/*"))
        names += [Path("model"), Path("vaes"), *guards]
    with contextlib.suppress(InputError):
        names += render(read_run(folder))
    return names


class Ledger:
    """The digests of what jaxdef has written in a folder, by relative path.

    Args:
        folder: The run folder.
        render: Used only for an old folder with no ledger, to learn its report's file names.
    """

    def __init__(self, folder: Path, render: Render) -> None:
        self.folder = folder
        self._may_replace_anything = False
        try:
            entries = json.loads((folder / _LEDGER).read_bytes())["files"]
            self._digests = {Path(name): list(digests) for name, digests in entries.items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            names = _files_without_ledger(folder, render)
            self._digests = {name: [_digest(folder / name)] for name in names}
            # An old run that was killed while writing may have left no run.json to infer from.
            self._may_replace_anything = (folder / HALF_WRITTEN).exists()

    def is_ours(self, name: Path) -> bool:
        """Whether jaxdef wrote this file, and it has not been changed since."""
        if _leaves_folder(name) or _linked_parent(self.folder, name):
            return False
        digest = _digest(self.folder / name)
        return bool(digest) and digest in self._digests.get(name, ())

    def ours_in(self, places: Iterable[Path]) -> list[Path]:
        """jaxdef's unchanged files that are among `places`, or inside one of them."""
        wanted = set(places)
        return [x for x in self._digests if wanted & {x, *x.parents} and self.is_ours(x)]

    def check(self, names: Iterable[Path]) -> None:
        """Refuse, with an `InputError`, to replace a user's file or to write outside the folder."""
        for name in names:
            path = self.folder / name
            if _leaves_folder(name):
                raise InputError(f"{path} would lie outside {self.folder}")
            if link := _linked_parent(self.folder, name):
                raise link_error(link)
            if _has_content(path) and not (self._may_replace_anything or self.is_ours(name)):
                if name in self._digests:
                    cause = "has been changed since jaxdef wrote it"
                else:
                    cause = "is not a file that jaxdef wrote"
                raise InputError(
                    f"{path} {cause}, and would be replaced; move it away, or choose another folder"
                )

    def record(self, sources: Mapping[Path, Path]) -> None:
        """Add the files that are about to move in, given as `{relative path: where it is now}`.

        The digests of the files that they replace are kept too. So if the process is killed
        halfway, both the old and the new files are still recognised.
        """
        files = {x: [_digest(self.folder / x)] for x in self._digests if self.is_ours(x)}
        for name, source in sources.items():
            files[name] = [*files.get(name, ()), _digest(source)]
        entries = {name.as_posix(): digests for name, digests in sorted(files.items())}
        write_text(self.folder / _LEDGER, json.dumps({"format_version": 1, "files": entries}))
        self._digests = files
