"""Writes and reads checkpoints of trees that may hold a user's models.

A checkpoint holds no code, so such a model is stored as a placeholder that describes it
(`model_records`). On reading, the user passes the model again, and it is checked against that
description (`model_matching`). A timm or Hugging Face model is opened by its recorded name.
`jaxdef.storage.checkpoints.folder` describes the files.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxdef.adapters.conversion import is_model_with_weights
from jaxdef.adapters.model_matching import ModelMatcher
from jaxdef.adapters.model_records import ModelRecorder
from jaxdef.core.errors import InputError
from jaxdef.storage.checkpoints.codec import decode, encode
from jaxdef.storage.checkpoints.folder import Encoded, naming_damage, read_encoded, write_encoded

MODEL_FOLDER = "model"
"""Where, inside a run's folder, a command saves the checkpoint that it produces."""


def models_in(model: Any) -> Sequence[Any]:
    """The `model` argument of `jaxdef.load` as a list. It may be None, one model, or several."""
    if model is None:
        return []
    if isinstance(model, Mapping):
        return list(model.values())
    are_several = isinstance(model, list | tuple) and not is_model_with_weights(model)
    return model if are_several else [model]


def write_checkpoint(folder: str | os.PathLike[str], tree: Any, notes: dict[str, Any]) -> None:
    """Save `tree` to a new folder, which appears whole or not at all. `notes` must be JSON."""
    structure, arrays = encode(tree, ModelRecorder(tree))
    write_encoded(folder, Encoded(structure, arrays, notes))


def read_checkpoint(
    folder: str | os.PathLike[str], models: Sequence[Any] = (), *, must_use_models: bool = True
) -> tuple[Any, dict[str, Any]]:
    """Return a saved tree and its notes. The tree's classes must have been imported.

    Args:
        folder: the checkpoint.
        models: the user's models, which replace its placeholders. Their order does not matter.
        must_use_models: whether it is an error to pass models to a checkpoint that needs none.
    """
    folder = Path(folder).resolve()
    structure, arrays, notes = read_encoded(folder)
    matcher = ModelMatcher(models)
    with naming_damage(folder):
        tree = decode(structure, arrays, matcher)
        if must_use_models and models and matcher.why_unused:
            raise InputError(matcher.why_unused)
    return tree, notes
