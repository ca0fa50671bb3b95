"""Reads an .npz file of x_test and y_test, with optional x_train, y_train and class_names."""

import zipfile
from pathlib import Path

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.arrays import from_arrays
from jaxdef.data.dataset import Dataset
from jaxdef.data.npy import DAMAGED, read_array
from jaxdef.data.safe_reading import MAX_CLASSES, naming

_KEYS = ("x_test", "y_test", "x_train", "y_train", "class_names")


def read_npz(path: Path, name: str, lazy: bool = False) -> Dataset:
    """With `lazy`, large arrays of images stay in the file until they are used."""
    with naming(path, *DAMAGED), zipfile.ZipFile(path) as archive:
        members = _members(archive)
        parts = ["test", "train"] if members.keys() & {"x_train", "y_train"} else ["test"]
        missing = [key for p in parts for key in (f"x_{p}", f"y_{p}") if key not in members]
        if missing:
            found = ", ".join(n.removesuffix(".npy") for n in archive.namelist()[:8]) or "nothing"
            raise InputError(
                f"there is no {' or '.join(missing)} (found {found}); save x_test and y_test, "
                "and for training also x_train and y_train"
            )
        arrays = {
            key: read_array(archive.open(x), x.file_size, x.filename, path if lazy else None)
            for key, x in members.items()
        }
        splits = {part: (arrays[f"x_{part}"], arrays[f"y_{part}"]) for part in parts}
        return from_arrays(name, splits, _names(arrays.get("class_names", np.empty(0))))


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """The archive's members that we read, by their names in lower case."""
    members = {}
    for member in archive.infolist():
        key = member.filename.lower().removesuffix(".npy")
        if key in members:
            raise InputError(f"{key} is there twice, in different letter case; keep one")
        if key in _KEYS:
            members[key] = member
    return members


def _names(array: np.ndarray) -> list[str]:
    """The `class_names` array as a list of strings."""
    if array.ndim == 0 or array.size != len(array) or array.size > MAX_CLASSES:
        raise InputError(f"class_names has shape {array.shape}; pass one name a class")
    return [n.decode() if isinstance(n, bytes) else str(n) for n in array.ravel().tolist()]
