"""Lets a flag that takes a list be repeated. The parser alone would keep only the last."""

import dataclasses
import typing
from collections.abc import Callable, Sequence


def _list_flags(command: Callable[..., object]) -> set[str]:
    """The names of the flags that take a list of words, in a command or in a group of flags."""
    names = set()
    for name, kind in typing.get_type_hints(command).items():
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            names |= _list_flags(kind)
        elif kind in (tuple[str, ...], tuple[str, ...] | None):
            names.add(name)
    return names


def join_repeated_lists(command: Callable[..., None], arguments: Sequence[str]) -> list[str]:
    """Gather each list's values: `--set a=1 --seed 0 --set b=2` gives `--seed 0 --set a=1 b=2`."""
    names = _list_flags(command)
    lists: dict[str, list[str]] = {}
    others: list[str] = []
    target = others
    for word in arguments:
        flag, equals, value = word.partition("=")
        name = flag[2:].replace("-", "_")
        if word.startswith("--") and name in names:
            target = lists.setdefault(name, [flag])
            if equals:
                target.append(value)
            continue
        is_negative_number = word[1:].lstrip(".")[:1].isdigit()
        if word.startswith("-") and not is_negative_number:
            target = others
        target.append(word)
    return others + [word for words in lists.values() for word in words]
