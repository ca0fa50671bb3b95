"""What the command line names: a checkpoint folder, `file.py:function`, or a model by name."""

import contextlib
import importlib
import inspect
import runpy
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
from jaxdef.store.digests import digest_of_file, is_library_file

# The folders of the files that have been run.
_folders: set[Path] = set()
# A user's modules that those files have imported, each with its own file and that file's digest.
_imported: dict[str, tuple[str, str]] = {}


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


@contextlib.contextmanager
def _importing_edited_modules(folder: Path) -> Iterator[None]:
    """The file is run anew at each call, so the modules beside it must not be older than it is."""
    if any(digest_of_file(file) != digest for file, digest in _imported.values()):
        for name in _imported:  # All of them, since any may hold names from the edited one.
            sys.modules.pop(name, None)
        _imported.clear()
        importlib.invalidate_caches()
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            file = str(getattr(sys.modules[name], "__dict__", {}).get("__file__"))
            is_own = name.partition(".")[0] != "jaxdef" and not is_library_file(file)
            if is_own and file.endswith(".py") and Path(file).is_relative_to(folder):
                _imported[name] = file, digest_of_file(file)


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
