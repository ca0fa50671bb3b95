"""Finds the images in and below a folder, and the other files that a user should be told about."""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxdef.data.image_file import has_image_header
from jaxdef.data.safe_reading import check_count, naming
from jaxdef.data.text import composed

# The last five cannot be read. They are listed so that they are refused, not skipped.
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"}
SUFFIXES |= {".tif", ".tiff", ".webp", ".jpe", ".heic", ".heif", ".avif", ".jp2", ".jxl"}

# What operating systems, file servers and tools leave behind. Some of it holds thumbnails.
_JUNK = re.compile(
    r"""__macosx | __pycache__ | \._.* | \.ds_store | \.appledouble | icon\r | \.trash.*
    | thumbs\.db | desktop\.ini | \$recycle\.bin | (?-i:RECYCLER) | system\ volume\ information
    | found\.\d+ | .*:zone\.identifier | lost\+found | @eadir | @recycle | @recently-snapshot
    | \#recycle | \#snapshot | \.@__thumb | \.thumbnails | \.git | \.cache | \.ipynb_checkpoints""",
    re.IGNORECASE | re.VERBOSE,
)
# The names of the backup copies that editors and exiftool make.
_BACKUP = re.compile(r"(.+?)(~|\.bak|\.old|\.orig|_original)", re.IGNORECASE)
# Annotations, notes and scripts, which nobody expects to be read as images.
_TEXT_SUFFIXES = {".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".yaml", ".yml"}
_TEXT_SUFFIXES |= {".md", ".html", ".log", ".py", ".ipynb", ".sh"}

Entry = Path | os.DirEntry[str]
"""A directory's entry knows its own type, which saves a system call for each file."""


@dataclasses.dataclass
class Found:
    """What lies in and below a folder, in the order of the paths."""

    images: list[Path] = dataclasses.field(default_factory=list)
    left_out: list[Path] = dataclasses.field(default_factory=list)
    """Hidden images, backups, and files of unknown kinds, which may be images in other formats."""


def _suffix(entry: Entry) -> str:
    return os.path.splitext(entry.name)[1].lower()  # noqa: PTH122  # A Path is slow to make.


def is_run_folder(folder: Entry) -> bool:
    """Whether it is the output folder of a run, which a user may have put among the data."""
    return folder.is_dir() and os.path.lexists(Path(folder, "stages", ".lock"))


def _children(folder: Entry) -> list[os.DirEntry[str]]:
    """A folder's entries in order of name, without junk or runs' folders."""
    with naming(os.fspath(folder)), os.scandir(folder) as listed:
        kept = [x for x in listed if not _JUNK.fullmatch(x.name) and not is_run_folder(x)]
    return sorted(kept, key=lambda x: (composed(x.name), x.name))


def entries(folder: Path) -> list[Path]:
    """List a folder without junk and hidden files."""
    return [folder / x.name for x in _children(folder) if not x.name.startswith(".")]


def is_image(entry: Entry) -> bool:
    """Whether a file is an image by its suffix or, failing that, by its content."""
    if _suffix(entry) in SUFFIXES:
        # Count a broken link, so that its error names it. Skip a pipe, which would block a read.
        return entry.is_file() or not Path(entry).exists()
    return entry.is_file() and has_image_header(Path(entry))


def _is_backup(entry: os.DirEntry[str]) -> bool:
    """Whether it is a copy, such as a.png~, of an image beside it, which would count twice."""
    name = _BACKUP.fullmatch(entry.name)
    if _suffix(entry) in SUFFIXES or not name:
        return False
    return Path(entry).with_name(name[1]).is_file()


def _files_below(folder: Path) -> Iterator[tuple[Path, os.DirEntry[str], bool]]:
    """Each file at any depth: its folder, its entry, and whether it or a folder above is hidden.

    Links are followed, except those that lead back to a folder on their own path.
    """
    # The resolved paths of the folders that lead to an entry.
    above: tuple[Path, ...] = (folder.resolve(),)
    waiting = [(folder, x, False, above) for x in reversed(_children(folder))]
    while waiting:
        parent, entry, is_hidden, above = waiting.pop()
        is_hidden = is_hidden or entry.name.startswith(".")
        if not entry.is_dir():
            yield parent, entry, is_hidden
            continue
        path = parent / entry.name
        real = path.resolve()
        if not any(x.is_relative_to(real) for x in above):
            waiting += [(path, x, is_hidden, (*above, real)) for x in reversed(_children(path))]


def find_images(folder: Path) -> Found:
    """List the images at any depth in a folder. Text files are skipped without being listed."""
    found = Found()
    for parent, entry, is_hidden in _files_below(folder):
        if is_hidden:
            if _suffix(entry) in SUFFIXES:
                found.left_out.append(parent / entry.name)
        elif is_image(entry) and not _is_backup(entry):
            found.images.append(parent / entry.name)
            check_count(len(found.images))
        elif _suffix(entry) not in _TEXT_SUFFIXES:
            found.left_out.append(parent / entry.name)
    return found


def holds_images(folder: Path) -> bool:
    """Whether there is an image at any depth. It stops at the first."""
    return any(is_image(entry) for _, entry, is_hidden in _files_below(folder) if not is_hidden)


def describe_imageless(folder: str) -> str:
    return f"The folder {folder} holds no images, so it is no class."


def describe_left_out(paths: Sequence[Path]) -> list[str]:
    """A warning about these files, or an empty list if there are none."""
    if not paths:
        return []
    first = composed(str(paths[0]))
    which = f"{first} was" if len(paths) == 1 else f"{len(paths):,} files, such as {first}, were"
    return [f"{which} left out, as hidden, a backup, or no image in a known format."]
