"""Folders of images: one a class, ordered as in torchvision's ImageFolder, or with a table."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.arrays import labels_from_text
from jaxdef.data.dataset import Dataset, Split, split_of_files
from jaxdef.data.guards import check_count, naming
from jaxdef.data.label_table import read_label_table
from jaxdef.data.photos import Photos, Wanted, is_photo
from jaxdef.data.text import composed

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")
_TABLES = (".csv", ".tsv", ".txt")
_MOST_LEVELS = 4
# As ImageNet names its training files.
_CLASS_IN_NAME = re.compile(r"(n[0-9]{8})_.*")


def read_folders(root: Path, name: str, wanted: Wanted) -> Dataset:
    """Read train/ and test/ of class folders, or class folders alone as a test split."""
    loose = [path for path in entries(root) if is_photo(path)]
    if loose and all(_CLASS_IN_NAME.fullmatch(x.name) for x in loose) and not _subfolders(root):
        labels, names, _ = labels_from_text([path.name[:9] for path in loose])
        return Dataset(name, names, _split_of(root, loose, labels, wanted), _by_name=True)
    train, test = _find_splits(root)
    test_classes = _classes(test)
    if len(test_classes) == 1:
        _refuse_unread_table(test)
    class_names = tuple(_classes(train) if train else test_classes)
    if unknown := sorted(test_classes.keys() - set(class_names)):
        raise InputError(
            f"{test}: class {unknown[0]!r} has no training folder; spell it the same in both, "
            "or if a table gives the classes, pass its folder and --labels"
        )
    split = _read_split(root, test, class_names, wanted)
    if train is None:
        return Dataset(name, class_names, split, _by_name=True)
    where = root.absolute(), train.absolute()
    read_train = partial(_read_split, *where, class_names, wanted, split.pixels)
    return Dataset(name, class_names, split, read_train, _by_name=True)


def read_with_table(root: Path, table: Path, name: str, wanted: Wanted) -> Dataset:
    """Read the images in and below `root` that `table` lists, in the order of their paths."""
    paths = list(photos_below(root))
    if not paths:
        raise InputError(f"{root}: there are no images; pass the folder that {table.name} lists")
    with naming(table):
        classes, splits, notes = read_label_table(table, _relative(root, paths))
        rows = sorted(classes)
        labels, names, by_name = labels_from_text([classes[row] for row in rows])
    parts = np.array([splits[row] for row in rows])

    def part(chosen: np.ndarray, like: Any = None) -> Split:
        return _split_of(
            root, [paths[x] for x in np.array(rows)[chosen]], labels[chosen], wanted, like
        )

    train, tested = np.isin(parts, _TRAIN), next((x for x in _TEST if x in parts), None)
    if not (train.any() and tested):
        return Dataset(name, names, part(np.ones(len(rows), bool)), None, by_name, tuple(notes))
    test = part(parts == tested)
    return Dataset(name, names, test, partial(part, train, test.pixels), by_name, tuple(notes))


def photos_below(folder: Path, levels: int = _MOST_LEVELS) -> Iterator[Path]:
    for path in entries(folder):
        if is_photo(path) and not path.is_dir():
            yield path
        elif levels and path.is_dir():
            yield from photos_below(path, levels - 1)


def _refuse_unread_table(folder: Path) -> None:
    """Its only folder, as Tiny ImageNet's images/, would pass for its only class."""
    for table in (path for path in entries(folder) if path.suffix.lower() in _TABLES):
        classes: dict[int, str] = {}
        with suppress(InputError, OSError):
            classes = read_label_table(table, _relative(folder, [*photos_below(folder)]))[0]
        if len(set(classes.values())) > 1:
            raise InputError(
                f"{folder} has one folder, which would be its only class, beside a table of "
                f"classes; pass --data {folder} --labels {table}"
            )


def _relative(root: Path, paths: list[Path]) -> list[str]:
    return [composed("/".join(path.parts[len(root.parts) :])) for path in paths]


def _split_of(
    root: Path, paths: list[Path], labels: Any, wanted: Wanted, like: Any = None
) -> Split:
    check_count(len(paths))
    here = Path.cwd()

    def locate(number: int) -> Path:  # Messages give the path as it was typed, while it is right.
        return paths[number] if Path.cwd() == here else here / paths[number]

    photos = Photos(root, len(paths), locate, wanted, like)
    return split_of_files(photos, labels, _relative(root, paths))


def entries(folder: Path) -> list[Path]:
    """List a folder without what operating systems, editors and our own runs leave in it."""
    with naming(folder):
        visible = [p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX"))]
        visible = [p for p in visible if is_photo(p) or not (p / "stages" / ".lock").exists()]
    return sorted(visible, key=_text)


def _text(path: Path) -> str:
    return composed(path.name)


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def _find_splits(root: Path) -> tuple[Path | None, Path]:
    folders = {path.name.lower(): path for path in _subfolders(root)}

    def first(names: tuple[str, ...]) -> Path | None:
        # A split holds folders. A "train" that holds images is the vehicle.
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


def _classes(folder: Path) -> dict[str, Path]:
    paths = _subfolders(folder)
    classes = {_text(path): path for path in paths}
    if len(classes) < len(paths):
        raise InputError(f"{folder}: two classes differ only in an accent's encoding; merge them")
    return classes


def _list_images(folder: Path, class_names: tuple[str, ...]) -> tuple[list[Path], list[int]]:
    for path in entries(folder):
        if is_photo(path) and path.is_file():
            raise InputError(
                f"{path}: the image has no class; move it into a class's folder, or pass a table "
                "of file names and classes as --labels"
            )
    classes = _classes(folder)
    paths, labels = [], []
    for label, name in enumerate(class_names):
        for path in entries(classes[name]) if name in classes else ():
            if path.is_dir():
                raise InputError(
                    f"{path}: a class's folder holds another folder; pass the folder that has "
                    "CLASS/IMAGE or test/CLASS/IMAGE directly inside"
                )
            if is_photo(path):
                paths.append(path)
                labels.append(label)
    if not paths:
        raise InputError(
            f"{folder}: there are no images; pass class folders of images, a folder of IDX or "
            "CIFAR files, or an .npz file"
        )
    return paths, labels


def _read_split(
    root: Path, folder: Path, class_names: tuple[str, ...], wanted: Wanted, like: Any = None
) -> Split:
    return _split_of(root, *_list_images(folder, class_names), wanted, like)
