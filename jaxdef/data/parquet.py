"""Reads Parquet files as the Hugging Face Hub ships them, with encoded images beside labels."""

import importlib.util
import json
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.arrays import labels_from_text
from jaxdef.data.dataset import Dataset, Split, split_of_files
from jaxdef.data.image_file import Encoded
from jaxdef.data.parquet_splits import (
    TEST,
    TRAIN,
    are_hub_shards,
    check_whole,
    describe_lone_shard,
    files_by_split,
    splits_called,
    words_in,
)
from jaxdef.data.photos import Photos, PixelOptions
from jaxdef.data.safe_reading import MAX_CLASSES, MAX_ROW_GROUP_BYTES, check_count, naming
from jaxdef.data.text import as_seen

_LABELS = "label", "labels", "fine_label", "class", "target"
_ROWS_AT_ONCE = 64


class _Shards:
    """One split's files. Their labels are read at once, and their images on demand."""

    def __init__(self, paths: Sequence[Path], class_names: Sequence[str] = ()) -> None:
        """Labels are numbered by `class_names`, or else by the first file that names its own."""
        import pyarrow
        import pyarrow.parquet

        self.paths = paths
        self._naming = lambda path: naming(path, pyarrow.ArrowException)
        self._open = partial(pyarrow.parquet.ParquetFile, buffer_size=1 << 20, pre_buffer=False)
        # For each row group: its file, its number in that file, and the column of images.
        self._groups: list[tuple[Path, int, str]] = []
        self.class_names = tuple(class_names)
        self.labels: list[Any] = []
        self.files: list[str] = []
        sizes = [size for path in paths for size in self._add(path)]
        self._starts = np.cumsum([0, *sizes])
        self._lock = threading.Lock()
        # The row group that is being read, and where in it the current batch of images starts.
        self._group = -1
        self._batch_start = 0
        self._batches: Any = None
        self._batch: list[bytes | None] = []

    def _add(self, path: Path) -> list[int]:
        """Read a file's labels and image names, and return the sizes of its row groups."""
        with self._naming(path), self._open(path) as file:
            schema = file.schema_arrow
            image, label = _columns(schema)
            check_count(len(self.labels) + file.metadata.num_rows)
            groups = [*map(file.metadata.row_group, range(file.num_row_groups))]
            if any(group.total_byte_size > MAX_ROW_GROUP_BYTES for group in groups):
                raise InputError(
                    f"a row group is past the limit of {MAX_ROW_GROUP_BYTES >> 30} GiB; write the "
                    "file with a smaller row_group_size"
                )
            labels = file.read([label]).column(0).to_pylist()
            self.labels += self._renumbered(labels, _class_names(schema, label))
            names = [None] * file.metadata.num_rows
            column = image.removesuffix("bytes") + "path"
            if column in _leaf_types(schema):
                names = file.read([column]).flatten().column(0).to_pylist()
            self.files += [name or f"{path.name}#{row}" for row, name in enumerate(names)]
            self._groups += [(path, number, image) for number in range(len(groups))]
            return [group.num_rows for group in groups]

    def _renumbered(self, labels: list[Any], names: tuple[str, ...]) -> list[Any]:
        """Convert a file's labels from its own class `names` to the split's, which may differ."""
        if not self.class_names:
            self.class_names = names
        if not names or names == self.class_names:
            return labels
        if len(set(names)) < len(names):
            raise InputError(
                "its class names differ from the other files', and one occurs twice; write all "
                "files with the same names"
            )
        self.class_names += tuple(x for x in names if x not in self.class_names)
        places = {name: place for place, name in enumerate(self.class_names)}
        numbers = [x for x in labels if isinstance(x, int)]
        if max(numbers, default=0) >= len(names):
            raise InputError(
                f"it has the label {max(numbers)}, but names {len(names)} classes; name them all"
            )
        return [places[names[x]] if isinstance(x, int) and x >= 0 else x for x in labels]

    def fetch(self, number: int) -> Encoded:
        """The encoded image in this row of the split.

        Only a few rows are held in memory, so going backwards reads the row group again from its
        start.
        """
        group = int(np.searchsorted(self._starts, number, "right")) - 1
        path, group_in_file, image = self._groups[group]
        row = number - self._starts[group]
        with self._lock, self._naming(path):
            if group != self._group or row < self._batch_start:
                self._batches = self._open(path).iter_batches(
                    _ROWS_AT_ONCE, [group_in_file], [image]
                )
                self._group, self._batch_start, self._batch = group, 0, []
            while row >= self._batch_start + len(self._batch):
                self._batch_start += len(self._batch)
                cells = next(self._batches).column(0)
                self._batch = (cells.field(0) if "." in image else cells).to_pylist()
            content = self._batch[row - self._batch_start]
            if not content:
                raise InputError(f"{self.files[number]} has no bytes; embed the images in the file")
        return Encoded(f"{path}, {self.files[number]}", content)


