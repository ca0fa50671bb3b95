"""Checks that both studies' presets share, so that a bad setting fails at once and not hours in."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jaxdef.core.errors import InputError
from jaxdef.models.network import Blueprint


def check_names(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    """Refuse any of `names` that is not `known`, listing those that are."""
    if unknown := [name for name in names if name not in known]:
        raise InputError(
            f"the study has no {kind} named {unknown[0]!r}; choose from {', '.join(known)}"
        )


def changed(preset: Any, changes: Mapping[str, Any]) -> Any:
    """A copy of the preset with some fields changed. An unknown field is refused."""
    check_names("setting", changes, vars(preset))
    return dataclasses.replace(preset, **changes)


def check_preset(preset: Any, signed: Collection[str] = ()) -> None:
    """Check that architectures exist and that counts are positive.

    Only the fields named in `signed` may be negative.
    """
    kinds = {field.name: field.type for field in dataclasses.fields(preset)}
    for name, value in vars(preset).items():
        if name.endswith("arch") and value is not None:
            Blueprint(value, (), 2)  # Refuses an unknown architecture.
        elif kinds[name] is not float and type(value) is int and value < 1:
            raise InputError(f"the preset's {name} is {value}; it must be at least 1")
        elif isinstance(value, int | float) and value < 0 and name not in signed:
            raise InputError(f"the preset's {name} is {value}; it cannot be negative")
