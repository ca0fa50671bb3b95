"""Reads a folder of images, whose classes are given by subfolders or by a table.

Class folders are numbered as in torchvision's `ImageFolder`. A layout that would give wrong classes
without any error, such as folders of domains that each hold the real classes, is refused.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.arrays import labels_from_text
from jaxdef.data.dataset import Dataset, Split, split_of_files
from jaxdef.data.label_table import read_label_table
from jaxdef.data.listing import (
    Found,
    describe_imageless,
    describe_left_out,
    entries,
    find_images,
    holds_images,
    is_image,
)
from jaxdef.data.photos import Photos, PixelOptions
from jaxdef.data.safe_reading import check_count, naming
from jaxdef.data.text import as_seen, composed

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")
_TABLES = (".csv", ".tsv", ".txt")
# ImageNet's training files start with their class's WordNet id.
_CLASS_IN_NAME = re.compile(r"(n[0-9]{8})_.*")
# The default names that file managers give to a new folder.
_UNNAMED = re.compile(r"(new|untitled) folder( \(?[0-9]+\)?)?", re.IGNORECASE)
# If every class has such a subfolder, it holds something other than the images to evaluate.
_AUXILIARY_FOLDERS = {
    *_TRAIN,
    "mask",
    "masks",
    "labels",
    "annotations",
    "segmentations",
    "thumbnails",
}

ClassFolders = Mapping[str, Sequence[Path]]
"""The folders of each class. It has several if their names differ only invisibly."""


def read_folders(root: Path, name: str, options: PixelOptions) -> Dataset:
    """Read train/ and test/ of class folders, or class folders alone as a test split."""
    loose = Found() if _subfolders(root) else find_images(root)
    if loose.images and all(_CLASS_IN_NAME.fullmatch(x.name) for x in loose.images):
        labels, names, _ = labels_from_text([path.name[:9] for path in loose.images])
        split = _split_of_paths(root, loose.images, labels, options)
        notes = describe_left_out(loose.left_out)
        return Dataset(name, names, split, _by_name=True, _warnings=tuple(notes))
    train, test = _find_splits(root)
    folders = _class_folders(test)
    found = _images_by_class(test, folders)
    with_images = {x: paths for x, paths in folders.items() if found[x].images}
    _check_folders_are_classes(test, with_images, is_root=test == root)
    listed = _class_folders(train) if train else folders
    # The training split may be large, so search it only for the classes that have no test image.
    imageless = [
        x
        for x, paths in listed.items()
        if not (x in found and found[x].images) and not any(map(holds_images, paths))
    ]
    empty = [x for x in imageless if _is_empty_class(x, listed[x])]
    class_names = tuple(x for x in listed if x in empty or x not in imageless)
    unknown = [x for x in with_images if x not in class_names]
    if unknown:
        raise InputError(
            f"{test}: class {unknown[0]!r} has no training folder; spell it the same in both, "
            "or if a table gives the classes, pass its folder and --labels"
        )
    notes = describe_left_out([path for x in found.values() for path in x.left_out])
    notes += _folder_warnings(listed, class_names) + _other_split_warnings(root, test)
    split = _split_of_classes(root, found, class_names, options)
    read_train = None
    if train:
        where = root.absolute(), train.absolute()
        read_train = partial(_read_train, *where, class_names, options, split.pixels)
    all_folders = tuple(x for x in listed if not _UNNAMED.fullmatch(x) or x in class_names)
    return Dataset(
        name,
        class_names,
        split,
        read_train,
        _by_name=True,
        _warnings=tuple(notes),
        _empty_classes=tuple(empty),
        _folders=all_folders,
    )


def _folder_warnings(listed: ClassFolders, class_names: Sequence[str]) -> list[str]:
    """Warn of folders that are not classes, and of folders that were merged into one class."""
    notes, kept = [], set(class_names)
    for name, paths in listed.items():
        if name not in kept and not _UNNAMED.fullmatch(name):
            notes.append(describe_imageless(name))
        elif len(paths) > 1:
            notes.append(
                f"{len(paths)} folders are all called {name}, apart from invisible characters. "
                "They were read as one class."
            )
    return notes


def _other_split_warnings(root: Path, test: Path) -> list[str]:
    """Warn of unread folders of images, such as test_hard/, that lie beside the splits."""
    if test == root:
        return []
    others = [
        composed(folder.name)
        for folder in _subfolders(root)
        if folder.name.lower() not in (*_TRAIN, *_TEST) and holds_images(folder)
    ]
    if not others:
        return []
    return [f"The folder {test.name} was read, and these were left out: {', '.join(others)}."]


def read_with_table(root: Path, table: Path, name: str, options: PixelOptions) -> Dataset:
    """Read the images in and below `root` that `table` lists, in the order of their paths."""
    paths = find_images(root).images
    if not paths:
        raise InputError(f"{root}: there are no images; pass the folder that {table.name} lists")
    with naming(table):
        classes, splits, notes = read_label_table(table, _relative(root, paths))
        rows = sorted(classes)
        labels, names, by_name = labels_from_text([classes[row] for row in rows])
    alike = _differing_in_case(names) if by_name else None
    if alike:
        notes.append(
            f"{table.name} has both {alike[0]} and {alike[1]}, which count as two classes. If they "
            "are one, spell them alike."
        )
    parts = np.array([splits[row] for row in rows])

    def part(chosen: np.ndarray, like: Any = None) -> Split:
        chosen_paths = [paths[x] for x in np.array(rows)[chosen]]
        return _split_of_paths(root, chosen_paths, labels[chosen], options, like)

    train = np.isin(parts, _TRAIN)
    tested = next((x for x in _TEST if x in parts), None)
    if not (train.any() and tested):
        return Dataset(name, names, part(np.ones(len(rows), bool)), None, by_name, tuple(notes))
    others = [x for x in parts.tolist() if x not in (*_TRAIN, *_TEST)]
    if others:
        notes.append(
            f"{len(others):,} images are in neither the training nor the {tested} split, but in "
            f"one such as {others[0]!r}. They were left out."
        )
    test = part(parts == tested)
    return Dataset(name, names, test, partial(part, train, test.pixels), by_name, tuple(notes))


def _differing_in_case(names: Sequence[str]) -> tuple[str, str] | None:
    """The first two names that differ only in letter case, if any do."""
    seen: dict[str, str] = {}
    for name in names:
        first = seen.setdefault(name.casefold(), name)
        if first != name:
            return first, name
    return None


def _relative(root: Path, paths: list[Path]) -> list[str]:
    """The paths within `root`, written with forward slashes."""
    return [composed("/".join(path.parts[len(root.parts) :])) for path in paths]


def _split_of_paths(
    root: Path, paths: list[Path], labels: Any, options: PixelOptions, like: Any = None
) -> Split:
    """A lazy split of these files. A training split takes its image shape from `like`."""
    check_count(len(paths))
    here = Path.cwd()

    def locate(number: int) -> Path:
        """The path as it was typed, for messages, unless the working directory has changed."""
        return paths[number] if Path.cwd() == here else here / paths[number]

    photos = Photos(root, len(paths), locate, options, like)
    return split_of_files(photos, labels, _relative(root, paths))


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def _find_splits(root: Path) -> tuple[Path | None, Path]:
    """The training folder, if there is one, and the test folder, which may be `root` itself."""
    folders = {path.name.lower(): path for path in _subfolders(root)}

    def first(names: tuple[str, ...]) -> Path | None:
        # A split holds class folders. A "train" that holds images directly is the class of trains.
        return next((folders[n] for n in names if n in folders and _subfolders(folders[n])), None)

    train, test = first(_TRAIN), first(_TEST)
    if test:
        return train, test
    if train or (folders and folders.keys() <= {*_TRAIN, *_TEST}):
        raise InputError(
            f"{root}: there is no test/ or val/ with class folders; put the images to evaluate "
            "in test/CLASS/"
        )
    return None, root


def _class_folders(folder: Path) -> ClassFolders:
    """The subfolders by class name. An image that lies beside them is refused."""
    classes: dict[str, list[Path]] = {}
    for path in entries(folder):
        if path.is_dir():
            classes.setdefault(as_seen(path.name), []).append(path)
        elif is_image(path):
            raise InputError(
                f"{path}: the image has no class; move it into a class's folder, or pass a table "
                "of file names and classes as --labels"
            )
    return classes


def _find_in(folders: Sequence[Path]) -> Found:
    parts = [find_images(folder) for folder in folders]
    return Found([y for x in parts for y in x.images], [y for x in parts for y in x.left_out])


def _images_by_class(folder: Path, classes: ClassFolders) -> dict[str, Found]:
    found = {name: _find_in(paths) for name, paths in classes.items()}
    if not any(x.images for x in found.values()):
        raise InputError(
            f"{folder}: there are no images; pass class folders of PNG, JPEG or TIFF files, a "
            "folder of IDX or CIFAR files, or an .npz file"
        )
    return found


def _is_empty_class(name: str, folders: Sequence[Path]) -> bool:
    """Whether an empty folder may stand for a class, and so keep the others' numbers in place."""
    return not _UNNAMED.fullmatch(name) and not any(map(entries, folders))