def _leaf_types(schema: Any) -> dict[str, str]:
    """The type of each column, with a struct's fields as columns named `struct.field`."""
    return {leaf.name: str(leaf.type) for field in schema for leaf in field.flatten()}


def _columns(schema: Any) -> tuple[str, str]:
    """The names of the image column and of the label column."""
    images = [name for name, kind in _leaf_types(schema).items() if kind.endswith("binary")]
    labels = [x for name in _LABELS for x in schema.names if x.lower() == name]
    if len(images) != 1 or not labels:
        raise InputError(
            f"its columns are {', '.join(schema.names)}; it needs one of encoded images, and one "
            f"called {' or '.join(_LABELS[:3])}"
        )
    return images[0], labels[0]


def _class_names(schema: Any, label: str) -> tuple[str, ...]:
    """The label column's class names, from the metadata that the Hub's library writes."""
    match json.loads((schema.metadata or {}).get(b"huggingface", b"{}")):
        case {"info": {"features": dict(features)}}:
            match features.get(label):
                case {"names": list(names)}:
                    return tuple(as_seen(str(name)) for name in names[:MAX_CLASSES])
    return ()


def _read_split(shards: _Shards, options: PixelOptions, like: Any = None) -> Dataset:
    """A data set with these shards as its test split. `like` fixes the images' shape."""
    source = shards.paths[0]
    with naming(source):
        if not shards.labels:
            raise InputError("it has no rows")
        bad = [i for i, x in enumerate(shards.labels) if not isinstance(x, int | str) or x == -1]
        if bad:
            raise InputError(f"{shards.files[bad[0]]} has no single label; pass a labelled split")
        texts = [x if isinstance(x, str) else str(int(x)) for x in shards.labels]
        labels, names, by_name = labels_from_text(texts, shards.class_names)
    photos = Photos(source, len(labels), shards.fetch, options, like)
    return Dataset("", names, split_of_files(photos, labels, shards.files), _by_name=by_name)


def _test_candidates(root: Path, splits: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """The splits that could be evaluated on, best first. If none is named, all files form ""."""
    names = splits_called(root, list(splits), TEST)
    if names:
        return {name: splits[name] for name in names}
    paths = sorted(path for files in splits.values() for path in files)
    if splits_called(root, list(splits), [TRAIN]) or (len(splits) > 1 and are_hub_shards(paths)):
        raise InputError(
            f"{root}: there is no test or validation split, only {', '.join(splits)}; pass one "
            ".parquet file"
        )
    return {"": paths}


def read_parquet(root: Path, name: str, options: PixelOptions) -> Dataset:
    """Read one file as the test split, or a folder of files whose names tell their splits."""
    if importlib.util.find_spec("pyarrow") is None:
        raise InputError(f"{root} needs pyarrow; run pip install '.[parquet]' in jaxdef's clone")
    if not root.is_dir():
        data = _read_split(_Shards([root]), options)
        return replace(data, name=name, _warnings=tuple(describe_lone_shard(root)))
    splits, notes = files_by_split(root), []
    for tested, paths in _test_candidates(root, splits).items():
        for part in [paths] if tested else splits.values():
            check_whole(root, part)
        shards = _Shards(paths)
        if set(shards.labels) != {-1}:  # Skip a split whose labels are withheld, as in ImageNet.
            break
    data = _read_split(shards, options)
    trains = [x for x in splits if x != tested and TRAIN in words_in(x)]
    others = [x for x in splits if x not in (tested, *TEST, *trains)]
    if tested and others:
        notes.append(f"The split {tested} was read, and these were left out: {', '.join(others)}.")

    def read_train() -> Split:
        (split,) = splits_called(root, trains, [TRAIN])
        check_whole(root, splits[split])
        names = data.class_names if data._by_name else ()
        train = _read_split(_Shards(splits[split], names), options, data.test.pixels)
        if names and train.test.labels.max() >= len(names):
            unknown = train.class_names[train.test.labels.max()]
            raise InputError(f"{root}: class {unknown!r} is not in the test split; name it in both")
        return train.test

    return replace(data, name=name, _train=read_train if trains else None, _warnings=tuple(notes))
