"""Fingerprints jaxdef's own modules, together with all the jaxdef modules that they import.

A correction to one attack then invalidates the cached stages that used that attack, and no others.
Comments and docstrings are ignored. Only imports of the form `from jaxdef.x import y` are followed,
and a test checks that the package uses no other form.
"""

import functools
import hashlib
import re
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

# The folder that holds the package, one level up for each dot in this module's name.
_ROOT = Path(__file__).parents[__name__.count(".")]
_LOADED_AT = time.time_ns()
# These packages show or store results and compute none, so they are left out of fingerprints.
IGNORED_PACKAGES = "jaxdef.cli", "jaxdef.report", "jaxdef.storage"

# Regular expressions are used because `ast.parse` would add a third of a second to each start. A
# test checks that the two agree on every module.
_STRING = r'"""(?s:.*?)"""|"(?:\\.|[^"\\\n])*"|' + r"'(?:\\.|[^'\\\n])*'"
_TOKEN = re.compile(rf'[ ]*#[^\n]*|^[ ]*r?"""(?s:.*?)"""|{_STRING}', re.MULTILINE)
_IMPORT = re.compile(r"^ *from (jaxdef[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def without_prose(source: str) -> str:
    """The source without its comments, docstrings and blank lines."""

    def keep(token: re.Match[str]) -> str:
        start = token.start()
        # A string that starts a line is a docstring, unless it continues an expression.
        starts_line = source[start - 1 : start] in ("", "\n")
        continues = source[max(start - 2, 0) : start].startswith(("(", "[", ","))
        is_docstring = token[0].endswith('"""') and starts_line and not continues
        return "" if is_docstring or token[0].lstrip().startswith("#") else token[0]

    return "\n".join(filter(str.strip, _TOKEN.sub(keep, source).splitlines()))


class _Source(NamedTuple):
    """One module's digest, and its imports from jaxdef."""

    digest: str
    imports: list[tuple[str, str, str]]
    """A triple for each `from module import name as alias`. With no `as`, alias equals name."""


@functools.cache
def _parse(path: Path, changed_at: int) -> _Source:
    """Read a module's file. `changed_at` serves only as part of the cache's key."""
    code = without_prose(path.read_text(encoding="utf-8"))
    imports = []
    for module, names in _IMPORT.findall(code):
        for words in map(str.split, names.strip("()").split(",")):
            if words:
                imports.append((module, words[0], words[-1]))
    return _Source(hashlib.sha256(code.encode()).hexdigest(), imports)


class Sources:
    """jaxdef's source files as one run sees them.

    Each file is read once, so that an edit during the run cannot make the run's keys disagree.
    """

    def __init__(self) -> None:
        self._source = functools.cache(self._read)
        self._imports = functools.cache(lambda module: tuple(self._find_imports(module)))

    def _read(self, module: str) -> _Source | None:
        """None if there is no such module."""
        stem = _ROOT.joinpath(*module.split("."))
        for path in (stem.with_suffix(".py"), stem / "__init__.py"):
            if path.is_file():
                changed_at = path.stat().st_mtime_ns
                source = _parse(path, changed_at)
                if _LOADED_AT < changed_at <= time.time_ns() and module in sys.modules:
                    # The file was edited while this process ran, so the loaded code may be older.
                    # Give it a digest that no other process, and no later reload, will share.
                    running = f"{_LOADED_AT} {id(sys.modules[module].__spec__)}"
                    return source._replace(digest=source.digest + running)
                return source
        return None

    def _defining_module(self, module: str, name: str) -> str:
        """Follow re-exports, so that importing one name from a package does not pull in all."""
        source = self._source(module)
        for origin, original_name, alias in source.imports if source else ():
            if alias == name and (origin, original_name) != (module, name):
                return self._defining_module(origin, original_name)
        return f"{module}.{name}" if self._source(f"{module}.{name}") else module

    def _find_imports(self, module: str) -> Iterator[str]:
        source = self._source(module)
        for origin, name, _ in source.imports if source else ():
            yield self._defining_module(origin, name)

    def closure(self, modules: Iterable[str]) -> set[str]:
        """The modules and all that they import, directly or not, less the ignored packages."""
        found: set[str] = set()
        waiting = list(modules)
        while waiting:
            module = waiting.pop()
            if module not in found and not module.startswith(IGNORED_PACKAGES):
                found.add(module)
                waiting += self._imports(module)
        return found

    def digest(self, modules: Iterable[str]) -> str:
        """One digest for the code of `closure(modules)`."""
        sources = map(self._source, sorted(self.closure(modules)))
        return hashlib.sha256("".join(x.digest for x in sources if x).encode()).hexdigest()
