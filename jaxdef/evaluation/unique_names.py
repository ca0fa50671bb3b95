"""Reads a user's list of attacks, models or threats, and gives each item a name of its own.

Rows and tables keep a name's spelling. Files get a form of it that is safe on any file system.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdef.adapters.conversion import is_model_with_weights
from jaxdef.core.errors import InputError
from jaxdef.core.output.text import printable
from jaxdef.loading.naming import split_name
from jaxdef.report.text import radius_text
from jaxdef.storage.runs.rows import subject_name
from jaxdef.storage.runs.settings import recorded


class Entry(NamedTuple):
    """One item of a user's list."""

    name: str | None
    """The user's name for it, from a mapping or from `NAME=SPEC`."""
    item: Any


def _checked(name: Any, kind: str) -> str:
    if not isinstance(name, str) or not re.search(r"[^\W_]", name):
        raise InputError(f"the {kind} are named by {name!r}; a name needs a letter or a digit")
    return name


def _listed(item: Any, kind: str) -> Entry:
    name, item = split_name(item) if isinstance(item, str) else (None, item)
    return Entry(None if name is None else _checked(name, kind), item)


def entries(given: Any, kind: str, required: bool = True) -> list[Entry]:
    """Read one item, a sequence, or a mapping from names to items. `kind` is for the errors."""
    if isinstance(given, Mapping):
        found = [Entry(_checked(name, kind), item) for name, item in given.items()]
    elif isinstance(given, str) or callable(given) or not isinstance(given, Iterable):
        found = [_listed(given, kind)]  # A torch.nn.Sequential is one model, though it iterates.
    elif is_model_with_weights(given):
        found = [Entry(None, given)]
    else:
        found = [_listed(item, kind) for item in given]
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


def file_names(names: Iterable[str]) -> dict[str, str]:
    """Each name's form on disk. A short digest tells apart names such as `Ours` and `Ours+`."""
    plain = {name: subject_name(name) for name in names}
    uses = Counter(plain.values())
    return {
        name: stem
        if uses[stem] == 1 or name == stem
        else f"{stem}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
        for name, stem in plain.items()
    }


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


def refuse_repeats(names: Iterable[str], kind: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"two {kind} would both be saved as {name}; rename one")


def unique_names(
    listed: Sequence[Entry],
    defaults: Sequence[str],
    kind: str,
    form: Callable[[str], str] = subject_name,
    differences: Callable[[Sequence[Any]], list[str]] = _differing_settings,
) -> list[str]:
    """A name for each entry: the user's, or else its default.

    Defaults that would have the same `form` get a suffix: what `differences` says of their items,
    or else a number. It is an error if two names are still the same.
    """
    names = [entry.name or default for entry, default in zip(listed, defaults, strict=True)]
    for name in dict.fromkeys(map(form, names)):
        clashing = [i for i, x in enumerate(names) if form(x) == name and not listed[i].name]
        if len(clashing) > 1:
            suffixes = differences([listed[i].item for i in clashing])
            if len(set(map(subject_name, suffixes))) < len(suffixes):
                suffixes = [str(number + 1) for number in range(len(suffixes))]
            for i, suffix in zip(clashing, suffixes, strict=True):
                names[i] = f"{names[i]} {suffix}".strip()
    names = [printable(name).strip() or "model" for name in names]
    refuse_repeats(names, kind)
    return names
