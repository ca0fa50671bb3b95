"""Which of a model's outputs each class of the data is."""

import csv
import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.dataset import Dataset, Split
from jaxdef.data.guards import MAX_CLASSES, naming
from jaxdef.data.listing import describe_imageless
from jaxdef.data.text import as_seen, composed, read_text

WORDNET_ID = re.compile(r"(?<![a-z0-9])n[0-9]{8}(?![0-9])")
Classes = str | os.PathLike[str] | Sequence[str]
_HEADINGS = "class", "classes", "class name", "class names", "label", "labels", "name", "names"
_REMEDY = "rename it, or pass --classes FILE with one name a line, in the order of the outputs"


@functools.cache
def imagenet_classes() -> tuple[str, ...]:
    """ILSVRC-2012's WordNet ids, each with its words."""
    return tuple(Path(__file__).with_name("imagenet.txt").read_text(encoding="utf-8").splitlines())


def read_class_file(path: Path) -> tuple[str, ...]:
    with naming(path, csv.Error):
        lines = (line.strip().rstrip(",;\t") for line in read_text(path).splitlines())
        # A spreadsheet quotes a name that has a comma.
        quoted = re.compile(r'"((?:[^"]|"")*)"')
        names = [x[1].replace('""', '"') if (x := quoted.fullmatch(y)) else y for y in lines]
        names = [as_seen(x).strip() for x in names]
        names = [x for x in names if x and not x.startswith(("# ", "sep="))]
        names = names[1:] if names and _loose(names[0]) in _HEADINGS else names
        if not 2 <= len(names) <= MAX_CLASSES:
            raise InputError(
                f"it has {len(names)} names; write from 2 to {MAX_CLASSES:,}, one a line"
            )
        return tuple(names)


def _loose(name: str) -> str:
    plain = " ".join(re.sub(r"[_/:-]", " ", as_seen(name).casefold()).split())
    return str(int(plain)) if re.fullmatch(r"[0-9]{1,9}", plain) else plain


def _keys(name: str) -> Iterator[list[str]]:
    """Ways to recognise a class, from the surest. Names may list synonyms, as ImageNet's do."""
    words = WORDNET_ID.sub("", name).strip(" _-:\t") or name
    synonyms = [x.strip() for x in words.split(",")]
    yield [composed(name)]
    yield WORDNET_ID.findall(name)
    yield [words]
    yield [synonyms[0]]  # With its capital, a Cardigan is a dog.
    yield [_loose(words)]
    yield [_loose(synonyms[0])]
    yield [*map(_loose, synonyms)]


def _share_a_synonym(first: str, second: str) -> bool:
    return not {*[*_keys(first)][-1]}.isdisjoint([*_keys(second)][-1])


def _with_wordnet_ids(names: Sequence[str]) -> Sequence[str]:
    """Models and class files often give ImageNet's classes by their words alone."""
    if len(names) not in (1000, 1001) or any(map(WORDNET_ID.search, names)):
        return names
    pairs = list(zip(names[-1000:], imagenet_classes(), strict=True))
    agreeing = sum(_share_a_synonym(a, b) for a, b in pairs)
    return [*names[:-1000], *(f"{b.split()[0]} {a}" for a, b in pairs)] if agreeing > 700 else names


def _candidates(names: Sequence[str], outputs: Sequence[str]) -> list[list[int]]:
    """For each name, the outputs that the surest way of recognising it finds."""
    tables: list[dict[str, list[int]]] = [{} for _ in _keys("")]
    for number, (output, full) in enumerate(zip(outputs, _with_wordnet_ids(outputs), strict=True)):
        for table, keys in zip(tables, [[composed(output)], *[*_keys(full)][1:]], strict=True):
            for key in set(keys):
                table.setdefault(key, []).append(number)

    def find(name: str) -> list[int]:
        *sure, synonyms = _keys(name)
        for table, keys in zip(tables, [*sure, synonyms[:1]], strict=True):
            if found := [number for key in keys for number in table.get(key, ())]:
                return found
        return []

    found = [find(name) for name in names]
    if (placed := _with_wordnet_ids(names)) is not names:
        # The data list ImageNet's classes in its order, which tells apart two that share a name,
        # such as the bird and the machine called crane.
        for number, official in enumerate(imagenet_classes(), len(names) - 1000):
            if not found[number] or _share_a_synonym(names[number], official):
                found[number] = find(placed[number])
    return found


def _renumbered(data: Dataset, outputs: Sequence[int | str], names: Sequence[str]) -> Dataset:
    """An output that is text says why its class has none, which matters only if it is used."""

    def relabel(split: Split) -> Split:
        for used in np.unique(split.labels):
            if isinstance(outputs[used], str):
                raise InputError(f"{data.name}: class {data.class_names[used]!r} {outputs[used]}")
        table = np.array([x if isinstance(x, int) else -1 for x in outputs], np.int32)
        return dataclasses.replace(split, labels=table[split.labels])

    return dataclasses.replace(data._mapped(relabel), class_names=tuple(names), _by_name=False)


