"""Writing a file so that it appears whole or not at all."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jaxdef.core.errors import InputError

DRAFT_PREFIX = ".saving-"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only once it is whole."""
    draft = path.with_name(DRAFT_PREFIX + path.name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")
