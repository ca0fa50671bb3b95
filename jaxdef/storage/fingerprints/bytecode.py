"""Reads a function's bytecode, to hash it and to list what it refers to.

Bytecode is used in place of source because a function from a notebook or a prompt has no file.
"""

import ast
import dis
import functools
import itertools
import linecache
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxdef.storage.fingerprints.digests import digest_of_text


class Code(NamedTuple):
    """A summary of a code object, including the functions that are nested in it."""

    digest: str
    """Of its instructions. File names, line numbers, comments and docstrings do not affect it."""
    globals: list[str]
    """The global names that it loads."""
    names: list[str]
    """All global names and attribute names that it uses."""
    imports: list[tuple[str, int]]
    """Modules that it imports as it runs, each with its number of leading dots."""
    strings: list[str]
    """Its string constants, which may name files or environment variables."""
    passed: list[str]
    """Names whose values it uses whole, as in a call, and not only for an attribute."""


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code object, and those of all the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _describe_constant(value: Any) -> str:
    if isinstance(value, frozenset):  # A set's order differs between processes.
        return repr(sorted(map(repr, value)))
    return "code" if isinstance(value, types.CodeType) else repr(value)


def _strings_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        yield from sorted(text for item in constant for text in _strings_in(item))


def _names_passed_whole(instructions: list[dis.Instruction]) -> Iterator[str]:
    """Names that are loaded without an attribute being taken from them straight away."""
    instructions = [x for x in instructions if x.opname != "EXTENDED_ARG"]
    for instruction, following in itertools.pairwise(instructions):
        loads_a_constant = instruction.opcode in dis.hasconst
        loads_a_name = instruction.opname.startswith("LOAD_") and not loads_a_constant
        if loads_a_name and following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            yield from _strings_in(instruction.argval)


def _import_aliases(instructions: list[dis.Instruction]) -> Iterator[tuple[str, str]]:
    """Each imported name, with the local name that it is bound to."""
    for instruction, following in itertools.pairwise(instructions):
        if instruction.opname.startswith("IMPORT_") and following.opname.startswith("STORE_"):
            yield from ((instruction.argval, alias) for alias in _strings_in(following.argval))


@functools.lru_cache(4096)
def read_code(code: types.CodeType) -> Code:
    """Disassemble a code object, and summarise it."""
    parts: list[Any] = []
    aliases: list[tuple[str, str]] = []
    found = Code("", [], [], [], [], [])
    for part in _nested(code):
        parts += part.co_argcount, part.co_kwonlyargcount, part.co_flags, part.co_exceptiontable
        parts += part.co_varnames, part.co_freevars, part.co_cellvars
        found.names.extend(part.co_names)
        instructions = list(dis.get_instructions(part))
        for place, instruction in enumerate(instructions):
            # Hash a constant's value and not its index, which adding a docstring would shift.
            loads = instruction.opcode in dis.hasconst
            value = part.co_consts[instruction.arg or 0] if loads else None
            argument = _describe_constant(value) if loads else instruction.arg
            parts.append((instruction.opname, argument))
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                found.globals.append(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                # The number of dots is loaded two instructions before the import.
                earlier = [x for x in instructions[:place] if x.opname != "EXTENDED_ARG"]
                found.imports.append((instruction.argval, earlier[-2].argval))
            found.strings.extend(_strings_in(value))
        found.passed.extend(_names_passed_whole(instructions))
        aliases += _import_aliases(instructions)
    found.passed.extend(name for name, alias in aliases if alias in found.passed)
    digest = digest_of_text(repr((parts, found.names)))
    without_repeats: list[Any] = [list(dict.fromkeys(x)) for x in found[1:]]
    return Code(digest, *without_repeats)


def closure_of(function: types.FunctionType) -> Iterator[Any]:
    """The values that a function has captured, and its arguments' defaults."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # Not yet assigned.
            yield None
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()


def _names_in_arguments(call: ast.Call) -> list[str]:
    nodes = (node for argument in (*call.args, *call.keywords) for node in ast.walk(argument))
    return [node.id for node in nodes if isinstance(node, ast.Name)]


@functools.lru_cache(64)
def _seed_calls_in(text: str) -> list[tuple[str, list[str]]]:
    try:
        calls = [x for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Call)]
    except SyntaxError:
        return []
    seeding = [x for x in calls if "seed" in ast.unparse(x.func).rpartition(".")[2].lower()]
    return [(ast.dump(call), _names_in_arguments(call)) for call in seeding]


def seed_calls(code: types.CodeType) -> list[tuple[str, list[str]]]:
    """Find calls such as `np.random.seed(SEED)` anywhere in the file that defines `code`.

    Each is returned as a dump of its syntax tree, with the variable names among its arguments.
    """
    linecache.checkcache(code.co_filename)
    return _seed_calls_in("".join(linecache.getlines(code.co_filename)))
