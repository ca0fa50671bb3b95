"""The command line's MODEL: a checkpoint folder, or `file.py:function`."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdef.core.defense import Defense, as_defense
from jaxdef.core.errors import InputError
from jaxdef.engine.predict import count_classes, predict
from jaxdef.interop.saved import load_with_class_names


class OpenModel(NamedTuple):
    name: str
    defense: Defense
    identity: Any
    """Something that the stage cache can hash, and that changes whenever the model does."""


def _call_factory(file: Path, function: str) -> Defense:
    if not file.is_file():
        raise InputError(f"there is no file {file}")
    sys.path.insert(0, str(file.resolve().parent))  # As when Python runs it as a script.
    names = runpy.run_path(str(file))
    if not callable(names.get(function)):
        raise InputError(f"{file} defines no function named {function!r}")
    return as_defense(names[function]())


def open_defense(spec: str) -> tuple[Defense, Sequence[str]]:
    """The defense, and its classes' names if they were saved with it."""
    file, _, function = spec.rpartition(":")
    if file.endswith(".py"):
        return _call_factory(Path(file), function), ()
    if not Path(spec).is_dir():
        raise InputError(f"{spec} is not a folder; pass a checkpoint, or file.py:function")
    return load_with_class_names(spec)


def open_model(spec: str, images: np.ndarray) -> OpenModel:
    """Open a model, and check that it takes images like these."""
    defense, _ = open_defense(spec)
    count_classes(defense, images.shape[1:])
    file, _, function = spec.rpartition(":")
    if not file.endswith(".py"):
        return OpenModel(Path(spec).resolve().name, defense, defense)

    # The file alone misses weights that it reads and modules that it imports. The lowered
    # program holds both, and the scores cover whatever sits behind a callback.
    example = np.zeros((1, *images.shape[1:]), np.float32)
    program = jax.jit(type(defense).__call__).lower(defense, jax.random.key(0), example).as_text()
    source, scores = np.fromfile(file, np.uint8), predict(defense, images[:8]).scores
    identity = source, program, jax.tree.leaves(defense), scores
    return OpenModel(f"{Path(file).stem}-{function}", defense, identity)
