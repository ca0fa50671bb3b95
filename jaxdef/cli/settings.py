"""Reading numbers such as 8/255, and `--set NAME=VALUE`, from the command line."""

import dataclasses
import typing
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeVar

from jaxdef.core.errors import InputError

T = TypeVar("T")


def parse_number(text: str, name: str) -> float:
    """Read a decimal, a fraction or `inf`. `name` is the flag or setting, for the error."""
    try:
        above, slash, below = text.partition("/")
        if text.lower() == "inf":
            return float(text)
        return float(Fraction(above) / Fraction(below if slash else 1))
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{name} is {text!r}; write a number such as 0.031 or 8/255") from None


def _parse(text: str, kind: Any, name: str) -> Any:
    """Read the value of a field whose type annotation is `kind`."""
    kinds = typing.get_args(kind) or (kind,)
    if type(None) in kinds and text.lower() == "none":
        return None
    if bool in kinds:
        if text.lower() not in ("true", "false"):
            raise InputError(f"{name} is {text!r}; write true or false")
        return text.lower() == "true"
    if float in kinds:
        return parse_number(text, name)
    if int in kinds:
        number = parse_number(text, name)
        if not number.is_integer():
            raise InputError(f"{name} is {text!r}; write a whole number")
        return int(number)
    if name.endswith(".base"):  # An attack that another one wraps.
        from jaxdef.evaluation.attacks_and_threats import choose_attacks

        (attack,) = choose_attacks(text).values()
        return attack
    if dataclasses.is_dataclass(kind):
        raise InputError(f"{name} has settings of its own; write {name}.SETTING=VALUE")
    return text


def _assign(node: Any, path: list[str], text: str, name: str) -> Any:
    """A copy of `node`, a dict or a dataclass, in which the field at `path` is read from `text`."""
    first, *rest = path
    if isinstance(node, dict):
        known = list(node)
    else:
        known = [x.name for x in dataclasses.fields(node)] if dataclasses.is_dataclass(node) else []
    if first not in known:
        raise InputError(f"--set {name}: {first!r} is not one of: {', '.join(known) or 'nothing'}")
    if isinstance(node, dict):
        if not rest:
            raise InputError(f"--set {name}: write {name}.SETTING=VALUE")
        return node | {first: _assign(node[first], rest, text, name)}
    if rest:
        value = _assign(getattr(node, first), rest, text, name)
    else:
        value = _parse(text, typing.get_type_hints(type(node))[first], name)
    return dataclasses.replace(node, **{first: value})


def override(settings: T, assignments: Sequence[str]) -> T:
    """Apply assignments such as `pgd.steps=40` to nested dicts and dataclasses."""
    for assignment in assignments:
        # A user's name for an attack may hold dots and equals signs, so look for it as a whole.
        keys = settings if isinstance(settings, dict) else ()
        key = max((x for x in keys if assignment.startswith(f"{x}.")), key=len, default="")
        path, equals, text = assignment.removeprefix(key).partition("=")
        if not equals:
            raise InputError(f"--set {assignment}: write NAME=VALUE")
        first, *rest = path.split(".")
        name = key + path
        first = key or (first if isinstance(settings, dict) else first.replace("-", "_"))
        settings = _assign(settings, [first, *(x.replace("-", "_") for x in rest)], text, name)
    return settings


def check_seed(seed: int) -> None:
    """Refuse a `--seed` that is out of range."""
    if not 0 <= seed < 2**30:
        raise InputError(f"--seed is {seed}; it must be from 0 to {2**30 - 1}")
