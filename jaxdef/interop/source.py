"""What the command line names: a checkpoint folder, `file.py:function`, or a model by name."""

import hashlib
import inspect
import runpy
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdef.adapters import as_defense
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.engine.access import count_classes
from jaxdef.interop.identity import model_identity
from jaxdef.interop.named import NamedModel, is_named, open_named
from jaxdef.interop.named.card import describe_shape
from jaxdef.interop.saved import load_with_class_names


class OpenModel(NamedTuple):
    name: str
    defense: Defense
    identity: Any
    """Something that the stage cache can hash, and that changes whenever the model does."""
    class_names: Sequence[str] = ()
    warnings: tuple[str, ...] = ()


def names_a_function(spec: str) -> bool:
    return spec.rpartition(":")[0].endswith(".py")


def _source_of(spec: str) -> tuple[str, np.ndarray]:
    """A name for `file.py:function`, and the file's bytes."""
    file, _, function = spec.rpartition(":")
    return f"{Path(file).stem}-{function}", np.fromfile(file, np.uint8)


def _call_factory(spec: str) -> Any:
    path, _, function = spec.rpartition(":")
    file = Path(path)
    if not file.is_file():
        raise InputError(f"there is no file {file}")
    sys.path.insert(0, str(file.resolve().parent))  # As when Python runs it as a script.
    names = runpy.run_path(str(file))
    if not callable(names.get(function)):
        raise InputError(f"{file} defines no function named {function!r}")
    try:
        inspect.signature(names[function]).bind()
    except TypeError as error:
        raise InputError(f"{spec} must take no arguments ({error}); give them defaults") from None
    return names[function]()


def open_attack(spec: str) -> tuple[str, Attack, np.ndarray]:
    """Its name, the attack, and its file's bytes."""
    attack, (name, source) = _call_factory(spec), _source_of(spec)
    if not isinstance(attack, Attack):
        raise InputError(f"{spec} returned a {type(attack).__name__}; return an attack")
    return name, attack, source


def open_defense(spec: str) -> tuple[Defense, Sequence[str]]:
    """The defense, and its classes' names if they were saved with it."""
    if names_a_function(spec):
        return as_defense(_call_factory(spec)), ()
    if spec.endswith(".py"):
        raise InputError(f"name the function that returns the model, as in {spec}:build")
    if not Path(spec).is_dir():
        raise InputError(
            f"{spec} is not a folder; pass a jaxdef checkpoint, timm:NAME, hf:NAME, or a "
            "file.py:function that loads your model"
        )
    return load_with_class_names(spec)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _open_by_name(named: NamedModel, shape: tuple[int, ...]) -> OpenModel:
    defense, notes = as_defense(named.module), []
    mismatch = (
        f"{named.name} was made for {describe_shape(named.card.shape)}, and the data are "
        f"{describe_shape(shape)}"
    )
    try:
        count_classes(defense, shape)
    except InputError as error:
        if shape == named.card.shape:
            raise
        raise InputError(f"{mismatch}; bring the data to that size") from error
    if shape != named.card.shape:
        notes.append(f"{mismatch}, so its accuracy may be lower.")
    # The files hold the weights and the preprocessing; the library holds the code.
    identity = [*map(_digest, named.files), version(named.package)]
    return OpenModel(named.name, defense, identity, named.card.class_names, tuple(notes))


def open_model(spec: str, images: np.ndarray, named: NamedModel | None = None) -> OpenModel:
    """Open a model, unless it is already `named`, and check that it takes images like these."""
    if is_named(spec):
        return _open_by_name(named or open_named(spec), images.shape[1:])
    defense, class_names = open_defense(spec)
    count_classes(defense, images.shape[1:])
    if not names_a_function(spec):
        return OpenModel(Path(spec).resolve().name, defense, defense, class_names)
    name, source = _source_of(spec)
    return OpenModel(name, defense, model_identity(defense, source, images))
