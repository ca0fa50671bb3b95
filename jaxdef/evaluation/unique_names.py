"""Reads a user's list of attacks, models or threats, and gives each item a name of its own.

The names label rows and files, so they must differ even once they are made fit for a file system.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdef.core.errors import InputError
from jaxdef.report.text import radius_text
from jaxdef.storage.runs.rows import subject_name
from jaxdef.storage.runs.settings import recorded


class Entry(NamedTuple):
    """One item of a user's list."""

    name: str | None
    """The user's name for it, if the list was a mapping."""
    item: Any


def entries(given: Any, kind: str, required: bool = True) -> list[Entry]:
    """Read one item, a sequence, or a mapping from names to items. `kind` is for the errors."""
    if isinstance(given, Mapping):
        for name in given:
            if not isinstance(name, str) or not re.search(r"[^\W_]", name):  # A letter or digit.
                raise InputError(f"the {kind} are named by {name!r}; map names to {kind}")
        found = [Entry(name, item) for name, item in given.items()]
    elif isinstance(given, str) or callable(given) or not isinstance(given, Iterable):
        found = [Entry(None, given)]  # A torch.nn.Sequential is one model, though it iterates.
    else:
        found = [Entry(None, item) for item in given]
    if required and not found:
        raise InputError(f"there are no {kind}; pass at least one")
    return [
        x._replace(item=os.fspath(x.item)) if isinstance(x.item, os.PathLike) else x for x in found
    ]


def _text_or_id(item: Any) -> object:
    return item if isinstance(item, str) else id(item)


def without_repeats(
    listed: Sequence[Entry], key: Callable[[Any], object] = _text_or_id
) -> list[Entry]:
    """Keep one of each set of entries that have the same name, and items with the same `key`."""
    return list({(entry.name, key(entry.item)): entry for entry in listed}.values())


def folder_name(text: str) -> str:
    """As `subject_name`, which makes a name fit for a file, but a decimal point stays."""
    return ".".join(map(subject_name, re.split(r"(?<=\d)\.(?=\d)", text)))


def _differing_settings(items: Sequence[Any]) -> list[str]:
    """For each item, its values of the plain settings in which the items differ: `steps=10`."""
    settings = [x if isinstance(x, dict) else {} for x in map(recorded, items)]

    def differs(key: str) -> bool:
        values = [own.get(key, ()) for own in settings]
        return all(isinstance(x, str | int | float | None) for x in values) and len(set(values)) > 1

    def text(value: Any) -> str:
        return radius_text(value) if isinstance(value, float) else str(value)

    keys = [key for key in settings[0] if differs(key)]
    return [" ".join(f"{key}={text(own[key])}" for key in keys) for own in settings]


def unique_names(
    listed: Sequence[Entry],
    defaults: Sequence[str],
    kind: str,
    on_disk: Callable[[str], str] = subject_name,
    differences: Callable[[Sequence[Any]], list[str]] = _differing_settings,
) -> list[str]:
    """A name for each entry: the user's, or else its default.

    Defaults that would be the same `on_disk` get a suffix: what `differences` says of their items,
    or else a number. It is an error if two names are still the same.
    """
    names = [entry.name or default for entry, default in zip(listed, defaults, strict=True)]
    for name in dict.fromkeys(map(on_disk, names)):
        clashing = [i for i, x in enumerate(names) if on_disk(x) == name and not listed[i].name]
        if len(clashing) > 1:
            suffixes = differences([listed[i].item for i in clashing])
            if len(set(map(on_disk, suffixes))) < len(suffixes):
                suffixes = [str(number + 1) for number in range(len(suffixes))]
            for i, suffix in zip(clashing, suffixes, strict=True):
                names[i] = f"{names[i]} {suffix}".strip()
    for name, count in Counter(map(on_disk, names)).items():
        if count > 1:
            raise InputError(f"two {kind} would both be saved as {name}; rename one")
    return names
