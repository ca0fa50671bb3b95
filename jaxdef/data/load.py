"""Chooses the reader for a data set's name or path."""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from jaxdef.core.errors import InputError
from jaxdef.data.cifar import CIFAR_FILES, read_cifar
from jaxdef.data.colour import describe_conversion, with_channels
from jaxdef.data.dataset import Dataset, in_memory
from jaxdef.data.folders import read_folders, read_with_table
from jaxdef.data.idx import IDX_NAME, read_idx
from jaxdef.data.listing import entries, is_run_folder
from jaxdef.data.named import NAMES, read_named
from jaxdef.data.npy import pairs_in, read_pairs
from jaxdef.data.npz import read_npz
from jaxdef.data.parquet import read_parquet
from jaxdef.data.parquet_splits import has_hub_layout, parquet_files
from jaxdef.data.photos import Photos, PixelOptions
from jaxdef.data.resizing import Fit, Fitted
from jaxdef.data.safe_reading import naming

_SAMPLE = Path(__file__).parent / "sample" / "fashion_mnist.npz"
_CIFAR_NAME = re.compile(r"(cifar-100?)-(batches-py|batches-bin|python|binary)(\.tar(\.gz)?)?")


def load_data(source: str | os.PathLike[str]) -> Dataset:
    """Load labelled images as they are. `jaxdef.load_data` also fits them to a model."""
    return read_data(source, None, PixelOptions())._mapped(in_memory)


def read_data(
    source: str | os.PathLike[str], labels: Path | None, options: PixelOptions
) -> Dataset:
    """Read a data set. Photos stay in their files, and so do large arrays if `options.lazy`."""
    data = _read(source, labels, options)
    photos = data.test.pixels
    if isinstance(photos, Photos):  # These apply `options` themselves, as they decode.
        return replace(data, _warnings=(*data._warnings, *photos.notes()))
    if options.channels:
        data = in_channels(data, options.channels)
    return _fitted(data, options.fit) if options.fit else data


def _fitted(data: Dataset, fit: Fit) -> Dataset:
    """The data with `fit` applied lazily to each image."""
    return data._mapped(lambda x: replace(x, pixels=Fitted(data.name, x.pixels, fit)))  # type: ignore[arg-type]


def in_channels(data: Dataset, channels: int) -> Dataset:
    """The data with one channel or three, and a note if that changed them."""
    if data.image_shape[2] == channels:
        return data
    data = _fitted(data, partial(with_channels, channels=channels))
    return replace(data, _warnings=(*data._warnings, describe_conversion(channels)))


def _read_by_name(name: str) -> Dataset:
    """Read a known data set, with a warning if a local folder has the same name."""
    data = read_npz(_SAMPLE, name) if name == "sample" else read_named(name)
    if not Path(name).is_dir() or is_run_folder(Path(name)):
        return data
    note = f"The data set called {name} was read. For the folder of that name, pass ./{name}."
    return replace(data, _warnings=(*data._warnings, note))


def _read(source: str | os.PathLike[str], labels: Path | None, options: PixelOptions) -> Dataset:
    """Call the reader that the source's name, suffix or contents call for."""
    is_name = isinstance(source, str) and source in ("sample", *NAMES)
    if is_name and not labels:
        return _read_by_name(str(source))
    path = Path(source).expanduser()
    with naming(path):
        if not is_name and (source == "" or not path.exists()):
            raise InputError(
                f"no such file or folder; pass a path, or one of sample, {', '.join(NAMES)}"
            )
    name = path.resolve().name if path.name in ("", "..") else path.name
    if path.suffix.lower() == ".npy" and not path.is_dir():
        if not labels or labels.suffix.lower() != ".npy":
            raise InputError(f"{path} holds no labels; pass their .npy file as --labels")
        return read_pairs({"test": (path, labels)}, name, options.lazy)
    if labels:
        if is_name or not path.is_dir():
            raise InputError(f"{source} has its own labels; leave out --labels")
        return read_with_table(path, labels, name, options)
    if path.is_dir():
        return _read_folder(path, name, options)
    if name.lower().endswith(".npz"):
        return read_npz(path, name, options.lazy)
    if name.lower().endswith(".parquet"):
        return read_parquet(path, name, options)
    if name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        return read_cifar(path, name)
    raise InputError(
        f"{path}: this is not an .npz file, an .npy or .parquet file, or a CIFAR archive; for IDX "
        "files, CIFAR batches or images, pass their unpacked folder"
    )


def _read_other_folder(root: Path, name: str, options: PixelOptions) -> Dataset:
    """Read a folder of .npy files, Parquet files or images."""
    pairs = pairs_in(root)
    if "test" in pairs:
        return read_pairs(pairs, name, options.lazy)
    # A folder may hold both images and Parquet files. Prefer Parquet if its files are named as
    # the Hub names them, since the images then only illustrate the data set's page.
    shards = parquet_files(root)
    if has_hub_layout(root, shards):
        return read_parquet(root, name, options)
    try:
        return read_folders(root, name, options)
    except InputError:
        if not shards:
            raise
    return read_parquet(root, name, options)


def _read_folder(root: Path, name: str, options: PixelOptions) -> Dataset:
    """Read a folder, looking first for the official IDX or CIFAR files."""
    found = [root] if _has_idx(root) or _has_cifar(root) else _torchvision_sets_in(root)
    if len(found) > 1:
        raise InputError(
            f"{root}: there are several data sets; pass one of {', '.join(map(str, found))}"
        )
    if not found:
        return _read_other_folder(root, name, options)
    (path,) = found
    if _has_idx(path):
        return read_idx({file.name: file for file in entries(path)}, path, name)
    return read_cifar(path, name)


def _torchvision_sets_in(root: Path) -> list[Path]:
    """The path of each IDX or CIFAR data set that torchvision has downloaded into `root`."""
    found: dict[str, Path] = {}
    for path in entries(root):
        match = _CIFAR_NAME.fullmatch(path.name)
        raw = path if path.name == "raw" else path / "raw"
        if match:
            if path.is_file() or _has_cifar(path):
                found.setdefault(match[1], path)
        elif _has_idx(raw):
            found[path.name] = raw
    return list(found.values())


def _has_idx(path: Path) -> bool:
    with naming(path):
        return path.is_dir() and any(IDX_NAME.fullmatch(file.name) for file in path.iterdir())


def _has_cifar(folder: Path) -> bool:
    return any(file.name in CIFAR_FILES and file.is_file() for file in entries(folder))
