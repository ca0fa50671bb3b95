"""Writing files safely: whole or not at all, and never over or through a user's own."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from jaxdef.core.errors import InputError

DRAFT_PREFIX = ".saving-"


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    is_folder = path.is_dir()
    # Ignore a failure for a folder, which Windows and some network drives cannot sync.
    with contextlib.suppress(OSError) if is_folder else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only once it is whole."""
    draft = path.with_name(DRAFT_PREFIX + path.name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)  # Writing would follow a link that has the draft's name.
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def link_error(link: Path) -> InputError:
    """The error for a symbolic link in a place that jaxdef would write to."""
    return InputError(
        f"{link} is a symbolic link, and jaxdef writes nothing through one; remove it, or put "
        "what it points to in its place"
    )


def refuse_links(folder: Path) -> None:
    """Refuse a folder that is or holds a symbolic link, through which a write could escape it."""
    for path in itertools.chain([folder], folder.rglob("*")):
        if path.is_symlink():
            raise link_error(path)


def refuse_to_replace(path: Path, mark: str) -> None:
    """Refuse to overwrite a user's file: one that is not empty and lacks `mark` at its start."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if mark.encode() not in file.read(512):
                raise InputError(f"{path} is not a file that jaxdef wrote; name another")


def write_text(path: Path, text: str) -> None:
    """Write UTF-8. A lone surrogate becomes a `\\u` escape, which JSON reads back unchanged."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
