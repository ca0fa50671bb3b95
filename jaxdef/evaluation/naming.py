"""The attacks, models and threats that a user lists, each under a name of its own."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdef import attacks as built_in
from jaxdef.adapters.source import names_a_function, open_attack
from jaxdef.core.attack import Attack
from jaxdef.core.errors import InputError
from jaxdef.core.threats import Threat, hyphenated
from jaxdef.report.text import radius_text
from jaxdef.search.arguments import check_one_radius
from jaxdef.storage.runs.rows import subject_name
from jaxdef.storage.runs.settings import recorded

# Rows and the columns of predictions.csv have these names already.
_TAKEN = "all", "none", "subject", "threat", "index", "file", "label", "clean", "target"


class Entry(NamedTuple):
    name: str | None
    """If the user gave one."""
    item: Any


def entries(given: Any, kind: str, required: bool = True) -> list[Entry]:
    """From one item, a sequence, or a mapping of names to items."""
    if isinstance(given, Mapping):
        if odd := [x for x in given if not isinstance(x, str) or not re.search(r"[^\W_]", x)]:
            raise InputError(f"the {kind} are named by {odd[0]!r}; map names to {kind}")
        found = [Entry(*x) for x in given.items()]
    elif isinstance(given, str) or callable(given) or not isinstance(given, Iterable):
        found = [Entry(None, given)]  # A torch.nn.Sequential is one model, though it iterates.
    else:
        found = [Entry(None, x) for x in given]
    if required and not found:
        raise InputError(f"there are no {kind}; pass at least one")
    return [
        x._replace(item=os.fspath(x.item)) if isinstance(x.item, os.PathLike) else x for x in found
    ]


def without_repeats(listed: Sequence[Entry]) -> list[Entry]:
    return [
        *{(x.name, x.item if isinstance(x.item, str) else id(x.item)): x for x in listed}.values()
    ]


def folder_name(text: str) -> str:
    """As `subject_name`, but a decimal point stays."""
    return ".".join(map(subject_name, re.split(r"(?<=\d)\.(?=\d)", text)))


def _differences(items: Sequence[Any]) -> list[str]:
    """For each, its values of the plain settings in which they differ."""
    settings = [x if isinstance(x := recorded(item), dict) else {} for item in items]
    keys = [
        x
        for x in settings[0]
        if all(isinstance(y.get(x, ()), str | int | float | None) for y in settings)
    ]
    keys = [x for x in keys if len({y[x] for y in settings}) > 1]

    def text(value: Any) -> str:
        return radius_text(value) if isinstance(value, float) else str(value)

    return [" ".join(f"{key}={text(x[key])}" for key in keys) for x in settings]


def told_apart(
    listed: Sequence[Entry],
    defaults: Sequence[str],
    kind: str,
    on_disk: Callable[[str], str] = subject_name,
    differences: Callable[[Sequence[Any]], list[str]] = _differences,
) -> list[str]:
    """The user's names, or else the defaults, with what differs or a number where they collide."""
    names = [x.name or default for x, default in zip(listed, defaults, strict=True)]
    for name in dict.fromkeys(map(on_disk, names)):
        places = [i for i, x in enumerate(names) if on_disk(x) == name and not listed[i].name]
        if len(places) > 1:
            marks = differences([listed[i].item for i in places])
            if len({*map(on_disk, marks)}) < len(marks):
                marks = [str(number + 1) for number in range(len(marks))]
            for place, mark in zip(places, marks, strict=True):
                names[place] = f"{names[place]} {mark}".strip()
    for name, count in Counter(map(on_disk, names)).items():
        if count > 1:
            raise InputError(f"two {kind} would both be saved as {name}; rename one")
    return names


def known_attacks() -> dict[str, type[Attack]]:
    classes = (getattr(built_in, name) for name in built_in.__all__)
    return {x._saved_name: x for x in classes if x is not built_in.Cascade}  # It has no default.


def _open(given: Any) -> tuple[str, Attack]:
    if isinstance(given, Attack):
        return given._saved_name or hyphenated(type(given)), given
    if not isinstance(given, str):
        kind = (
            f"the class {given.__name__}"
            if isinstance(given, type)
            else f"a {type(given).__name__}"
        )
        raise InputError(f"the attack is {kind}; pass a name, or an instance such as attacks.PGD()")
    if names_a_function(given):
        return open_attack(given)
    if given not in (known := known_attacks()):
        raise InputError(
            f"no attack is named {given!r}; pass file.py:function, or choose from "
            + ", ".join(sorted(known))
        )
    return given, known[given]()


def _is_from_file(given: Any) -> bool:
    return isinstance(given, str) and names_a_function(given)


def choose_attacks(given: Any) -> dict[str, Attack]:
    """The attacks by name."""
    listed = without_repeats(entries(given, "attacks"))
    defaults, attacks = zip(*(_open(x.item) for x in listed), strict=True)
    # `--set` needs a file's attack under the name that the user expects, or not at all.
    opened = [
        Entry(x.name or (default if _is_from_file(x.item) else None), attack)
        for x, default, attack in zip(listed, defaults, attacks, strict=True)
    ]
    names = [*map(subject_name, told_apart(opened, defaults, "attacks"))]
    if taken := [x for x in names if x in _TAKEN]:
        raise InputError(f"the tables need the name {taken[0]!r} themselves; rename that attack")
    return dict(zip(names, attacks, strict=True))


def choose_threats(given: Any) -> dict[str, Threat]:
    listed = entries(given, "threats")
    for entry in listed:
        check_one_radius(entry.item)
    # A norm ball has no setting but its radius, so two of one name and radius are the same.
    listed = [
        *{
            (x.name, repr(x.item) if x.item._is_norm_ball and x.item._saved_name else id(x.item)): x
            for x in listed
        }.values()
    ]
    defaults = [f"{x.item.name} {radius_text(float(x.item.eps))}" for x in listed]
    names = told_apart(listed, defaults, "threats", folder_name)
    return {name: x.item for name, x in zip(names, listed, strict=True)}
