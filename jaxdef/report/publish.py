"""Moving a finished run's files into its folder, so that they never mix with an earlier run's."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxdef.store.checkpoint import MANIFEST

# Present only while the folder may hold files of two runs.
HALF_WRITTEN = Path("stages", ".half-written")


def _parts(folder: Path) -> Iterator[Path]:
    """Files, and checkpoints as wholes. Anything else in the target's folders is the user's."""
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not (path / MANIFEST).is_file():
            yield from _parts(path)
        else:
            yield path


def publish(draft: Path, folder: Path, outdated: Iterable[Path]) -> None:
    """Only renames happen here, so a full disk has already failed, with nothing touched.

    `outdated` are the relative paths that an earlier run may have left, and that would pass for
    this one's.
    """
    parts = [path.relative_to(draft) for path in _parts(draft)]
    for part in parts:
        (folder / part).parent.mkdir(exist_ok=True)
    (replaced := draft / ".replaced").mkdir()
    (folder / HALF_WRITTEN).touch()
    for number, part in enumerate({*parts, *outdated}):
        if (folder / part).is_file() or (folder / part / MANIFEST).is_file():
            (folder / part).rename(replaced / str(number))
    for part in parts:
        (draft / part).rename(folder / part)
    (folder / HALF_WRITTEN).unlink()
    shutil.rmtree(draft)
