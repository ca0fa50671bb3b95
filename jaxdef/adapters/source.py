"""What the command line names: a checkpoint folder, `file.py:function`, or a model by name."""

import contextlib
import importlib
import inspect
import runpy
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxdef.adapters import as_defense
from jaxdef.adapters.saved import load_with_class_names
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.threats import THREATS, Threat
from jaxdef.storage.bytecode import read_code
from jaxdef.storage.digests import is_library_file

# The folders of the files that have been run.
_folders: set[Path] = set()
# A user's modules that those files have imported.
_imported: set[str] = set()
# Those modules' files and the files that they name, each with its version at the import.
_versions: dict[Path, tuple[int, ...]] = {}


def names_a_function(spec: str) -> bool:
    return spec.rpartition(":")[0].endswith(".py")


def name_of_function(spec: str) -> str:
    """A name for `file.py:function`."""
    file, _, function = spec.rpartition(":")
    return f"{Path(file).stem}-{function}"


def _home_of(module: Any) -> Path | None:
    """The folder from which a top-level module or package was imported."""
    found = getattr(module, "__dict__", {})
    place = next(iter(found.get("__path__", ())), found.get("__file__"))
    return Path(place).parent if isinstance(place, str) else None


def _import_from(folder: Path) -> None:
    """As when Python runs a script. Each model's folder may have its own `config.py`."""
    if others := _folders - {folder}:
        names = {x.name.removesuffix(".py") for x in folder.iterdir()} - {"jaxdef", "__main__"}
        shadowed = {x for x in names if _home_of(sys.modules.get(x)) in others}
        for name in [x for x in sys.modules if x.partition(".")[0] in shadowed]:
            del sys.modules[name]
    _folders.add(folder)
    sys.path.insert(0, str(folder))


def _version_of(file: Path) -> tuple[int, ...]:
    """It changes whenever the file is written, and is empty if there is no such file."""
    try:
        status = file.stat()
    except (OSError, ValueError):
        return ()
    is_file = stat.S_ISREG(status.st_mode)
    return (status.st_ino, status.st_size, status.st_mtime_ns) if is_file else ()


def _files_behind(source: Path) -> list[Path]:
    """A module's own file, and those that it names and so may have read, such as weights."""
    try:
        texts = read_code(compile(source.read_bytes(), source, "exec", dont_inherit=True)).texts
    except (OSError, SyntaxError):  # It has been changed since its import.
        texts = []
    named = (folder / text for text in texts for folder in (Path.cwd(), source.parent))
    return [source, *filter(_version_of, named)]


@contextlib.contextmanager
def _importing_edited_modules(folder: Path) -> Iterator[None]:
    """The file is run anew at each call, so the modules beside it must not be older than it is."""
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
                _versions.update({x: _version_of(x) for x in _files_behind(Path(file))})


def call_factory(spec: str) -> Any:
    """What the function in `file.py:function` returns."""
    path, _, function = spec.rpartition(":")
    file = Path(path)
    if not file.is_file():
        raise InputError(f"there is no file {file}")
    _import_from(folder := file.resolve().parent)
    with _importing_edited_modules(folder):
        return _function_in(file, function)()


def _function_in(file: Path, function: str) -> Callable[[], Any]:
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


def open_attack(spec: str) -> tuple[str, Attack]:
    """Its name, and the attack."""
    attack = call_factory(spec)
    if not isinstance(attack, Attack):
        raise InputError(f"{spec} returned a {type(attack).__name__}; return an attack")
    return name_of_function(spec), attack


def open_threat(spec: str) -> Threat:
    """A norm's name or `file.py:function`. The caller sets the radius."""
    if spec in THREATS:
        return THREATS[spec]()
    if not names_a_function(spec):
        raise InputError(
            f"no norm is named {spec!r}; pass file.py:function, or choose from {', '.join(THREATS)}"
        )
    if not isinstance(threat := call_factory(spec), Threat):
        raise InputError(f"{spec} returned a {type(threat).__name__}; return a Threat")
    return threat


def open_defense(spec: str) -> tuple[Defense, Sequence[str]]:
    """The defense, and its classes' names if they were saved with it."""
    if names_a_function(spec):
        return as_defense(call_factory(spec)), ()
    if spec.endswith(".py"):
        raise InputError(f"name the function that returns the model, as in {spec}:build")
    if not Path(spec).is_dir():
        raise InputError(
            f"{spec} is not a folder; pass a jaxdef checkpoint, timm:NAME, hf:NAME, or a "
            "file.py:function that loads your model"
        )
    return load_with_class_names(spec)
