"""Opens the attacks and threats that a user lists, under the names that their rows will get."""

from typing import Any

from jaxdef import attacks as built_in
from jaxdef.core.attack import Attack
from jaxdef.core.errors import InputError
from jaxdef.core.threats import Threat, hyphenated
from jaxdef.evaluation.unique_names import (
    Entry,
    entries,
    folder_name,
    refuse_repeats,
    unique_names,
    without_repeats,
)
from jaxdef.loading.specs import names_a_function, open_attack
from jaxdef.report.text import radius_text
from jaxdef.search.arguments import check_one_radius
from jaxdef.storage.runs.rows import subject_name

# No attack may have these names, which rows of results.csv and columns of predictions.csv have.
_RESERVED: tuple[str, ...] = "all", "none", "subject", "threat", "index", "file", "label"
_RESERVED += "uncompressed", "clean", "target"


def known_attacks() -> dict[str, type[Attack]]:
    """The built-in attacks by name, less `Cascade`, which cannot be made without arguments."""
    classes = (getattr(built_in, name) for name in built_in.__all__)
    return {x._saved_name: x for x in classes if x is not built_in.Cascade}


def _open_attack(given: Any) -> tuple[str, Attack]:
    """The default name and the attack, from an instance, a built-in's name or file.py:function."""
    if isinstance(given, Attack):
        return given._saved_name or hyphenated(type(given)), given
    if not isinstance(given, str):
        is_class = isinstance(given, type)
        kind = f"the class {given.__name__}" if is_class else f"a {type(given).__name__}"
        raise InputError(f"the attack is {kind}; pass a name, or an instance such as attacks.PGD()")
    if names_a_function(given):
        return open_attack(given)
    known = known_attacks()
    if given not in known:
        raise InputError(
            f"no attack is named {given!r}; pass file.py:function, or choose from "
            + ", ".join(sorted(known))
        )
    return given, known[given]()


def choose_attacks(given: Any) -> dict[str, Attack]:
    """The attacks by name, from one item, a sequence, or a mapping from names to items."""
    opened, defaults = [], []
    listed = without_repeats(entries(given, "attacks"))
    for name, item in listed:
        default, attack = _open_attack(item)
        # An attack from a file never gets a suffix, since `--set` must find it by its plain name.
        if name is None and isinstance(item, str) and names_a_function(item):
            name = subject_name(default)
        opened.append(Entry(name, attack))
        defaults.append(default)
    names = unique_names(opened, defaults, "attacks")
    names = [x if entry.name else subject_name(x) for x, entry in zip(names, listed, strict=True)]
    refuse_repeats(names, "attacks")
    for name in names:
        if name in _RESERVED:
            raise InputError(f"the tables need the name {name!r} themselves; rename that attack")
    return {name: entry.item for name, entry in zip(names, opened, strict=True)}


def _value_or_id(threat: Threat) -> object:
    """Built-in threats without a mask have only a radius, so they can be compared by value."""
    return repr(threat) if threat._is_built_in and threat._saved_name else id(threat)


def choose_threats(given: Any) -> dict[str, Threat]:
    """The threats by name, from one threat, a sequence, or a mapping from names to threats."""
    listed = entries(given, "threats")
    for entry in listed:
        check_one_radius(entry.item)
    listed = without_repeats(listed, _value_or_id)
    defaults = [f"{threat.name} {radius_text(float(threat.eps))}" for _, threat in listed]
    names = unique_names(listed, defaults, "threats", folder_name)
    refuse_repeats(map(folder_name, names), "threats")
    return {name: entry.item for name, entry in zip(names, listed, strict=True)}
