"""Matches each class of the data to one of a model's outputs, and renumbers the labels to suit.

A wrong match would silently give wrong accuracies, so an ambiguous one is refused. `match_classes`
is the way in.
"""

import csv
import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.dataset import Dataset, Split
from jaxdef.data.listing import describe_imageless
from jaxdef.data.safe_reading import MAX_CLASSES, naming
from jaxdef.data.text import as_seen, composed, read_text

WORDNET_ID = re.compile(r"(?<![a-z0-9])n[0-9]{8}(?![0-9])")
Classes = str | os.PathLike[str] | Sequence[str]
_HEADINGS = "class", "classes", "class name", "class names", "label", "labels", "name", "names"
_REMEDY = "rename it, or pass --classes FILE with one name a line, in the order of the outputs"


@functools.cache
def imagenet_classes() -> tuple[str, ...]:
    """ILSVRC-2012's WordNet ids, each with its words."""
    return tuple(Path(__file__).with_name("imagenet.txt").read_text(encoding="utf-8").splitlines())


def _unquoted(line: str) -> str:
    """Remove the quotes that a spreadsheet puts around a name that has a comma."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', line)
    return quoted[1].replace('""', '"') if quoted else line


def read_class_file(path: Path) -> tuple[str, ...]:
    """Read one class name a line, skipping blank lines, comments and a heading."""
    with naming(path, csv.Error):
        lines = (line.strip().rstrip(",;\t") for line in read_text(path).splitlines())
        names = [as_seen(_unquoted(line)).strip() for line in lines]
        names = [x for x in names if x and not x.startswith(("# ", "sep="))]
        if names and _simplified(names[0]) in _HEADINGS:
            names = names[1:]
        if not 2 <= len(names) <= MAX_CLASSES:
            raise InputError(
                f"it has {len(names)} names; write from 2 to {MAX_CLASSES:,}, one a line"
            )
        return tuple(names)


def _simplified(name: str) -> str:
    """A name without letter case, separators or leading zeros, for a lenient comparison."""
    plain = " ".join(re.sub(r"[_/:-]", " ", as_seen(name).casefold()).split())
    return str(int(plain)) if re.fullmatch(r"[0-9]{1,9}", plain) else plain


class _Keys(NamedTuple):
    """The strings by which a class's name is looked up, from the most reliable to the least."""

    exact: list[str]
    wordnet_ids: list[str]
    words: list[str]
    first_synonym: list[str]
    """Case still counts here: in ImageNet a Cardigan is a dog, and a cardigan a garment."""
    simplified_words: list[str]
    simplified_first_synonym: list[str]
    simplified_synonyms: list[str]


def _keys(name: str) -> _Keys:
    """A name may hold a WordNet id, and list synonyms between commas, as ImageNet's do."""
    words = WORDNET_ID.sub("", name).strip(" _-:\t") or name
    synonyms = [x.strip() for x in words.split(",")]
    return _Keys(
        exact=[composed(name)],
        wordnet_ids=WORDNET_ID.findall(name),
        words=[words],
        first_synonym=[synonyms[0]],
        simplified_words=[_simplified(words)],
        simplified_first_synonym=[_simplified(synonyms[0])],
        simplified_synonyms=[_simplified(x) for x in synonyms],
    )


def _share_a_synonym(first: str, second: str) -> bool:
    return not set(_keys(first).simplified_synonyms).isdisjoint(_keys(second).simplified_synonyms)


def _with_wordnet_ids(names: Sequence[str]) -> Sequence[str]:
    """Prefix each name with its WordNet id, if the list is ImageNet's classes by words alone.

    Wordings vary, so the list counts as ImageNet's if most names agree with the official ones. A
    background class may come first. Any other list is returned as it is.
    """
    if len(names) not in (1000, 1001) or any(map(WORDNET_ID.search, names)):
        return names
    pairs = list(zip(names[-1000:], imagenet_classes(), strict=True))
    agreeing = sum(_share_a_synonym(name, official) for name, official in pairs)
    if agreeing <= 700:
        return names
    return [*names[:-1000], *(f"{official.split()[0]} {name}" for name, official in pairs)]


def _matching_outputs(names: Sequence[str], outputs: Sequence[str]) -> list[list[int]]:
    """For each name, the numbers of the outputs that match its most reliable key."""
    # For each field of `_Keys`, a table from a key to the outputs that have it.
    tables: list[dict[str, list[int]]] = [{} for _ in _Keys._fields]
    for number, (output, full) in enumerate(zip(outputs, _with_wordnet_ids(outputs), strict=True)):
        output_keys = _keys(full)._replace(exact=[composed(output)])
        for table, keys in zip(tables, output_keys, strict=True):
            for key in set(keys):
                table.setdefault(key, []).append(number)

    def find(name: str) -> list[int]:
        # Only the name's first synonym is tried, against all of the outputs' synonyms.
        own = _keys(name)
        own = own._replace(simplified_synonyms=own.simplified_first_synonym)
        for table, keys in zip(tables, own, strict=True):
            found = [number for key in keys for number in table.get(key, ())]
            if found:
                return found
        return []

    found = [find(name) for name in names]
    with_ids = _with_wordnet_ids(names)
    if with_ids is not names:
        # The data list ImageNet's classes in its order, which tells apart two that share a name,
        # such as the bird and the machine called crane.
        for number, official in enumerate(imagenet_classes(), len(names) - 1000):
            if not found[number] or _share_a_synonym(names[number], official):
                found[number] = find(with_ids[number])
    return found


