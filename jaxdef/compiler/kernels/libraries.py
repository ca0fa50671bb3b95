"""Compiles generated functions to machine code, and loads it into the process.

All the functions that a program lacks are compiled together, as one library. LLVM then sets itself
up once, and works for one long stretch without Python's lock, while other threads trace.
"""

import dataclasses
import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from jaxdef.core.runtime import disk_cache

# A library is never freed, and takes two of the process's 65,530 memory mappings.
_MOST_LIBRARIES = 8192


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """A generated function, in LLVM's IR."""

    name: str
    """A digest of its code."""
    definition: str
    declarations: tuple[str, ...]
    """Of the functions of LLVM and libc that it calls."""
    calls: tuple["Function", ...]
    """The generated functions that it refers to."""


class Library(NamedTuple):
    """The machine code of some functions, which any process on this processor can load."""

    names: tuple[str, ...]
    object_file: bytes
    calls: tuple[str, ...]
    """The functions of other libraries that it refers to, which must be loaded first."""


_compiling, _loading = threading.Lock(), threading.Lock()
# For each loaded function, by its name, the first library that held it.
_libraries: dict[str, Library] = {}
_loaded: list[Library] = []


def has_room() -> bool:
    """Whether the process may load more libraries."""
    return len(_loaded) < _MOST_LIBRARIES


@functools.cache
def processor() -> tuple[str, str]:
    """The processor's name and features, as LLVM spells them."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@functools.cache
def _compiler() -> tuple[Any, Any]:
    """LLVM's target machine and JIT engine, which are made once."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple().create_target_machine(*processor(), opt=2, jit=True)
    return target, llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)


def _translate(functions: Sequence[Function]) -> Library:
    with _loading:
        target, _ = _compiler()
    names = tuple(x.name for x in functions)
    calls = tuple(sorted({other.name for x in functions for other in x.calls} - set(names)))
    lines = [
        f'target datalayout = "{target.target_data}"',
        f'target triple = "{target.triple}"',
        *dict.fromkeys(line for x in functions for line in x.declarations),
        *(f"declare ptr @{name}(...)" for name in calls),
        *(x.definition for x in functions),
    ]
    module = llvm.parse_assembly("\n".join(lines))
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # The only pass: it moves variables into registers.
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return Library(names, target.emit_object(module), calls)


def load(library: Library) -> None:
    """Load a library, unless its functions are loaded. Two that share a name hold the same code."""
    with _loading:
        if not _libraries.keys() >= set(library.names):
            _, engine = _compiler()
            engine.add_object_file(llvm.ObjectFileRef.from_data(library.object_file))
            engine.finalize_object()
            _loaded.append(library)
            for name in library.names:
                _libraries.setdefault(name, library)


def _missing(functions: Iterable[Function]) -> dict[str, Function]:
    """By name, those of the functions and their callees that are not loaded."""
    found: dict[str, Function] = {}
    for function in functions:
        if function.name not in _libraries:
            found |= _missing(function.calls) | {function.name: function}
    return found


def compile_functions(functions: Sequence[Function]) -> None:
    """Make sure that these functions are loaded. Those that are not become one library."""
    if not _missing(functions):
        return
    with _compiling:
        if missing := _missing(functions):  # Another thread may have just compiled some.
            key = f"{sorted(missing)} {processor()}"
            if (library := disk_cache.read(key)) is None:
                library = _translate([*missing.values()])
                disk_cache.write(key, library)
            load(library)


def address_of(name: str) -> int:
    """The address of a loaded function."""
    with _loading:
        return _compiler()[1].get_function_address(name)


def needed_for(names: Iterable[str]) -> list[Library]:
    """The libraries of these loaded functions and of all their callees, in an order for loading."""
    with _loading:
        wanted, found = set(names), []
        for library in reversed(_loaded):
            if any(_libraries[name] is library for name in wanted.intersection(library.names)):
                found.append(library)
                wanted.update(library.calls)
    return found[::-1]
