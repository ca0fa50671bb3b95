"""A flag that takes a list may be repeated. The parser alone would keep only the last."""

import typing
from collections.abc import Callable, Sequence


def join_repeated_lists(command: Callable[..., None], arguments: Sequence[str]) -> list[str]:
    """`--set a=1 --seed 0 --set b=2` becomes `--seed 0 --set a=1 b=2`."""
    names = [x for x, kind in typing.get_type_hints(command).items() if kind == tuple[str, ...]]
    lists: dict[str, list[str]] = {}
    others = target = list[str]()
    for word in arguments:
        flag, equals, value = word.partition("=")
        if word.startswith("--") and (name := flag[2:].replace("-", "_")) in names:
            target = lists.setdefault(name, [flag])
            target += [value] if equals else []
            continue
        is_negative_number = word[1:].lstrip(".")[:1].isdigit()
        if word.startswith("-") and not is_negative_number:
            target = others
        target.append(word)
    return others + [word for words in lists.values() for word in words]
