"""Which files in a run's folder are ours. No other is ever replaced or deleted.

The folder may be someone else's, so neither its ledger nor its links can name a file outside it.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from jaxdef.core.errors import InputError
from jaxdef.core.files import link_error, write_text
from jaxdef.report.page import report_files
from jaxdef.report.results import subject_name
from jaxdef.storage.checkpoint import MANIFEST
from jaxdef.storage.runs.folder import HALF_WRITTEN, RUN_FILES, read_run

_LEDGER = ".jaxdef-files.json"
_END = 1 << 22


def _digest(path: Path) -> str:
    """Of a large file, both ends: an archive's end holds its members' checksums."""
    if path.is_dir():  # A checkpoint is replaced whole, so nothing else may lie in it.
        if {x.name for x in path.iterdir()} - {MANIFEST, "arrays", ".DS_Store"}:
            return ""
        path = path / MANIFEST
    if not path.is_file():
        return ""
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        digest.update(file.read(_END))
        file.seek(max(size - _END, file.tell()))
        digest.update(file.read())
    return f"{size}-{digest.hexdigest()[:16]}"


def _climbs_out(name: Path) -> bool:
    return bool(name.anchor) or ".." in name.parts


def _link_above(folder: Path, name: Path) -> Path | None:
    """A link on the way to a file. The file itself may be one: a rename does not follow that."""
    return next((folder / x for x in name.parents[:-1] if (folder / x).is_symlink()), None)


def _of_first_release(folder: Path) -> list[Path]:
    """It kept no ledger, so its files follow from its run.json."""
    try:
        record = json.loads((folder / "run.json").read_bytes())
        command, settings, _ = record["command"], record["settings"], record["format_version"]
        names = [*RUN_FILES, Path("report.html")]
        if command == "evaluate":
            names += [Path("adversarial", f"{subject_name(x)}.npz") for x in settings["attacks"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []
    if command in ("train", "detection"):
        guards = (x.relative_to(folder) for x in folder.glob("guards/*"))
        names += [Path("model"), Path("vaes"), *guards]
    with contextlib.suppress(InputError):
        names += report_files(read_run(folder))
    return names


class Ledger:
    """For each path within the folder, the digests of what we have written there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            entries = json.loads((folder / _LEDGER).read_bytes())["files"].items()
            self._digests = {Path(name): [*digests] for name, digests in entries}
            self._unsure = False
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            self._digests = {x: [_digest(folder / x)] for x in _of_first_release(folder)}
            self._unsure = (folder / HALF_WRITTEN).exists()  # Its run.json may be gone.

    def is_ours(self, name: Path) -> bool:
        if _climbs_out(name) or _link_above(self.folder, name):
            return False
        digest = _digest(self.folder / name)
        return bool(digest) and digest in self._digests.get(name, ())

    def ours_in(self, places: Iterable[Path]) -> list[Path]:
        wanted = set(places)
        return [x for x in self._digests if wanted & {x, *x.parents} and self.is_ours(x)]

    def check(self, names: Iterable[Path]) -> None:
        """Refuse to write these if that would lose anything, or reach outside the folder."""
        for name in names:
            path = self.folder / name
            if _climbs_out(name):
                raise InputError(f"{path} would lie outside {self.folder}")
            if link := _link_above(self.folder, name):
                raise link_error(link)
            holds = any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size
            if holds and not (self._unsure or self.is_ours(name)):
                if name in self._digests:
                    cause = "has been changed since jaxdef wrote it"
                else:
                    cause = "is not a file that jaxdef wrote"
                raise InputError(
                    f"{path} {cause}, and would be replaced; move it away, or choose another folder"
                )

    def expect(self, sources: Mapping[Path, Path]) -> None:
        """Record files before they move in, so that a stop between the two loses neither."""
        files = {x: [_digest(self.folder / x)] for x in self._digests if self.is_ours(x)}
        for name, source in sources.items():
            files[name] = [*files.get(name, ()), _digest(source)]
        entries = {name.as_posix(): digests for name, digests in sorted(files.items())}
        write_text(self.folder / _LEDGER, json.dumps({"format_version": 1, "files": entries}))
        self._digests = files
