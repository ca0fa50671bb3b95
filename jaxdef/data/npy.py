"""Reads images and labels from a pair of .npy files. `npz` also uses its `read_array`."""

import contextlib
import math
import weakref
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from jaxdef.core.errors import InputError
from jaxdef.data.arrays import as_pixels, from_arrays
from jaxdef.data.dataset import Dataset
from jaxdef.data.rows import ArrayRows
from jaxdef.data.safe_reading import check_bytes, naming

# zipfile raises RuntimeError for encryption and for unknown compression.
DAMAGED = RuntimeError, SyntaxError, TokenError
# A smaller array of images is read whole.
_LARGE_BYTES = 1 << 26
_PAIRS = {"test": ("x_test", "y_test"), "train": ("x_train", "y_train")}


def read_array(file: IO[bytes], size: int, name: str, lazy_as: object = None) -> Any:
    """Read an array in .npy format, and close the file.

    Args:
        file: open at the array's start.
        size: the file's length in bytes.
        name: what error messages call the array.
        lazy_as: if given, a large array of images is returned as `ArrayRows`, which keep the file
            open and name this source in their errors.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(file)
        # NumPy allocates whatever a header declares, so look at it first.
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
        if dtype.hasobject:
            raise InputError(
                f"{name} holds Python objects, which are never unpickled; save images of one size "
                "as a numeric array, and names with dtype=str"
            )
        declared = math.prod(shape) * dtype.itemsize
        lazy = lazy_as and declared > _LARGE_BYTES and len(shape) > 2 and not fortran
        check_bytes(shape[1:] if lazy else shape, dtype.itemsize)
        if declared > size:
            raise EOFError(f"{name} is too short for shape {shape}")
        if lazy:
            rows = ArrayRows(lazy_as, file, (shape, dtype), as_pixels)
            # Close the file when the last slice of the rows is freed. They all share the lock.
            weakref.finalize(rows._lock, stack.pop_all().close)
            return rows
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _read(path: Path, lazy: bool = False) -> Any:
    with naming(path, *DAMAGED):
        return read_array(path.open("rb"), path.stat().st_size, "it", path if lazy else None)


def pairs_in(folder: Path) -> dict[str, tuple[Path, Path]]:
    """The files of images and of labels for each split that a folder has."""
    files = {path.stem.lower(): path for path in folder.glob("*.npy")}
    names = _PAIRS if "x_test" in files else {"test": ("images", "labels")}
    return {part: (files[x], files[y]) for part, (x, y) in names.items() if {x, y} <= files.keys()}


def read_pairs(pairs: dict[str, tuple[Path, Path]], name: str, lazy: bool) -> Dataset:
    """Read the files of images and labels for each split."""
    splits = {part: (_read(x, lazy), np.asarray(_read(y))) for part, (x, y) in pairs.items()}
    with naming(pairs["test"][0]):
        return from_arrays(name, splits)
