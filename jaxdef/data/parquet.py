"""Parquet files as the Hugging Face Hub ships them: encoded images beside their labels."""

import importlib.util
import json
import re
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.arrays import labels_from_text
from jaxdef.data.dataset import Dataset, Split, split_of_files
from jaxdef.data.guards import MAX_CLASSES, MAX_ROW_GROUP_BYTES, check_count, naming
from jaxdef.data.image_file import Encoded
from jaxdef.data.photos import Photos, Wanted

_LABELS = "label", "labels", "fine_label", "class", "target"
_TEST, _TRAIN = ("test", "validation", "val", "valid"), ("train",)
_ROWS_AT_ONCE = 64


def parquet_files(root: Path) -> list[Path]:
    """In the folder, or up to two below it, as in `data/` and `CONFIG/SPLIT/`."""
    for pattern in ("*.parquet", "*/*.parquet", "*/*/*.parquet"):
        visible = (
            x for x in root.glob(pattern) if "/." not in f"/{x.relative_to(root).as_posix()}"
        )
        if found := sorted(visible):
            return found
    return []


class _Shards:
    """One split's files."""

    def __init__(self, paths: Sequence[Path]) -> None:
        import pyarrow
        import pyarrow.parquet

        self.paths, self._naming = paths, partial(_naming, pyarrow.ArrowException)
        self._open = partial(pyarrow.parquet.ParquetFile, buffer_size=1 << 20, pre_buffer=False)
        self._groups: list[tuple[Path, int]] = []
        self.labels: list[Any] = []
        self.files: list[str] = []
        sizes = [size for path in paths for size in self._add(path)]
        self._starts = np.cumsum([0, *sizes])
        self._lock, self._group, self._passed = threading.Lock(), -1, 0
        self._batches: Any = None
        self._batch: list[bytes | None] = []

    def _add(self, path: Path) -> list[int]:
        with self._naming(path), self._open(path) as file:
            schema = file.schema_arrow
            self._image, label = _columns(schema)
            self.class_names = _class_names(schema, label)
            check_count(len(self.labels) + file.metadata.num_rows)
            groups = [*map(file.metadata.row_group, range(file.num_row_groups))]
            if any(group.total_byte_size > MAX_ROW_GROUP_BYTES for group in groups):
                raise InputError(
                    f"a row group is past the limit of {MAX_ROW_GROUP_BYTES >> 30} GiB; write the "
                    "file with a smaller row_group_size"
                )
            self.labels += file.read([label]).column(0).to_pylist()
            names = [None] * file.metadata.num_rows
            if (column := self._image.removesuffix("bytes") + "path") in _leaves(schema):
                names = file.read([column]).flatten().column(0).to_pylist()
            self.files += [name or f"{path.name}#{row}" for row, name in enumerate(names)]
            self._groups += [(path, number) for number in range(len(groups))]
            return [group.num_rows for group in groups]

    def fetch(self, number: int) -> Encoded:
        """A few rows are in memory at a time, so going back reads a row group from its start."""
        group = int(np.searchsorted(self._starts, number, "right")) - 1
        (path, own), row = self._groups[group], number - self._starts[group]
        with self._lock, self._naming(path):
            if group != self._group or row < self._passed:
                self._batches = self._open(path).iter_batches(_ROWS_AT_ONCE, [own], [self._image])
                self._group, self._passed, self._batch = group, 0, []
            while row >= self._passed + len(self._batch):
                self._passed += len(self._batch)
                cells = next(self._batches).column(0)
                self._batch = (cells.field(0) if "." in self._image else cells).to_pylist()
            if not (content := self._batch[row - self._passed]):
                raise InputError(f"{self.files[number]} has no bytes; embed the images in the file")
        return Encoded(f"{path}, {self.files[number]}", content)


def _naming(damaged: type[Exception], path: Path) -> Any:
    return naming(path, damaged)


def _leaves(schema: Any) -> dict[str, str]:
    return {leaf.name: str(leaf.type) for field in schema for leaf in field.flatten()}


def _columns(schema: Any) -> tuple[str, str]:
    images = [name for name, kind in _leaves(schema).items() if kind.endswith("binary")]
    labels = [x for wanted in _LABELS for x in schema.names if x.lower() == wanted]
    if len(images) != 1 or not labels:
        raise InputError(
            f"its columns are {', '.join(schema.names)}; it needs one of encoded images, and one "
            f"called {' or '.join(_LABELS[:3])}"
        )
    return images[0], labels[0]


def _class_names(schema: Any, label: str) -> tuple[str, ...]:
    match json.loads((schema.metadata or {}).get(b"huggingface", b"{}")):
        case {"info": {"features": dict(features)}}:
            match features.get(label):
                case {"names": list(names)}:
                    return tuple(map(str, names[:MAX_CLASSES]))
    return ()


def _of_split(root: Path, paths: list[Path], name: str) -> list[Path]:
    word = re.compile(rf"(?<![a-z]){name}(?![a-z])")
    chosen = [x for x in paths if word.search(x.relative_to(root).as_posix().lower())]
    if len(folders := sorted({x.parent for x in chosen})) > 1:
        raise InputError(f"{root}: there are several data sets; pass {folders[0]} or another")
    return chosen


def _split(shards: _Shards, names: Sequence[str], wanted: Wanted, like: Any = None) -> Dataset:
    source = shards.paths[0]
    with naming(source):
        if not shards.labels:
            raise InputError("it has no rows")
        if bad := [
            i for i, x in enumerate(shards.labels) if not isinstance(x, int | str) or x == -1
        ]:
            raise InputError(f"{shards.files[bad[0]]} has no single label; pass a labelled split")
        texts = [x if isinstance(x, str) else str(int(x)) for x in shards.labels]
        labels, names, by_name = labels_from_text(texts, names or shards.class_names)
    photos = Photos(source, len(labels), shards.fetch, wanted, like)
    return Dataset("", names, split_of_files(photos, labels, shards.files), _by_name=by_name)


def read_parquet(root: Path, name: str, wanted: Wanted) -> Dataset:
    """A file, as the test split; or a folder of them, whose names tell their splits."""
    if importlib.util.find_spec("pyarrow") is None:
        raise InputError(f"{root} needs pyarrow; run pip install '.[parquet]' in jaxdef's clone")
    paths = parquet_files(root) if root.is_dir() else []
    train = [x for split in _TRAIN for x in _of_split(root, paths, split)]
    tests = [found for split in _TEST if (found := _of_split(root, paths, split))]
    if train and not tests:
        raise InputError(f"{root}: there is no test or validation split; pass one .parquet file")
    for candidate in tests or [paths or [root]]:
        if set((shards := _Shards(candidate)).labels) != {-1}:  # ImageNet's test labels are secret.
            break
    data = _split(shards, (), wanted)
    names = data.class_names if data._by_name else ()

    def read_train() -> Split:
        return _split(_Shards(train), names, wanted, data.test.pixels).test

    return Dataset(name, data.class_names, data.test, read_train if train else None, data._by_name)