def _as_number(name: str, count: int) -> int | str:
    if not re.fullmatch(r"[0-9]{1,9}", name):
        return f"is not a number; {_REMEDY}"
    return int(name) if int(name) < count else f"is past the last class, {count - 1}; count from 0"


def _by_number(data: Dataset, names: Sequence[str] = ()) -> Dataset:
    own = data.class_names if data._by_name else map(str, range(data.num_classes))
    outputs = [_as_number(name, len(names) or MAX_CLASSES) for name in own]
    count = 1 + max((x for x in outputs if isinstance(x, int)), default=0)
    return _renumbered(data, outputs, names or [*map(str, range(count))])


def _to_outputs(data: Dataset, names: Sequence[str], given: bool) -> Dataset:
    """`given` names are the user's word. A model's own may be placeholders, or in other words."""
    found = _candidates(data.class_names, names)
    numbered = all(re.fullmatch(r"[0-9]+", name) for name in data.class_names)
    if not data._by_name:  # A class file may still list the numbers, as for labels from 1.
        listed = given and numbered and all(x.isdigit() for x in names)
        if not listed:
            return _by_number(data, names)
    elif numbered and not (all(found) or (given and any(found))):
        return _by_number(data, names)
    in_place = all(not x or place in x for place, x in enumerate(found))
    if len(found) == len(names) and in_place and any(found) and (all(found) or not given):
        return _renumbered(data, range(len(names)), names)
    if not given and not any(found):
        return data

    def output(candidates: list[int]) -> int | str:
        if len(candidates) > 1:
            return f"could be output {candidates[0]} or {candidates[1]}; {_REMEDY}"
        return candidates[0] if candidates else f"is none of the {len(names)} known; {_REMEDY}"

    return _renumbered(data, [output(x) for x in found], names)


def _count_imageless_folders(data: Dataset) -> Dataset:
    """Make a class of each folder, even one that holds only a note or files that cannot be read."""
    places = {name: place for place, name in enumerate(data._folders)}
    outdated = {describe_imageless(name) for name in data._folders}
    notes = tuple(note for note in data._warnings if note not in outdated)
    data = _renumbered(data, [places[name] for name in data.class_names], data._folders)
    return dataclasses.replace(data, _by_name=True, _warnings=notes, _empty_classes=())


def _settle_empty_folders(data: Dataset, outputs: int | None) -> Dataset:
    """Whether a folder without images keeps its number, by how many outputs the model has."""
    if data.num_classes < len(data._folders) == outputs:
        return _count_imageless_folders(data)
    empty = data._empty_classes
    names = [name for name in data.class_names if name not in empty]
    if not empty or outputs == data.num_classes:
        return data
    if outputs == len(names):
        places = {name: place for place, name in enumerate(names)}
        data = _renumbered(data, [places.get(x, "has no images") for x in data.class_names], names)
        note = (
            f"The folder {empty[0]} is empty and the model has no output for it, so it is no class."
        )
    else:
        note = (
            f"The folder {empty[0]} is empty, and still counts as a class. Remove it if it is none."
        )
    notes = (*data._warnings, note)
    return dataclasses.replace(data, _by_name=True, _warnings=notes, _empty_classes=())


def _tell_nothing(known: Sequence[str], data: Dataset) -> bool:
    """Whether a model's class names are only transformers' defaults: LABEL_0, LABEL_1 and so on."""
    if not data._by_name or any(name != f"LABEL_{i}" for i, name in enumerate(known)):
        return False
    # Numbered folders for only some of the outputs cannot be in the order of training.
    are_some_numbers = data.num_classes != len(known) and all(map(str.isdigit, data.class_names))
    return not are_some_numbers and not all(_candidates(data.class_names, known))


def match_classes(
    data: Dataset, classes: Classes | None, known: Sequence[str] = (), outputs: int | None = None
) -> Dataset:
    """Number the labels as `classes` says, or else by the `known` names of a model's `outputs`."""
    if classes is None:
        data = _settle_empty_folders(data, outputs)
        known = () if _tell_nothing(known, data) else known
    if classes is None and not known and all(map(WORDNET_ID.fullmatch, data.class_names)):
        ids = {name.split()[0] for name in imagenet_classes()}
        classes = "imagenet" if outputs in (1000, 1001) and ids >= {*data.class_names} else None
    if classes is None and not known and {*data.class_names} <= {*imagenet_classes()}:
        classes = "imagenet"
    if classes is None:
        # Labels past the model's classes get the message that names both counts.
        fits = data._by_name or data.num_classes <= len(known)
        return _to_outputs(data, known, given=False) if known and fits else data
    if classes == "numeric":
        return _by_number(data, known)
    if classes == "imagenet":
        names = ("background",) * (outputs == 1001 and data._by_name) + imagenet_classes()
    elif isinstance(classes, str | os.PathLike):
        names = read_class_file(Path(classes).expanduser())
    else:
        names = tuple(map(str, classes))
    if outputs is not None and len(names) != outputs:
        raise InputError(
            f"--classes has {len(names)} names and the model has {outputs} outputs; list every "
            "output, in order, with no header"
        )
    return _to_outputs(data, names, given=True)
