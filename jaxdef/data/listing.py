"""Finding the images in and below a folder, and telling what else lies there."""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxdef.data.guards import check_count, naming
from jaxdef.data.image_file import has_image_header
from jaxdef.data.text import composed

# The last five cannot be read. They are listed so that they are refused, not skipped.
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"}
SUFFIXES |= {".tif", ".tiff", ".webp", ".jpe", ".heic", ".heif", ".avif", ".jp2", ".jxl"}

# What operating systems, file servers and tools leave behind. Some of it holds thumbnails.
_JUNK = re.compile(
    r"""__macosx | __pycache__ | \._.* | \.ds_store | \.appledouble | icon\r | \.trash.*
    | thumbs\.db | desktop\.ini | \$recycle\.bin | recycler | system\ volume\ information
    | found\.\d+ | .*:zone\.identifier | lost\+found | @eadir | @recycle | @recently-snapshot
    | \#recycle | \#snapshot | \.@__thumb | \.thumbnails | \.git | \.cache | \.ipynb_checkpoints""",
    re.IGNORECASE | re.VERBOSE,
)
# Annotations, notes and scripts, which nobody expects to be read as images.
_TEXT_SUFFIXES = {".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".yaml", ".yml"}
_TEXT_SUFFIXES |= {".md", ".html", ".log", ".py", ".ipynb", ".sh"}


@dataclasses.dataclass
class Found:
    """What lies in and below a folder, in the order of the paths."""

    images: list[Path] = dataclasses.field(default_factory=list)
    left_out: list[Path] = dataclasses.field(default_factory=list)
    """Hidden images, and files of unknown kinds, which may be images in other formats."""


def _is_junk(path: Path) -> bool:
    return bool(_JUNK.fullmatch(path.name)) or is_run_folder(path)


def is_run_folder(path: Path) -> bool:
    """A run's folder may lie among its data."""
    return path.suffix.lower() not in SUFFIXES and os.path.lexists(path / "stages" / ".lock")


def _children(folder: Path) -> list[Path]:
    with naming(folder):
        paths = [path for path in folder.iterdir() if not _is_junk(path)]
    return sorted(paths, key=lambda path: (composed(path.name), path.name))


def entries(folder: Path) -> list[Path]:
    """List a folder without junk and hidden files."""
    return [path for path in _children(folder) if not path.name.startswith(".")]


def is_image(path: Path) -> bool:
    """Whether a file is an image by its suffix or, failing that, by its content."""
    if path.suffix.lower() in SUFFIXES:
        # A broken link counts, so that it is refused by name. Reading a pipe would never end.
        return path.is_file() or not path.exists()
    return path.is_file() and has_image_header(path)


def files_below(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Each file at any depth, and whether it or a folder above it is hidden.

    Links are followed, except those that lead back to a folder on their own path.
    """
    waiting = [(x, False, (folder.resolve(),)) for x in reversed(_children(folder))]
    while waiting:
        path, is_hidden, above = waiting.pop()
        is_hidden = is_hidden or path.name.startswith(".")
        with naming(path):
            is_folder = path.is_dir()
        if not is_folder:
            yield path, is_hidden
        elif not any(x.is_relative_to(path.resolve()) for x in above):
            inside = (*above, path.resolve())
            waiting += [(x, is_hidden, inside) for x in reversed(_children(path))]


def find_images(folder: Path) -> Found:
    found = Found()
    for path, is_hidden in files_below(folder):
        if is_hidden:
            if path.suffix.lower() in SUFFIXES:
                found.left_out.append(path)
        elif is_image(path):
            found.images.append(path)
            check_count(len(found.images))
        elif path.suffix.lower() not in _TEXT_SUFFIXES:
            found.left_out.append(path)
    return found


def describe_left_out(paths: Sequence[Path]) -> list[str]:
    """A note about these files, if there are any."""
    if not paths:
        return []
    first = composed(str(paths[0]))
    which = f"{first} was" if len(paths) == 1 else f"{len(paths):,} files, such as {first}, were"
    return [f"{which} left out, as hidden or as no image in a known format."]
