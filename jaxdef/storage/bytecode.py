"""What a function's code does and names, wherever it was written: a file, a script or a cell."""

import ast
import dis
import functools
import itertools
import linecache
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxdef.storage.digests import digest_of_text


class Code(NamedTuple):
    digest: str
    """It leaves out the file, the lines and the comments."""
    globals: list[str]
    names: list[str]
    """Of globals and of attributes."""
    imports: list[tuple[str, int]]
    """Modules that it imports as it runs, each with its number of leading dots."""
    texts: list[str]
    passed: list[str]
    """Names whose values it uses whole, as in a call, and not only for an attribute."""


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _constant(value: Any) -> str:
    if isinstance(value, frozenset):  # Its order differs between processes.
        return repr(sorted(map(repr, value)))
    return "code" if isinstance(value, types.CodeType) else repr(value)


def _texts_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        yield from sorted(text for item in constant for text in _texts_in(item))


def _passed_whole(steps: list[dis.Instruction]) -> Iterator[str]:
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for step, following in itertools.pairwise(steps):
        loads_a_name = step.opname.startswith("LOAD_") and step.opcode not in dis.hasconst
        if loads_a_name and following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            yield from _texts_in(step.argval)


def _aliases(steps: list[dis.Instruction]) -> Iterator[tuple[str, str]]:
    """What it imports, each with the name that it is given."""
    for step, following in itertools.pairwise(steps):
        if step.opname.startswith("IMPORT_") and following.opname.startswith("STORE_"):
            yield from ((step.argval, alias) for alias in _texts_in(following.argval))


@functools.lru_cache(4096)
def read_code(code: types.CodeType) -> Code:
    parts: list[Any] = []
    aliases: list[tuple[str, str]] = []
    found = Code("", [], [], [], [], [])
    for part in _nested(code):
        parts += part.co_argcount, part.co_kwonlyargcount, part.co_flags, part.co_exceptiontable
        parts += part.co_varnames, part.co_freevars, part.co_cellvars
        found.names.extend(part.co_names)
        steps = list(dis.get_instructions(part))
        for place, step in enumerate(steps):
            # A docstring is a constant that no step loads, but it moves the others' numbers.
            loads = step.opcode in dis.hasconst
            value = part.co_consts[step.arg or 0] if loads else None
            parts.append((step.opname, _constant(value) if loads else step.arg))
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                found.globals.append(step.argval)
            elif step.opname == "IMPORT_NAME":
                earlier = [x for x in steps[:place] if x.opname != "EXTENDED_ARG"]
                found.imports.append((step.argval, earlier[-2].argval))
            found.texts.extend(_texts_in(value))
        found.passed.extend(_passed_whole(steps))
        aliases += _aliases(steps)
    found.passed.extend(name for name, alias in aliases if alias in found.passed)
    digest = digest_of_text(repr((parts, found.names)))
    return Code(digest, *(list(dict.fromkeys(x)) for x in found[1:]))  # type: ignore[arg-type]


def closure_of(function: types.FunctionType) -> Iterator[Any]:
    """The values that it has captured, and its defaults."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # Not yet assigned.
            yield None
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()


@functools.lru_cache(64)
def _seed_calls_in(text: str) -> list[tuple[str, list[str]]]:
    try:
        calls = [x for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Call)]
    except SyntaxError:
        return []
    seeding = [x for x in calls if "seed" in ast.unparse(x.func).rpartition(".")[2].lower()]
    return [
        (
            ast.dump(call),
            [
                x.id
                for y in (*call.args, *call.keywords)
                for x in ast.walk(y)
                if isinstance(x, ast.Name)
            ],
        )
        for call in seeding
    ]


def seed_calls(code: types.CodeType) -> list[tuple[str, list[str]]]:
    """Calls in its file that seed a global generator, with the names among their arguments."""
    linecache.checkcache(code.co_filename)
    return _seed_calls_in("".join(linecache.getlines(code.co_filename)))
