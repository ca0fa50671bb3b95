"""A timm or Hugging Face model's answers for photos of any size."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import softmax

from jaxdef.adapters import as_defense
from jaxdef.core.defense import Defense, name_of_class
from jaxdef.core.errors import InputError
from jaxdef.data.image_file import read_image
from jaxdef.engine.predict import predict
from jaxdef.interop.named import open_named
from jaxdef.interop.named.card import Card


def _read(card: Card, path: Path) -> np.ndarray:
    pixels = read_image(path)
    try:
        return card.fit(pixels)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def classify_photos(spec: str, paths: Sequence[Path]) -> tuple[Defense, list[tuple[str, float]]]:
    """The model, and each photo's class with its probability."""
    named = open_named(spec)
    defense = as_defense(named.module)
    verdict = predict(defense, np.stack([_read(named.card, path) for path in paths]))
    labels = [name_of_class(label, named.card.class_names) for label in verdict.label.tolist()]
    return defense, list(zip(labels, softmax(verdict.scores, -1).max(-1).tolist(), strict=True))
