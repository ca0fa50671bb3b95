"""NumPy archives of x_test and y_test, with optional x_train, y_train and class_names."""

import math
import zipfile
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from jaxdef.core.errors import InputError
from jaxdef.data.arrays import from_arrays
from jaxdef.data.dataset import Dataset
from jaxdef.data.guards import MAX_CLASSES, check_bytes, naming

_KEYS = ("x_test", "y_test", "x_train", "y_train", "class_names")


def read_npz(path: Path, name: str) -> Dataset:
    # zipfile raises RuntimeError for encryption and for unknown compression.
    with naming(path, RuntimeError, SyntaxError, TokenError), zipfile.ZipFile(path) as archive:
        members = _members(archive)
        parts = ["test", "train"] if members.keys() & {"x_train", "y_train"} else ["test"]
        missing = [key for p in parts for key in (f"x_{p}", f"y_{p}") if key not in members]
        if missing:
            found = ", ".join(n.removesuffix(".npy") for n in archive.namelist()[:8]) or "nothing"
            raise InputError(
                f"there is no {' or '.join(missing)} (found {found}); save x_test and y_test, "
                "and for training also x_train and y_train"
            )
        for member in members.values():
            _check_header(archive, member)
        arrays = {}
        for key, member in members.items():
            with archive.open(member) as file:
                arrays[key] = npy.read_array(file, allow_pickle=False)
        splits = {part: (arrays[f"x_{part}"], arrays[f"y_{part}"]) for part in parts}
        return from_arrays(name, splits, _names(arrays.get("class_names", np.empty(0))))


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    members = {}
    for member in archive.infolist():
        key = member.filename.lower().removesuffix(".npy")
        if key in members:
            raise InputError(f"{key} is there twice, in different letter case; keep one")
        if key in _KEYS:
            members[key] = member
    return members


def _check_header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """NumPy allocates whatever a header declares, so look at it first."""
    with archive.open(member) as file:
        first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise InputError(
            f"{member.filename} holds Python objects, which are never unpickled; save images of "
            "one size as a numeric array, and names with dtype=str"
        )
    check_bytes(shape, dtype.itemsize)
    if math.prod(shape) * dtype.itemsize > member.file_size:
        raise EOFError(f"{member.filename} is too short for shape {shape}")


def _names(array: np.ndarray) -> list[str]:
    if array.ndim == 0 or array.size != len(array) or array.size > MAX_CLASSES:
        raise InputError(f"class_names has shape {array.shape}; pass one name a class")
    return [n.decode() if isinstance(n, bytes) else str(n) for n in array.ravel().tolist()]
