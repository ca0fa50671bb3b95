"""Saving and restoring defenses."""

import os
from collections.abc import Sequence
from pathlib import Path

# Importing a class is what lets a checkpoint name it.
import jaxdef.defenses
import jaxdef.detectors  # noqa: F401
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.store.checkpoint import MANIFEST, read_checkpoint, write_checkpoint

MODEL_FOLDER = "model"


def save(folder: str | os.PathLike[str], defense: Defense) -> None:
    """Write a defense, secrets and all, to a new folder. It appears whole or not at all."""
    if not isinstance(defense, Defense):
        raise InputError(f"only a Defense can be saved, and this is a {type(defense).__name__}")
    write_checkpoint(folder, defense, {})


def load_with_class_names(folder: str | os.PathLike[str]) -> tuple[Defense, Sequence[str]]:
    if (Path(folder, MODEL_FOLDER) / MANIFEST).is_file():
        folder = Path(folder, MODEL_FOLDER)
    defense, notes = read_checkpoint(folder)
    if not isinstance(defense, Defense):
        raise InputError(f"{folder} holds a {type(defense).__name__}, not a defense")
    return defense, notes.get("class_names", ())


def load(folder: str | os.PathLike[str]) -> Defense:
    """Rebuild a defense from a checkpoint, or from the folder of `jaxdef train` or `detection`."""
    return load_with_class_names(folder)[0]