def _shared_subfolders(folders: Sequence[Path]) -> set[str]:
    """The names, in lower case, of the subfolders that all of these have."""
    shared = {path.name.lower() for path in _subfolders(folders[0])}
    for folder in folders[1:]:
        if shared:  # It is usually empty from the start, which saves listing the other folders.
            shared &= {path.name.lower() for path in _subfolders(folder)}
    return shared


def _check_folders_are_classes(folder: Path, classes: ClassFolders, is_root: bool) -> None:
    """Refuse folders that only look like classes, such as splits or domains.

    Images may lie at any depth in a class's folder, so such a mistake would otherwise pass
    silently.
    """
    tops = [paths[0] for paths in classes.values()]
    if len(tops) == 1:
        _refuse_unread_table(folder)
    has_own_images = any(is_image(path) for top in tops for path in entries(top))
    shared = _shared_subfolders(tops)
    if len(tops) > 1 and (has_own_images or len(shared) > 1):
        for name in sorted(shared & _AUXILIARY_FOLDERS):
            if any(holds_images(x) for x in _subfolders(tops[0]) if x.name.lower() == name):
                raise InputError(
                    f"{folder}: each class's folder holds {name}/ beside other images, and they "
                    "would be mixed; pass a table of the images to evaluate as --labels"
                )
    if has_own_images:
        return
    words = {word for top in tops for word in re.split(r"[^a-z]+", top.name.lower())}
    are_splits = not words.isdisjoint(_TRAIN) and not words.isdisjoint(_TEST)
    # Folders of domains or severities all hold the same classes, and are usually fewer than those.
    are_domains = len(shared) >= max(len(tops), 2)
    if (is_root and (are_splits or are_domains)) or (len(tops) == 1 and len(shared) > 1):
        raise InputError(
            f"{tops[0]} holds only folders, so the classes could be at either level; pass the "
            f"folder that has CLASS/IMAGE directly inside or, if {tops[0].name} is a class, move "
            "the classes into test/"
        )


