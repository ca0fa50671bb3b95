"""Opens a model that the user has named or passed, and gives it an identity for the stage cache.

This takes two steps, since the data depend on the model and the identity depends on the data.
`load_model` gives what is needed to read the data, and `open_model` tries the model on them.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdef.adapters import as_defense
from jaxdef.adapters.access import count_classes, counts_queries
from jaxdef.adapters.behaviour import Behaviour
from jaxdef.adapters.conversion import is_model_with_weights
from jaxdef.adapters.named import is_named, open_named
from jaxdef.adapters.named.card import Card, describe_shape
from jaxdef.adapters.normalisation import Normalisation, with_normalisation
from jaxdef.adapters.onnx import name_of_onnx_file, names_onnx_file
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.secrecy import repeatable
from jaxdef.diagnostics.pixels import check_channels_are_last
from jaxdef.loading.specs import name_of_function, names_a_function, open_defense
from jaxdef.storage.fingerprints.digests import digest_of_file


class EvaluatedModel(NamedTuple):
    """A model or a source of an evaluation."""

    name: str
    defense: Defense
    class_names: Sequence[str] = ()
    card: Card | None = None
    """The image size and preprocessing of a timm or Hugging Face model, or of a guard."""
    file: str | None = None
    """The Python file whose function built it, if one did."""
    identity: Any = None
    """From `open_model`: something for the stage cache to hash, which changes with the model."""
    warnings: tuple[str, ...] = ()


def load_model(spec: Any, normalisation: Normalisation | None = None) -> EvaluatedModel:
    """Load what `--model` takes, with `normalisation` in front, or wrap a model in memory."""

    def adapted(model: Any) -> Defense:
        return with_normalisation(model, normalisation) if normalisation else as_defense(model)

    if not isinstance(spec, str):
        own = spec[0] if is_model_with_weights(spec) else spec
        name = getattr(own, "__name__", None) or type(own).__name__
        return EvaluatedModel("model" if name == "<lambda>" else name, adapted(spec))
    if is_named(spec):
        named = open_named(spec)
        return EvaluatedModel(named.name, adapted(named.module), named.card.class_names, named.card)
    model, class_names, card = open_defense(spec)
    if names_a_function(spec):
        return EvaluatedModel(name_of_function(spec), adapted(model), file=spec.rpartition(":")[0])
    name = name_of_onnx_file(spec) if names_onnx_file(spec) else Path(spec).resolve().name
    return EvaluatedModel(name.removesuffix(".keras"), adapted(model), class_names, card)


def _check_size(model: EvaluatedModel, card: Card, shape: tuple[int, ...]) -> tuple[str, ...]:
    """Warn if the images are not of the size that the card names, or refuse if the model fails."""
    mismatch = (
        f"{model.name} was made for {describe_shape(card.shape)}, and the data are "
        f"{describe_shape(shape)}"
    )
    try:
        count_classes(model.defense, shape)
    except InputError as error:
        if shape == card.shape:
            raise
        raise InputError(f"{mismatch}; bring the data to that size") from error
    return () if shape == card.shape else (f"{mismatch}, so its accuracy may be lower.",)


def open_model(model: EvaluatedModel, images: np.ndarray) -> EvaluatedModel:
    """Check that a loaded model takes images like these, and identify it by its behaviour."""
    defense = repeatable(model.defense)
    identity: Any = Behaviour(defense, images)
    if model.card is not None:
        warnings = _check_size(model, model.card, images.shape[1:])
        return model._replace(defense=defense, identity=identity, warnings=warnings)
    check_channels_are_last(defense, images.shape)
    count_classes(defense, images.shape[1:])
    if model.file and counts_queries(defense):
        # A BlackBox is never probed, so add its file, which may be edited without a new version.
        identity = identity, digest_of_file(model.file)
    return model._replace(defense=defense, identity=identity)
