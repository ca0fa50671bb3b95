"""Runs a user's `file.py:function`, as Python would run the file as a script.

The file is run again at each call. The modules beside it that it imports are imported again too, if
one of them, or a file that one of them names, has changed.
"""

import contextlib
import importlib
import inspect
import runpy
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxdef.adapters.jax_models.keras_files import keras_defaulting_to_jax
from jaxdef.core.errors import InputError
from jaxdef.storage.fingerprints.bytecode import read_code
from jaxdef.storage.fingerprints.digests import is_library_file

# The folders of the files that have been run.
_folders: set[Path] = set()
# A user's modules that those files have imported.
_imported: set[str] = set()
# Those modules' files, and the files that they name, each with its version when it was imported.
_versions: dict[Path, tuple[int, ...]] = {}


def _import_folder_of(module: Any) -> Path | None:
    """The folder from which a top-level module or package was imported."""
    found = getattr(module, "__dict__", {})
    place = next(iter(found.get("__path__", ())), found.get("__file__"))
    return Path(place).parent if isinstance(place, str) else None


def _put_on_path(folder: Path) -> None:
    """Put `folder` first on `sys.path`, and drop other folders' modules of the same names.

    Two models' folders may each have a `config.py`, and each must get its own.
    """
    others = _folders - {folder}
    if others:
        names = {x.name.removesuffix(".py") for x in folder.iterdir()} - {"jaxdef", "__main__"}
        shadowed = {x for x in names if _import_folder_of(sys.modules.get(x)) in others}
        for name in [x for x in sys.modules if x.partition(".")[0] in shadowed]:
            del sys.modules[name]
    _folders.add(folder)
    sys.path.insert(0, str(folder))


def _version_of(file: Path) -> tuple[int, ...]:
    """A value that changes whenever the file is written. It is empty if there is no such file."""
    try:
        status = file.stat()
    except (OSError, ValueError):
        return ()
    is_file = stat.S_ISREG(status.st_mode)
    return (status.st_ino, status.st_size, status.st_mtime_ns) if is_file else ()


def _files_read_by(source: Path) -> list[Path]:
    """A module's own file, and those that it names and so may have read, such as weights."""
    try:
        strings = read_code(compile(source.read_bytes(), source, "exec", dont_inherit=True)).strings
    except (OSError, SyntaxError):  # The file has been deleted or broken since its import.
        strings = []
    named = (folder / text for text in strings for folder in (Path.cwd(), source.parent))
    return [source, *filter(_version_of, named)]


@contextlib.contextmanager
def _importing_edited_modules(folder: Path) -> Iterator[None]:
    """Unload the user's modules if any has been edited, and note those that the block imports."""
    if any(_version_of(file) != version for file, version in _versions.items()):
        for name in _imported:  # All of them, since any may hold names from the edited one.
            sys.modules.pop(name, None)
        _imported.clear()
        _versions.clear()
        importlib.invalidate_caches()
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            file = str(getattr(sys.modules[name], "__dict__", {}).get("__file__"))
            is_own = name.partition(".")[0] != "jaxdef" and not is_library_file(file)
            if is_own and file.endswith(".py") and Path(file).is_relative_to(folder):
                _imported.add(name)
                _versions.update({x: _version_of(x) for x in _files_read_by(Path(file))})


def call_factory(spec: str) -> Any:
    """Run the file in `file.py:function`, call the function, and return its result."""
    path, _, function = spec.rpartition(":")
    file = Path(path)
    if not file.is_file():
        raise InputError(f"there is no file {file}")
    folder = file.resolve().parent
    _put_on_path(folder)
    with _importing_edited_modules(folder), keras_defaulting_to_jax():
        return _function_in(file, function)()


def _function_in(file: Path, function: str) -> Callable[[], Any]:
    """Run a file, and return its function of this name, which must need no arguments."""
    spec, names = f"{file}:{function}", runpy.run_path(str(file))
    if not callable(names.get(function)):
        raise InputError(f"{file} defines no function named {function!r}")
    try:
        inspect.signature(names[function]).bind()
    except TypeError as error:
        raise InputError(
            f"{spec} must take no arguments ({error}); give them defaults, or name a function "
            "that returns this one"
        ) from None
    return names[function]
