"""Saving and restoring defenses and detectors."""

import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxdef.adapters import as_defense
from jaxdef.adapters.named import is_named, open_named
from jaxdef.core.defense import Defense, Detector
from jaxdef.core.errors import InputError
from jaxdef.core.secrecy import refuse_public_secrets
from jaxdef.storage.checkpoint import MANIFEST, read_checkpoint, write_checkpoint

MODEL_FOLDER = "model"


def save(folder: str | os.PathLike[str], defense: Defense | Detector) -> None:
    """Write a defense or a detector, secrets and all, to a new folder.

    The folder appears whole or not at all, and holds no code. So your own models are left out, and
    `load` must be given them again. Of a Flax module that jaxdef has trained, the weights are kept.
    If it holds secrets, such as BUZZ's transforms, only you can read the folder. A study's defense
    is refused if it holds any, since anyone can work them out from the study's seed.

    Args:
        folder: A path that does not exist yet, or an empty folder.
        defense: Made of built-in classes, of your own that declare `saved_as`, and of models.

    Example:
        >>> jaxdef.save("cautious", jaxdef.defenses.Threshold(model, 0.9))
        >>> type(jaxdef.load("cautious")).__name__
        'Threshold'
    """
    if not isinstance(defense, Defense | Detector):
        raise InputError(
            f"only a Defense or a Detector can be saved, and this is a {type(defense).__name__}"
        )
    refuse_public_secrets(defense)
    write_checkpoint(folder, defense, {})


def models_in(model: Any) -> Sequence[Any]:
    """What `load` takes as `model`, as a list."""
    if isinstance(model, Mapping):
        return list(model.values())
    return model if isinstance(model, list | tuple) else [model] * (model is not None)


def _read(folder: str | os.PathLike[str], model: Any, *kinds: type) -> tuple[Any, dict[str, Any]]:
    importlib.import_module("jaxdef.detectors")  # Only then can a checkpoint name all our classes.
    if (Path(folder, MODEL_FOLDER) / MANIFEST).is_file():
        folder = Path(folder, MODEL_FOLDER)
    found, notes = read_checkpoint(folder, models_in(model))
    if not isinstance(found, kinds):
        raise InputError(f"{folder} holds a {type(found).__name__}, not a defense")
    refuse_public_secrets(found)
    return found, notes


def load_with_class_names(
    folder: str | os.PathLike[str], model: Any = None
) -> tuple[Defense, Sequence[str]]:
    defense, notes = _read(folder, model, Defense)
    return defense, notes.get("class_names", ())


def load(folder: str | os.PathLike[str], *, features: bool = False, model: Any = None) -> Any:
    """Open a saved defense or detector, or a timm or Hugging Face classifier.

    Args:
        folder: A checkpoint, or the folder of `jaxdef train` or `detection`; or `timm:NAME`,
            `hf:NAME`, or such a model's folder. These are read from safetensors alone.
        features: Also accept a timm or Hugging Face model that has no trained head. Its features
            then stand for logits, which suits a detector's extractor and nothing else.
        model: Your own model, if the checkpoint was made with one; or a list or mapping of them,
            in any order. Each is checked against what was saved. For a Flax module that jaxdef
            has trained, pass what you passed as `arch`.

    Returns:
        The `Defense` or `Detector`. It takes pixels in [0, 1], and resizes nothing.

    Example:
        >>> def mine(images):
        ...     return images.mean((1, 3))[:, :10]
        >>> odds = jaxdef.defenses.OddsDetector.fit(mine, images, draws=4)
        >>> jaxdef.save("guard", jaxdef.defenses.Guard.calibrated(mine, odds, images))
        >>> jaxdef.predict(jaxdef.load("guard", model=mine), images).margins.shape
        (16, 1)
    """
    if not is_named(folder):
        return _read(folder, model, Defense, Detector)[0]
    if model is not None:
        raise InputError(f"{folder} is a whole model by itself; leave out `model`")
    return as_defense(open_named(folder, needs_head=not features).module)
