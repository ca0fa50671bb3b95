"""`jaxdef.save` and `jaxdef.load`: checkpoints of defenses and detectors.

`jaxdef.storage.checkpoints.folder` describes the files.
"""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# A class can be loaded only once its module has been imported. The unused imports cover them.
from jaxdef import defenses, detectors  # noqa: F401
from jaxdef.adapters import as_defense
from jaxdef.adapters.checkpoints import MODEL_FOLDER, models_in, read_checkpoint, write_checkpoint
from jaxdef.adapters.model_records import named_sources
from jaxdef.adapters.named import is_named, open_named
from jaxdef.adapters.named.card import Card
from jaxdef.core.defense import Classifier, Defense, Detector
from jaxdef.core.errors import InputError
from jaxdef.core.secrecy import refuse_public_secrets
from jaxdef.data.resizing import ResizeAndCrop
from jaxdef.loading.model_files import names_a_model_file, open_model_file
from jaxdef.loading.opened import Opened
from jaxdef.models.trained_elsewhere import as_trained_module
from jaxdef.storage.checkpoints.folder import MANIFEST, naming_damage
from jaxdef.training import substitute  # noqa: F401


def save(
    folder: str | os.PathLike[str], defense: Any, *, image_shape: Sequence[int] | None = None
) -> None:
    """Write a defense, a detector or a trained Flax model, secrets and all, to a new folder.

    The folder appears whole or not at all. It holds no code, so opening it runs none:

    - Built-in networks, defenses and detectors are saved whole.
    - A class of your own is saved by its fields, if it is declared with a name, as in
      `class Mine(jaxdef.Detector, saved_as="mine")`. The name may not be a built-in's, such as
      `guard`, or start with `jaxdef.`.
    - Your model inside a guard, a detector or another defense is left out, apart from some numbers
      that will recognise it. `load` must be given it again, unless it is a timm or Hugging Face
      model that `load` opened: its name, or its folder's absolute path, is saved.
    - Of a Flax model that is saved by itself, or that jaxdef has trained, the weights are saved.
      `load` must be given the module, with any weights or none.

    If the checkpoint may hold secrets, only you can read the folder. Secrets are BUZZ's transforms,
    Blacklight's salt, random keys, and the fields of your own classes. A study's defense is refused
    if it holds secret transforms, since anyone can work them out from the study's seed.

    Args:
        folder: A path that does not exist yet, or an empty folder.
        defense: Made of built-in classes, of your own that declare `saved_as`, and of models.
            Or a Flax model: an NNX module, or a linen module that is bound, in a pair
            `(module, variables)`, or in `Classifier(module.apply, variables)`.
        image_shape: (height, width, channels) of an image that a Flax model takes. It is needed
            only if the model takes no square image of a usual size.

    Raises:
        InputError: The folder is in use or cannot be written, or a part cannot be saved.

    Example:
        >>> jaxdef.save("cautious", jaxdef.defenses.Threshold(model, 0.9))
        >>> type(jaxdef.load("cautious")).__name__
        'Threshold'
    """
    defense = as_trained_module(defense, image_shape) or defense
    if type(defense) is Classifier:
        raise InputError(
            "a Classifier's function cannot be saved, since checkpoints hold no code; for a linen "
            "model, save the pair (module, variables)"
        )
    if not isinstance(defense, Defense | Detector):
        raise InputError(
            "only a Defense or a Detector can be saved, or a Flax model with its weights, and this "
            f"is a {type(defense).__name__}; save that with its own library"
        )
    refuse_public_secrets(defense)
    write_checkpoint(folder, defense, {})


def _refuse_needless_model(source: str | os.PathLike[str], model: Any) -> None:
    if models_in(model):
        raise InputError(f"{source} is a whole model by itself; leave out `model`")


def _read(folder: str | os.PathLike[str], model: Any, *kinds: type) -> tuple[Any, dict[str, Any]]:
    """Read a model's file, a checkpoint, or that of a run. It must hold one of `kinds`."""
    if names_a_model_file(folder):
        _refuse_needless_model(folder, model)
        return open_model_file(folder), {}
    if (Path(folder, MODEL_FOLDER) / MANIFEST).is_file():
        folder = Path(folder, MODEL_FOLDER)
    found, notes = read_checkpoint(folder, models_in(model))
    if not isinstance(found, kinds):
        raise InputError(f"{folder} holds a {type(found).__name__}, not a defense")
    refuse_public_secrets(found)
    return found, notes


def fitted_shape(defense: Defense) -> tuple[int, ...] | None:
    """The shape of the images that a guard's detector was fitted to, if it records one."""
    shape = getattr(getattr(defense, "detector", None), "_image_shape", None)
    return shape and tuple(shape)


def photo_notes(fit: ResizeAndCrop | None, shape: Sequence[int]) -> dict[str, Any]:
    """The notes by which a checkpoint remembers the resizing and cropping that a user chose."""
    return {"photos": {"shape": shape, **dataclasses.asdict(fit)}} if fit else {}


def _card(defense: Defense, notes: dict[str, Any]) -> Card | None:
    """How to prepare photos for a saved defense: as its notes say, or as its named model does."""
    if "photos" in notes:
        photos: dict[str, Any] = {
            name: tuple(x) if isinstance(x, list) else x for name, x in notes["photos"].items()
        }
        shape = photos.pop("shape")
        return Card.of(ResizeAndCrop(**photos), shape, notes.get("class_names", ()))
    # Skip a card of another size than the detector was fitted to, as an extractor's may be.
    cards = (source.card for source in named_sources(defense))
    return next((card for card in cards if fitted_shape(defense) in (None, card.shape)), None)


def open_saved(folder: str | os.PathLike[str], model: Any = None) -> Opened:
    """Open a saved defense, with what its checkpoint says of its classes and its images."""
    defense, notes = _read(folder, model, Defense)
    with naming_damage(Path(folder)):
        card = _card(defense, notes)
    return Opened(defense, notes.get("class_names", ()), card)


def load(folder: str | os.PathLike[str], *, features: bool = False, model: Any = None) -> Any:
    """Open a saved defense or detector, an ONNX or Keras file, or a timm or Hugging Face model.

    A checkpoint's files are checked against their digests. If it holds a class of your own, import
    that class first. A model by name is downloaded by the Hub's own client, so `HF_HOME`,
    `HF_TOKEN` and `HF_HUB_OFFLINE` apply. Code that ships with such a model is never run.

    Args:
        folder: A checkpoint, or the folder of `jaxdef train` or `detection`; or `timm:NAME`,
            `hf:NAME`, or such a model's folder. These are read from safetensors alone. Or
            `FILE.onnx`, with `:OUTPUT` after it if its scores' output must be named. Or
            `FILE.keras`, which may hold only Keras's own layers.
        features: Also accept a timm or Hugging Face model that has no trained head. Its features
            then stand for logits, which suits a detector's extractor and nothing else.
        model: Your own model, if the checkpoint was made with one; or a list or mapping of them,
            in any order. For a Flax model whose weights were saved, pass the module untrained.
            A timm or Hugging Face model need not be passed, since the checkpoint names it.
            A detector suits only the model that it was fitted on, so each model is checked: its
            scores on two fixed images to within 2% of their range, its weights to within 10⁻⁵, or
            a `BlackBox`'s version. If no check applies, `load` warns.

    Returns:
        The `Defense` or `Detector`. It takes pixels in [0, 1], and resizes nothing.

    Raises:
        InputError: The checkpoint is damaged or of a newer format, or `model` is missing, wrong
            or not needed.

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
    _refuse_needless_model(folder, model)
    return as_defense(open_named(folder, needs_head=not features).module)
