"""Writes the CSV file of `jaxdef predict`, without ever replacing a user's own work.

A hidden receipt beside the file records its digest, so a later run can tell if it was edited.
"""

import contextlib
import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxdef.core.errors import InputError
from jaxdef.core.output.files import replacing, write_text
from jaxdef.storage.runs.spreadsheet import csv_text, inert

_HEADER = "image", "label", "score"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _receipt_of(path: Path) -> Path:
    """The hidden file that lists the digests of what jaxdef has written at `path`."""
    return path.with_name(f".{path.name}.jaxdef")


def _check_replaceable(path: Path) -> list[str]:
    """Refuse unless `path` is absent, empty or as jaxdef left it. List its digest in that case."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return []
    if not path.is_file() or not _receipt_of(path).is_file():
        raise InputError(f"{path} is not a file that jaxdef wrote; give --csv another name")
    digest = _digest(path)
    if digest.encode() not in _receipt_of(path).read_bytes():
        raise InputError(f"{path} has been changed since jaxdef wrote it; give --csv another name")
    return [digest]


@contextlib.contextmanager
def writing_verdicts(path: Path) -> Iterator[Callable[[str, str, str], None]]:
    """Yield a function that takes an image's row. The file appears once all rows are in it."""
    if path.suffix.lower() != ".csv":  # `--csv *.png` would overwrite the first image.
        raise InputError(f"--csv is {path}; name a file that ends in .csv")
    _check_replaceable(path)
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as rows:

        def write(image: str, label: str, score: str) -> None:
            rows.write(csv_text([(inert(image), inert(label), score)]))

        rows.write(csv_text([_HEADER]))
        yield write
        rows.seek(0)
        with replacing(path) as draft:
            with draft.open("w", encoding="utf-8", newline="") as file:
                shutil.copyfileobj(rows, file)
            # The user may have edited the old file meanwhile. If not, both versions are recorded,
            # so that a stop before the rename leaves a file that is still known.
            digests = [*_check_replaceable(path), _digest(draft)]
            write_text(_receipt_of(path), "\n".join(digests) + "\n")
