"""Digests of jaxdef's own modules and of all that they import, less docstrings and comments."""

import functools
import hashlib
import re
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parents[2]
_LOADED_AT = time.time_ns()
# These show or keep results, and compute none.
_IGNORED = "jaxdef.cli", "jaxdef.report", "jaxdef.storage"

# Parsing would take a third of a second at each start. A test compares the two on every module.
_STRING = r'"""(?s:.*?)"""|"(?:\\.|[^"\\\n])*"|' + r"'(?:\\.|[^'\\\n])*'"
_TOKEN = re.compile(rf'[ ]*#[^\n]*|^[ ]*r?"""(?s:.*?)"""|{_STRING}', re.MULTILINE)
_IMPORT = re.compile(r"^ *from (jaxdef[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def without_prose(source: str) -> str:
    def keep(token: re.Match[str]) -> str:
        start = token.start()
        # A string that starts a line is a docstring, unless it continues an expression.
        alone = source[start - 1 : start] in ("", "\n") and token[0].endswith('"""')
        is_docstring = alone and not source[max(start - 2, 0) : start].startswith(("(", "[", ","))
        return "" if is_docstring or token[0].lstrip().startswith("#") else token[0]

    return "\n".join(filter(str.strip, _TOKEN.sub(keep, source).splitlines()))


class _Source(NamedTuple):
    digest: str
    imports: list[tuple[str, str, str]]
    """The module, the name there, and the name here."""


@functools.cache
def _parse(path: Path, changed_at: int) -> _Source:
    code = without_prose(path.read_text(encoding="utf-8"))
    imports = [
        (module, words[0], words[-1])
        for module, names in _IMPORT.findall(code)
        for name in names.strip("()").split(",")
        if (words := name.split())
    ]
    return _Source(hashlib.sha256(code.encode()).hexdigest(), imports)


class Sources:
    """Each file is looked at once, so that the keys of one run agree."""

    def __init__(self) -> None:
        self._source = functools.cache(self._read)
        self._needs = functools.cache(lambda module: tuple(self._imported_by(module)))

    def _read(self, module: str) -> _Source | None:
        stem = _ROOT.joinpath(*module.split("."))
        for path in (stem.with_suffix(".py"), stem / "__init__.py"):
            if path.is_file():
                source = _parse(path, changed_at := path.stat().st_mtime_ns)
                if _LOADED_AT < changed_at <= time.time_ns() and module in sys.modules:
                    # The code that runs may be older than the file, until the module is reloaded.
                    running = f"{_LOADED_AT} {id(sys.modules[module].__spec__)}"
                    return source._replace(digest=source.digest + running)
                return source
        return None

    def _home(self, module: str, name: str) -> str:
        """Where a name is defined, so that a package's exports do not pull in all of it."""
        source = self._source(module)
        for origin, there, here in source.imports if source else ():
            if here == name and (origin, there) != (module, name):
                return self._home(origin, there)
        return f"{module}.{name}" if self._source(f"{module}.{name}") else module

    def _imported_by(self, module: str) -> Iterator[str]:
        source = self._source(module)
        for origin, name, _ in source.imports if source else ():
            yield self._home(origin, name)

    def closure(self, modules: Iterable[str]) -> set[str]:
        found: set[str] = set()
        waiting = list(modules)
        while waiting:
            if (module := waiting.pop()) not in found and not module.startswith(_IGNORED):
                found.add(module)
                waiting += self._needs(module)
        return found

    def digest(self, modules: Iterable[str]) -> str:
        sources = map(self._source, sorted(self.closure(modules)))
        return hashlib.sha256("".join(x.digest for x in sources if x).encode()).hexdigest()
