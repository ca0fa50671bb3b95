"""Groups Parquet files into splits, by the names that the Hugging Face Hub gives them."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from jaxdef.core.errors import InputError

TEST, TRAIN = ("test", "validation", "val", "valid"), "train"
_MOST_LEVELS = 6
_LONGER_NAME = re.compile(r"(train|test|val|valid|validation)(ing)?(set|data)?")
# As in test-00001-of-00004, which an older client ends with a hash.
_COUNTED = re.compile(r"(?P<stem>.*?)[-_]?(?P<number>[0-9]+)-of-(?P<total>[0-9]+)(-[0-9a-f]+)?")
# As in test_1, or test/0001.
_NUMBERED = re.compile(r"((?P<stem>.*)[-_.])?(?P<number>[0-9]+)")


def parquet_files(root: Path) -> list[Path]:
    """The Parquet files in a folder or a few levels below it, as in `CONFIG/SPLIT/`."""
    found = []
    for place, folders, files in os.walk(root, followlinks=True):
        is_deepest = len(Path(place).parts) - len(root.parts) >= _MOST_LEVELS
        folders[:] = [] if is_deepest else [x for x in folders if not x.startswith((".", "__"))]
        found += [Path(place, x) for x in files if x.lower().endswith(".parquet") and x[0] != "."]
    return sorted(found)


def words_in(name: str) -> set[str]:
    """The words in a name, with one such as "training" or "testset" shortened to its split."""
    words = re.split(r"[^a-z]+", name)
    matches = map(_LONGER_NAME.fullmatch, words)
    return {match[1] if match else word for word, match in zip(words, matches, strict=True)}


def _split_of(root: Path, path: Path) -> str:
    """The name of a file's split: its stem without any shard number, or else a folder above it."""
    stem = path.stem.lower()
    shard = _COUNTED.fullmatch(stem) or _NUMBERED.fullmatch(stem)
    if shard:
        stem = shard["stem"] or ""
    if words_in(stem).isdisjoint((*TEST, TRAIN)):
        for folder in reversed(path.relative_to(root).parts[:-1]):
            if not words_in(folder.lower()).isdisjoint((*TEST, TRAIN)):
                return folder.lower().removeprefix("split=")
    return stem


def has_hub_layout(root: Path, paths: Sequence[Path]) -> bool:
    """Whether some file is named as a split, or is numbered within a split's folder."""
    for path in paths:
        is_shard = _COUNTED.fullmatch(path.stem) or path.stem.isdigit()
        name = _split_of(root, path) if is_shard else path.stem
        if re.match(rf"({'|'.join((*TEST, TRAIN))})\b", name):
            return True
    return False


def files_by_split(root: Path) -> dict[str, list[Path]]:
    """The Parquet files in and below a folder, by the names of their splits."""
    splits: dict[str, list[Path]] = {}
    paths = parquet_files(root)
    stems = {(path.parent, path.stem.lower()) for path in paths}
    for path in paths:
        name = _split_of(root, path)
        # Beside a whole test.parquet, test_2.parquet is another split, and not a shard.
        if _NUMBERED.fullmatch(path.stem) and (path.parent, name) in stems:
            name = path.stem.lower()
        splits.setdefault(name, []).append(path)
    return splits


def splits_called(root: Path, splits: Sequence[str], kinds: Sequence[str]) -> list[str]:
    """The splits with one of these names, best first; or else the one whose name contains one."""
    exact = [kind for kind in kinds if kind in splits]
    if exact:
        return exact
    for kind in kinds:
        near = [name for name in splits if kind in words_in(name)]  # Such as mnist-test.
        if len(near) > 1:
            raise InputError(
                f"{root}: no split is called {kind}, and it could be {' or '.join(near)}; pass a "
                "folder with the files of one"
            )
        if near:
            return near
    return []


def are_hub_shards(paths: Sequence[Path]) -> bool:
    """Whether all are named like test-00001-of-00004."""
    return all(_COUNTED.fullmatch(path.stem) for path in paths)


def check_whole(root: Path, paths: Sequence[Path]) -> None:
    """Refuse a split that lacks a shard, or that mixes the shards of two data sets."""
    folders = sorted({x.parent for x in paths})
    if len(folders) > 1:
        raise InputError(f"{root}: there are several data sets; pass {folders[0]} or another")
    stems = [path.stem for path in paths]
    counted = list(filter(None, map(_COUNTED.fullmatch, stems)))
    shards = counted or list(filter(None, map(_NUMBERED.fullmatch, stems)))
    numbers, totals = {int(x["number"]) for x in shards}, {int(x["total"]) for x in counted}
    if counted and (len(totals) > 1 or len(numbers) < len(paths)):
        raise InputError(
            f"{folders[0]}: {paths[0].name} and the files beside it are of different versions of "
            "one split; keep one version"
        )
    if counted:
        expected = totals.pop()
    # Expect no gaps only among small numbers. Large ones may be dates, and round ones row offsets.
    elif len(shards) > 1 and max(numbers) < 1000 and math.gcd(*numbers) < 10:
        expected = max(numbers) + 1 if 0 in numbers else max(numbers)
    else:
        return
    if len(numbers) < expected:
        raise InputError(
            f"{folders[0]}: only {len(numbers)} of the {expected} shards that go with "
            f"{paths[0].name} are there; download the others, or pass one .parquet file"
        )


def describe_lone_shard(path: Path) -> list[str]:
    """A warning if the file is only one shard of its split, and otherwise an empty list."""
    shard = _COUNTED.fullmatch(path.stem)
    if not shard or int(shard["total"]) < 2:
        return []
    return [
        f"{path.name} is one of {int(shard['total'])} shards, and the others were left out. Pass "
        "their folder to read all."
    ]
