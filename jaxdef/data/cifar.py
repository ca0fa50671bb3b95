"""Reads CIFAR-10 and CIFAR-100, in their binary and Python forms, packed or unpacked."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.archive import read_members
from jaxdef.data.arrays import from_arrays
from jaxdef.data.dataset import Dataset
from jaxdef.data.safe_reading import check_cifar_bytes, naming
from jaxdef.data.unpickle import unpickle

_IMAGE_BYTES = 3 * 32 * 32


@dataclass(frozen=True)
class _Binary:
    """Parses the binary form: records of label bytes and then an image. The fine label is last."""

    label_bytes: int

    def batch(self, data: bytes) -> tuple[np.ndarray, np.ndarray]:
        record = self.label_bytes + _IMAGE_BYTES
        if not data or len(data) % record:
            raise ValueError(f"{len(data)} bytes do not make records of {record}")
        rows = np.frombuffer(data, np.uint8).reshape(-1, record)
        return rows[:, self.label_bytes :], rows[:, self.label_bytes - 1]

    def names(self, data: bytes) -> list[str]:
        return data.decode("utf-8-sig").split()


@dataclass(frozen=True)
class _Python:
    """Parses the Python form: pickled dictionaries, with labels and names under these keys."""

    labels_key: str
    names_key: str

    def batch(self, data: bytes) -> tuple[np.ndarray, np.ndarray]:
        batch = unpickle(data)
        rows, labels = batch.get("data"), batch.get(self.labels_key)
        if not (isinstance(labels, list) and all(isinstance(n, int) for n in labels)):
            raise ValueError(f"{self.labels_key} is not a list of numbers")
        if not (isinstance(rows, np.ndarray) and rows.shape == (len(labels), _IMAGE_BYTES)):
            raise ValueError(f"data is not {len(labels)} rows of {_IMAGE_BYTES} bytes")
        return rows, np.array(labels)

    def names(self, data: bytes) -> list[str]:
        names = unpickle(data).get(self.names_key)
        if not (isinstance(names, list) and all(isinstance(n, bytes | str) for n in names)):
            raise ValueError(f"{self.names_key} is not a list of names")
        return [n.decode() if isinstance(n, bytes) else n for n in names]


@dataclass(frozen=True)
class _Layout:
    """One official distribution: its files' names, its number of classes, and its parser."""

    test: str
    train: tuple[str, ...]
    names: str
    classes: int
    parser: _Binary | _Python


_BATCHES = tuple(f"data_batch_{n}" for n in range(1, 6))
_BINARY_BATCHES = tuple(f"{name}.bin" for name in _BATCHES)
_LAYOUTS = (
    _Layout("test_batch.bin", _BINARY_BATCHES, "batches.meta.txt", 10, _Binary(1)),
    _Layout("test.bin", ("train.bin",), "fine_label_names.txt", 100, _Binary(2)),
    _Layout("test_batch", _BATCHES, "batches.meta", 10, _Python("labels", "label_names")),
    _Layout("test", ("train",), "meta", 100, _Python("fine_labels", "fine_label_names")),
)
CIFAR_FILES = frozenset(file for x in _LAYOUTS for file in (x.test, x.names, *x.train))


def read_cifar(path: Path, name: str) -> Dataset:
    """Read an official archive, or the folder that it unpacks to."""
    with naming(path):
        files = _read_folder(path) if path.is_dir() else read_members(path, CIFAR_FILES)
        layouts = [layout for layout in _LAYOUTS if layout.test in files]
        if len(layouts) != 1:
            raise InputError(
                f"there are {len(layouts)} CIFAR test batches, not one; pass one whole official "
                "archive or its folder, and unpack any other archive first"
            )
        (layout,) = layouts
        splits = {"test": _split(files, layout, (layout.test,))}
        if files.keys() & layout.train:
            splits["train"] = _split(files, layout, layout.train)
        class_names = [str(number) for number in range(layout.classes)]
        if layout.names in files:
            with naming(layout.names):
                class_names = layout.parser.names(files[layout.names])
                if len(class_names) != layout.classes:
                    raise ValueError(f"it has {len(class_names)} names, not {layout.classes}")
        return from_arrays(name, splits, class_names)


def _read_folder(folder: Path) -> dict[str, bytes]:
    """The contents of the folder's files that have CIFAR's names."""
    paths = [folder / name for name in CIFAR_FILES if (folder / name).is_file()]
    check_cifar_bytes(sum(path.stat().st_size for path in paths))
    return {path.name: path.read_bytes() for path in paths}


def _split(
    files: dict[str, bytes], layout: _Layout, names: tuple[str, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Join the named batches into NCHW images and labels, freeing each from `files` on the way."""
    batches = []
    for name in names:
        if name not in files:
            raise InputError(f"{name} is missing; download the archive again")
        with naming(name):
            batches.append(layout.parser.batch(files.pop(name)))
    rows, labels = map(np.concatenate, zip(*batches, strict=True))
    return rows.reshape(-1, 3, 32, 32), labels
