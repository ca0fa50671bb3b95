"""Keeping the store's writes and deletions inside the run's folder."""

from pathlib import Path

from jaxdef.core.errors import InputError
from jaxdef.core.files import link_error


def require_inside(folder: Path, path: Path) -> None:
    """Refuse a path that leaves `folder`, by a symbolic link or by `..`.

    A run refuses links when it starts, but it may last for days, so each write checks again.
    """
    if not path.is_relative_to(folder) or ".." in path.relative_to(folder).parts:
        raise InputError(f"{path} would lie outside {folder}; choose another name")
    for name in path.relative_to(folder).parts:
        folder = folder / name
        if folder.is_symlink():
            raise link_error(folder)
