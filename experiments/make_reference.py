"""Writes docs/api.md from the public names' signatures and docstrings."""

import dataclasses
import inspect
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import jaxdef

PAGE = Path(__file__).parent.parent / "docs/api.md"
_HEAD = """# Reference

Every public name; `help(name)` says more, and `jaxdef COMMAND --help` lists the flags.
Defenses, attacks, threats and recipes are frozen: `.replace(field=value)` gives a changed copy.
`python -m experiments.make_reference` writes this page.
"""
_CONSTANTS = {
    "ABSTAIN": "−1, the label of an abstention.",
    "CHECK_NAMES": "The checks that `check_attack` knows.",
}


def _parameters(function: Any) -> Iterator[str]:
    starred = False
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "self" or name.startswith("_"):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not starred:
            starred = True
            yield "*"
        name, default = "*" * (parameter.kind is parameter.VAR_POSITIONAL) + name, parameter.default
        starred |= name.startswith("*")
        shown = repr(default) if isinstance(default, str | int | float | None) else "…"
        yield name if default is parameter.empty else f"{name}={shown}"


def _call(name: str, value: Any) -> str:
    plain = not callable(value) or (inspect.isclass(value) and issubclass(value, Exception))
    return f"`{name}`" if plain else f"`{name}({', '.join(_parameters(value))})`"


def _members(kind: type) -> Iterator[str]:
    """Its own methods and properties, less those that implement a base class's."""
    fields = [x.name for x in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for name, member in vars(kind).items():
        inherited = any(hasattr(base, name) for base in kind.__bases__)
        is_code = inspect.isfunction(member) or isinstance(
            member, property | cached_property | classmethod
        )
        if is_code and not (name.startswith("_") or inherited or name in fields):
            yield _call(f".{name}", getattr(kind, name))


def _entry(name: str, value: Any) -> str:
    summary = _CONSTANTS.get(name) or inspect.getdoc(value).partition("\n\n")[0]
    members = ", ".join(_members(value)) if inspect.isclass(value) else ""
    lines = [_call(name, value), summary.replace("\n", " "), *([members] if members else [])]
    return "- " + "\\\n  ".join(lines)


def reference() -> str:
    lines = [_HEAD.rstrip()]
    for module in (jaxdef, jaxdef.attacks, jaxdef.defenses, jaxdef.detectors, jaxdef.testing):
        lines += [f"\n## `{module.__name__}`\n"]
        lines += [_entry(x, getattr(module, x)) for x in sorted(module.__all__, key=str.lower)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
