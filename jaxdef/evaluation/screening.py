"""A defense's answers for image files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.special import softmax

from jaxdef.adapters import as_defense
from jaxdef.adapters.access import count_classes
from jaxdef.adapters.named import is_named, open_named
from jaxdef.adapters.named.card import Card
from jaxdef.adapters.saved import load_with_class_names
from jaxdef.adapters.source import names_a_function, open_defense
from jaxdef.core.defense import Defense, name_of_class
from jaxdef.core.errors import InputError
from jaxdef.core.images import to_bytes
from jaxdef.data.folders import photos_below
from jaxdef.data.image_file import is_gray, read_image
from jaxdef.defenses import Guard
from jaxdef.engine.predict import predict


def _channels_for(defense: Defense, path: Path) -> int:
    """A gray picture may be saved in colour, and the reverse; the model decides."""
    image = read_image(path)
    height, width, own = image.shape
    try:
        count_classes(defense, image.shape)
        return own
    except InputError as error:
        refusal = InputError(f"{path}: {error}")
    if not is_gray(image):
        raise refusal
    try:
        count_classes(defense, (height, width, 4 - own))
        return 4 - own
    except InputError:
        raise refusal from None


def describe_score(defense: Defense) -> str:
    if isinstance(defense, Guard):
        return f"The score is the detector's, which rejects above {defense.threshold:.4f}."
    return "The score is the probability of the leading class."


def image_files(paths: Sequence[Path]) -> Iterator[Path]:
    """Each file, and the images in and below each folder."""
    for path in paths:
        if not (found := [*photos_below(path)] if path.is_dir() else [path]):
            raise InputError(f"{path} holds no image files")
        yield from found


def _fitted_shape(defense: Defense) -> tuple[int, ...] | None:
    """That of a guard's images, if it holds a user's model, which might take any."""
    shape = getattr(getattr(defense, "detector", None), "_image_shape", None)
    return shape and tuple(shape)


def open_for_screening(
    spec: str, own_models: Sequence[str]
) -> tuple[Defense, Sequence[str], Card | None]:
    """The defense, its classes' names, and the preprocessing of the model by name that it holds."""
    if own_models and (is_named(spec) or names_a_function(spec)):
        raise InputError(f"{spec} is a whole model by itself; leave out --victim")
    if is_named(spec):
        named = open_named(spec)
        return as_defense(named.module), named.card.class_names, named.card
    if not own_models:
        return *open_defense(spec), None
    by_name = {x: open_named(x, needs_head=False) for x in own_models if is_named(x)}
    models = [by_name[x].module if x in by_name else open_defense(x)[0] for x in own_models]
    defense, class_names = load_with_class_names(spec, models)
    # An extractor, or a model whose data were cropped otherwise, did not get its own size.
    cards = (x.card for x in by_name.values() if _fitted_shape(defense) in (None, x.card.shape))
    return defense, class_names, next(cards, None)


def _read(card: Card, path: Path) -> np.ndarray:
    pixels = read_image(path)
    try:
        return card.fit(pixels)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _untouched_or_fitted(card: Card, path: Path) -> np.ndarray:
    pixels = read_image(path, card.shape[2])
    return pixels if pixels.shape == card.shape else _read(card, path)


def _of_one_size(defense: Defense, paths: Sequence[Path]) -> Iterator[np.ndarray]:
    channels, first = _channels_for(defense, paths[0]), None
    for path in paths:
        image = read_image(path, channels)
        if image.shape != (first := first or image.shape):
            sizes = ["{1}×{0}".format(*x) for x in (image.shape, first)]
            raise InputError(
                f"{path} is {sizes[0]} and {paths[0]} is {sizes[1]}; pass images of one size"
            )
        yield image


def screen(
    defense: Defense,
    class_names: Sequence[str],
    paths: Sequence[Path],
    seed: int,
    card: Card | None,
) -> list[tuple[str, float]]:
    if card is None:
        images = np.stack([*_of_one_size(defense, paths)])
    elif isinstance(defense, Guard):
        # As `load_data` gave them to the detector; an example of the model's size stays untouched.
        images = np.stack([to_bytes(_untouched_or_fitted(card, path)) for path in paths])
    else:
        images = np.stack([_read(card, path) for path in paths])
    if (shape := _fitted_shape(defense)) and shape != images.shape[1:]:
        raise InputError(
            f"{paths[0]} has shape {images.shape[1:]}, and the detector was fitted to {shape}. Its "
            "scores mean nothing at another size; resize and crop the images as its data were"
        )
    verdict = predict(defense, images, seed=seed)
    if isinstance(defense, Guard):
        scores = defense.threshold - verdict.margins[:, -1]
    else:
        scores = softmax(verdict.scores, -1).max(-1)
    labels = [name_of_class(label, class_names) for label in verdict.label.tolist()]
    return list(zip(labels, scores.tolist(), strict=True))
