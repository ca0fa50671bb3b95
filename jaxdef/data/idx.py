"""Reads the IDX files of MNIST and Fashion-MNIST, gzipped or not."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.arrays import from_arrays
from jaxdef.data.dataset import Dataset
from jaxdef.data.safe_reading import check_bytes, check_side, gunzipped, naming

# Some unpackers write "images.idx3-ubyte".
IDX_NAME = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(
    files: Mapping[str, Path], source: object, name: str, class_names: Sequence[str] = ()
) -> Dataset:
    """Read the `files`, keyed by their official names, that were found at `source`."""
    paths: dict[tuple[str, str], Path] = {}
    # torchvision keeps both forms. The gzipped one sorts last and wins, as it has a checksum.
    for filename in sorted(files):
        match = IDX_NAME.fullmatch(filename.lower())
        if match:
            part = "train" if match[1] == "train" else "test"
            paths[part, match[2]] = files[filename]
    splits = {}
    for part in sorted({"test"} | {part for part, _ in paths}):
        for kind in ("images", "labels"):
            if (part, kind) not in paths:
                raise InputError(
                    f"{source}: the IDX file of {part} {kind} is missing; put it beside the "
                    "others under its official name"
                )
        splits[part] = _read_array(paths[part, "images"], 3), _read_array(paths[part, "labels"], 1)
    with naming(source):
        return from_arrays(name, splits, class_names)


def _read_array(path: Path, ndim: int) -> np.ndarray:
    """Read one IDX file of unsigned bytes, which must have `ndim` axes."""
    with naming(path), gunzipped(path) as file:
        if file.read(4) != _UNSIGNED_BYTES + bytes([ndim]):
            raise InputError(
                f"this is not an IDX file of bytes with {ndim} axes; download it again"
            )
        header = file.read(4 * ndim)
        if len(header) < 4 * ndim:
            raise EOFError("the header ends early")
        shape = np.frombuffer(header, ">u4").tolist()
        if ndim == 3:
            check_side(*shape[1:])
        check_bytes(shape)
        # Read in chunks, so that a false header cannot allocate more than the file holds.
        size, data = math.prod(shape), bytearray()
        while len(data) <= size and (chunk := file.read(2**20)):
            data += chunk
        if len(data) != size:
            amount = "less" if len(data) < size else "more"
            raise ValueError(f"it holds {amount} than its declared shape {tuple(shape)}")
        return np.frombuffer(data, np.uint8).reshape(shape)