def _renumbered(data: Dataset, outputs: Sequence[int | str], names: Sequence[str]) -> Dataset:
    """Relabel class i as `outputs[i]`, and call the classes `names`.

    A class that has no output has the reason in its place, as text. That is an error only if some
    image has the class.
    """

    def relabel(split: Split) -> Split:
        for used in np.unique(split.labels):
            if isinstance(outputs[used], str):
                raise InputError(f"{data.name}: class {data.class_names[used]!r} {outputs[used]}")
        table = np.array([x if isinstance(x, int) else -1 for x in outputs], np.int32)
        return dataclasses.replace(split, labels=table[split.labels])

    return dataclasses.replace(data._mapped(relabel), class_names=tuple(names), _by_name=False)


def _as_number(name: str, count: int) -> int | str:
    """The output that a numeric name stands for, or the reason why there is none."""
    if not re.fullmatch(r"[0-9]{1,9}", name):
        return f"is not a number; {_REMEDY}"
    return int(name) if int(name) < count else f"is past the last class, {count - 1}; count from 0"


def _by_number(data: Dataset, names: Sequence[str] = ()) -> Dataset:
    """Take each class's name as its output number. `names` are those of the outputs, if known."""
    own = data.class_names if data._by_name else map(str, range(data.num_classes))
    outputs = [_as_number(name, len(names) or MAX_CLASSES) for name in own]
    count = 1 + max((x for x in outputs if isinstance(x, int)), default=0)
    return _renumbered(data, outputs, names or [*map(str, range(count))])


def _by_names(data: Dataset, names: Sequence[str], from_user: bool) -> Dataset:
    """Match the data's classes to the outputs' `names`.

    Names that come `from_user` must match. A model's own may be placeholders or in other words, so
    if none matches, the data are left as they are.
    """
    found = _matching_outputs(data.class_names, names)
    numbered = all(re.fullmatch(r"[0-9]+", name) for name in data.class_names)
    if not data._by_name:  # A class file may still list the numbers, as for labels from 1.
        listed = from_user and numbered and all(x.isdigit() for x in names)
        if not listed:
            return _by_number(data, names)
    elif numbered and not (all(found) or (from_user and any(found))):
        return _by_number(data, names)
    # If the counts agree and no match contradicts the data's order, keep that order. This also
    # places the classes that the model calls by other words.
    in_place = all(not x or place in x for place, x in enumerate(found))
    if len(found) == len(names) and in_place and any(found) and (all(found) or not from_user):
        return _renumbered(data, range(len(names)), names)
    if not from_user and not any(found):
        return data

    def output(candidates: list[int]) -> int | str:
        if len(candidates) > 1:
            return f"could be output {candidates[0]} or {candidates[1]}; {_REMEDY}"
        return candidates[0] if candidates else f"is none of the {len(names)} known; {_REMEDY}"

    return _renumbered(data, [output(x) for x in found], names)


def _count_imageless_folders(data: Dataset) -> Dataset:
    """Make a class of every folder, even one that holds only notes or unreadable files."""
    places = {name: place for place, name in enumerate(data._folders)}
    outdated = {describe_imageless(name) for name in data._folders}
    notes = tuple(note for note in data._warnings if note not in outdated)
    data = _renumbered(data, [places[name] for name in data.class_names], data._folders)
    return dataclasses.replace(data, _by_name=True, _warnings=notes, _empty_classes=())


def _resolve_empty_folders(data: Dataset, outputs: int | None) -> Dataset:
    """Decide whether a folder without images is a class, from the model's number of outputs."""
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


def _are_default_names(known: Sequence[str], data: Dataset) -> bool:
    """Whether a model's class names are only transformers' defaults: LABEL_0, LABEL_1 and so on."""
    if not data._by_name or any(name != f"LABEL_{i}" for i, name in enumerate(known)):
        return False
    # Numbered folders that cover only some of the outputs must be matched by their numbers.
    are_some_numbers = data.num_classes != len(known) and all(map(str.isdigit, data.class_names))
    return not are_some_numbers and not all(_matching_outputs(data.class_names, known))


def match_classes(
    data: Dataset, classes: Classes | None, known: Sequence[str] = (), outputs: int | None = None
) -> Dataset:
    """Return the data with its labels as a model's output numbers.

    Without `classes`, a class's number is its place among `known`, if the names match; or among
    ImageNet's classes, if they are WordNet ids; or else its place in the data. Names match in any
    letter case, with `_`, `-` or `/` for a space, and by any of their synonyms.

    Args:
        data: as it was read.
        classes: the user's `--classes`: a list or a file of the outputs' names, `numeric` or
            `imagenet`.
        known: the class names that came with the model, if any.
        outputs: the model's number of outputs, if it is known.
    """
    if classes is None:
        data = _resolve_empty_folders(data, outputs)
        known = () if _are_default_names(known, data) else known
    if classes is None and not known and all(map(WORDNET_ID.fullmatch, data.class_names)):
        ids = {name.split()[0] for name in imagenet_classes()}
        classes = "imagenet" if outputs in (1000, 1001) and ids >= {*data.class_names} else None
    if classes is None and not known and {*data.class_names} <= {*imagenet_classes()}:
        classes = "imagenet"
    if classes is None:
        # Leave labels that exceed the model's classes, so that a later check can name both counts.
        fits = data._by_name or data.num_classes <= len(known)
        return _by_names(data, known, from_user=False) if known and fits else data
    if classes == "numeric":
        return _by_number(data, known)
    if classes == "imagenet":
        names = imagenet_classes()
        if outputs == 1001 and data._by_name:
            names = ("background", *names)
    elif isinstance(classes, str | os.PathLike):
        names = read_class_file(Path(classes).expanduser())
    else:
        names = tuple(map(str, classes))
    if outputs is not None and len(names) != outputs:
        raise InputError(
            f"--classes has {len(names)} names and the model has {outputs} outputs; list every "
            "output, in order, with no header"
        )
    return _by_names(data, names, from_user=True)