def _refuse_unread_table(folder: Path) -> None:
    """Refuse a single folder of images beside a table of their classes, as in Tiny ImageNet.

    Without `--labels`, that folder would pass for the only class.
    """
    for table in (path for path in entries(folder) if path.suffix.lower() in _TABLES):
        classes: dict[int, str] = {}
        with suppress(InputError, OSError):
            classes = read_label_table(table, _relative(folder, find_images(folder).images))[0]
        if len(set(classes.values())) > 1:
            raise InputError(
                f"{folder} has one folder, which would be its only class, beside a table of "
                f"classes; pass --data {folder} --labels {table}"
            )


def _split_of_classes(
    root: Path,
    found: Mapping[str, Found],
    names: Sequence[str],
    options: PixelOptions,
    like: Any = None,
) -> Split:
    """A split of the found images, each labelled by its class's place in `names`."""
    images = [found[name].images if name in found else [] for name in names]
    labels = np.repeat(np.arange(len(names)), [len(paths) for paths in images])
    return _split_of_paths(
        root, [path for paths in images for path in paths], labels, options, like
    )


def _read_train(
    root: Path, folder: Path, names: Sequence[str], options: PixelOptions, like: Any
) -> Split:
    found = _images_by_class(folder, _class_folders(folder))
    return _split_of_classes(root, found, names, options, like)
