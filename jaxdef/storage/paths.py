"""Keeps writes and deletions inside a run's folder."""

from pathlib import Path

from jaxdef.core.errors import InputError
from jaxdef.core.output.files import link_error


def require_inside(folder: Path, path: Path) -> None:
    """Refuse a path that leaves `folder`, through a symbolic link or through `..`.

    A run refuses links when it starts, but it may last for days, so each write checks again.
    """
    if not path.is_relative_to(folder) or ".." in path.relative_to(folder).parts:
        raise InputError(f"{path} would lie outside {folder}; choose another name")
    reached = folder
    for name in path.relative_to(folder).parts:
        reached = reached / name
        if reached.is_symlink():
            raise link_error(reached)
