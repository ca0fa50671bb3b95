"""Choose the reader for a name or a path."""

import os
import re
from pathlib import Path

from jaxdef.core.errors import InputError
from jaxdef.data.cifar import CIFAR_FILES, read_cifar
from jaxdef.data.dataset import Dataset
from jaxdef.data.folders import entries, read_folders
from jaxdef.data.guards import naming
from jaxdef.data.idx import IDX_NAME, read_idx
from jaxdef.data.named import NAMES, read_named
from jaxdef.data.npz import read_npz

_SAMPLE = Path(__file__).parent / "sample" / "fashion_mnist.npz"
_CIFAR_NAME = re.compile(r"(cifar-100?)-(batches-py|batches-bin|python|binary)(\.tar(\.gz)?)?")


def load_data(source: str | os.PathLike[str]) -> Dataset:
    """Load labelled images.

    Args:
        source: `sample`, `fashion_mnist`, `cifar10` or `cifar100`; or the path of an .npz file,
            a CIFAR archive, or a folder of IDX files, CIFAR batches or class folders.

    Raises:
        InputError: The source is missing, damaged, ambiguous or past the limits.

    >>> data = load_data("sample")
    >>> data.test[:10].images.shape
    (10, 28, 28, 1)
    """
    if source == "sample":
        return read_npz(_SAMPLE, "sample")
    if isinstance(source, str) and source in NAMES:
        return read_named(source)
    path = Path(source).expanduser()
    with naming(path):
        if source == "" or not path.exists():
            raise InputError(
                f"no such file or folder; pass a path, or one of sample, {', '.join(NAMES)}"
            )
    name = path.resolve().name if path.name in ("", "..") else path.name
    if path.is_dir():
        return _read_folder(path, name)
    if name.lower().endswith(".npz"):
        return read_npz(path, name)
    if name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        return read_cifar(path, name)
    raise InputError(
        f"{path}: this is not an .npz file or a CIFAR archive; for IDX files, CIFAR batches or "
        "images, pass their unpacked folder"
    )


def _read_folder(root: Path, name: str) -> Dataset:
    found = [root] if _has_idx(root) or _has_cifar(root) else _official_below(root)
    if len(found) > 1:
        raise InputError(
            f"{root}: there are several data sets; pass one of {', '.join(map(str, found))}"
        )
    if not found:
        return read_folders(root, name)
    (path,) = found
    if _has_idx(path):
        return read_idx({file.name: file for file in entries(path)}, path, name)
    return read_cifar(path, name)


def _official_below(root: Path) -> list[Path]:
    """Find what torchvision leaves in its `root`: one path for each data set."""
    found: dict[str, Path] = {}
    for path in entries(root):
        if match := _CIFAR_NAME.fullmatch(path.name):
            if path.is_file() or _has_cifar(path):
                found.setdefault(match[1], path)
        elif _has_idx(raw := path if path.name == "raw" else path / "raw"):
            found[path.name] = raw
    return list(found.values())


def _has_idx(path: Path) -> bool:
    with naming(path):
        return path.is_dir() and any(IDX_NAME.fullmatch(file.name) for file in path.iterdir())


def _has_cifar(folder: Path) -> bool:
    return any(file.name in CIFAR_FILES and file.is_file() for file in entries(folder))
