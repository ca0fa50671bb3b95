"""Screens image files with a defense, for `jaxdef predict`: a label and a score for each.

An image of the model's size keeps every pixel. Any other is resized only if the model has a card
that says how, since another way of resizing would change what a detector looks for.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax import Array
from scipy.special import softmax

from jaxdef.adapters import as_defense
from jaxdef.adapters.access import count_classes
from jaxdef.adapters.channels import channels_taken
from jaxdef.adapters.named import is_named, open_named
from jaxdef.adapters.named.card import Card
from jaxdef.adapters.normalisation import Normalisation, with_normalisation
from jaxdef.core.defense import Defense, name_of_class
from jaxdef.core.errors import InputError
from jaxdef.data.colour import is_gray, with_channels
from jaxdef.data.image_file import read_header, read_image
from jaxdef.data.listing import Found, find_images
from jaxdef.data.photos import channels_of
from jaxdef.data.rows import Rows, in_threads
from jaxdef.data.safe_reading import naming
from jaxdef.defenses import Guard
from jaxdef.loading.opened import Opened
from jaxdef.loading.saved import fitted_shape, open_saved
from jaxdef.loading.specs import names_a_users_model, open_defense, open_own_model
from jaxdef.search.predict import Stream, batch_width, map_images, mesh_for, stream_key

# Files are screened in chunks, so that memory does not grow with their number. A chunk has as many
# whole batches as both limits allow, and at least one.
_CHUNK_BYTES, _CHUNK_IMAGES = 32 * 2**20, 2048
# Probabilities that were rounded to half precision may miss a sum of 1 by this much.
_SUM_TOLERANCE = 0.01


def describe_score(defense: Defense) -> str:
    """A sentence that tells the user what the printed score means for this defense."""
    if isinstance(defense, Guard):
        return f"The score is the detector's, which rejects above {defense.threshold:.4f}."
    return "The score is the probability of the leading class."


def image_files(paths: Sequence[Path]) -> Found:
    """The files among `paths`, and the images in and below each folder among them."""
    whole = Found()
    for path in paths:
        found = find_images(path) if path.is_dir() else Found([path])
        if not found.images:
            raise InputError(f"{path} holds no image files")
        whole.images += found.images
        whole.left_out += found.left_out
    return whole


def open_for_screening(
    spec: str, own_models: Sequence[str], normalisation: Normalisation | None = None
) -> Opened:
    """Open `--model`, with its classes' names and any card to resize by.

    `own_models` are those of `--victim`. A checkpoint holds no code, so a guard around a user's own
    model needs that model again.
    """
    if own_models and (is_named(spec) or names_a_users_model(spec)):
        raise InputError(f"{spec} is a whole model by itself; leave out --victim")
    if normalisation and names_a_users_model(spec):
        return Opened(with_normalisation(open_defense(spec).defense, normalisation))
    if normalisation and not own_models:
        raise InputError(f"{spec} normalises its pixels itself; leave out --normalise")
    if is_named(spec):
        named = open_named(spec)
        return Opened(as_defense(named.module), named.card.class_names, named.card)
    if not own_models:
        return open_defense(spec)
    models = [
        open_named(x, needs_head=False).module if is_named(x) else open_own_model(x)
        for x in own_models
    ]
    if normalisation:  # The first is the victim, and any other an extractor.
        models[0] = with_normalisation(models[0], normalisation)
    return open_saved(spec, models)


def _read_resized(card: Card, path: Path) -> np.ndarray:
    image = read_image(path)
    with naming(path):
        return card.fit_in_own_type(image)


def _read_unresized(channels: int, path: Path) -> np.ndarray:
    """Read an image with so many channels. A gray one may be saved in colour, and the reverse."""
    image = read_image(path)
    if channels == 1 and not is_gray(image):
        raise InputError(f"{path}: the image is in colour, but the model takes gray; convert it")
    return with_channels(image, channels)


def _channels_for(defense: Defense, paths: Sequence[Path]) -> int:
    """How many channels to give the defense, going by what it takes and what the files have."""
    fitted = fitted_shape(defense)
    if fitted:
        return fitted[2]
    height, width, channels = read_image(paths[0]).shape
    if channels == 1:  # A model that takes either kind needs colour if any later file has it.
        channels = channels_of(paths)
    return channels_taken(defense, (height, width, channels))


class _Files(Rows):
    """Image files as a lazy array, whose rows are decoded in the form that a defense takes."""

    def __init__(self, paths: Sequence[Path], defense: Defense, card: Card | None) -> None:
        self._paths, self._resizes = paths, card is not None
        self._prepare: Callable[[Path], np.ndarray]
        if card:
            self._prepare = partial(_read_resized, card)
        else:
            self._prepare = partial(_read_unresized, _channels_for(defense, paths))
        first = self._prepare(paths[0])
        super().__init__(paths[0], (len(paths), *first.shape), first.dtype)

    def _refuse_size(self, path: Path, height: int, width: int) -> None:
        raise InputError(
            f"{path} is {width}×{height} and {self._paths[0]} is {self.shape[2]}×{self.shape[1]}; "
            "pass images of one size"
        )

    def _decoded(self, number: int) -> np.ndarray:
        image = self._prepare(self._paths[number])
        if image.shape != self.shape[1:]:
            self._refuse_size(self._paths[number], *image.shape[:2])
        return image

    def _read(self, numbers: list[int]) -> Iterator[np.ndarray]:
        return in_threads(self._decoded, numbers, ahead=16)

    def check_headers(self, tell: Callable[[str], None]) -> None:
        """Refuse files of another size before any is screened. `tell` is given notes."""
        for path in self._paths:
            header = read_header(path)
            if header.has_more_frames:
                tell(f"Only the first frame of {path} is screened.")
            size = header[:2]
            if not self._resizes and sorted(size) != sorted(self.shape[1:3]):  # EXIF may turn it.
                self._refuse_size(path, *size)


def _check_shape(defense: Defense, path: Path, shape: tuple[int, ...]) -> None:
    """Refuse images that the defense fails on, or that its detector was not fitted to."""
    try:
        count_classes(defense, shape)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    fitted = fitted_shape(defense)
    if fitted and fitted != shape:
        raise InputError(
            f"{path} has shape {shape}, and the detector was fitted to {fitted}. Its scores mean "
            "nothing at another size; resize and crop the images as its data were"
        )


def _key_for(seed: int | None) -> Array:
    """The key for a random defense. With no seed it is secret, so no attacker can foresee it."""
    if seed is not None:
        return stream_key(seed, Stream.CLEAN)
    words = np.array([secrets.randbits(32), secrets.randbits(32)], np.uint32)
    return jax.random.wrap_key_data(jax.numpy.asarray(words), impl="threefry2x32")


def _chunk_size(defense: Defense, files: _Files) -> int:
    """How many files to decode and screen at a time."""
    first = files[0]
    like_all = np.broadcast_to(first, files.shape)
    width = batch_width(None, like_all, mesh_for(defense))
    return width * max(min(_CHUNK_BYTES // first.nbytes, _CHUNK_IMAGES) // width, 1)


def _leading_probabilities(scores: np.ndarray) -> np.ndarray:
    """Take the softmax of logits, and leave the rows that are probabilities already."""
    are_probabilities = (scores.min(-1) >= 0) & np.isclose(scores.sum(-1), 1, atol=_SUM_TOLERANCE)
    return np.where(are_probabilities, scores.max(-1), softmax(scores, -1).max(-1))


def screen(
    defense: Defense,
    class_names: Sequence[str],
    paths: Sequence[Path],
    seed: int | None,
    card: Card | None,
    tell: Callable[[str], None],
) -> Iterator[tuple[str, float]]:
    """Yield each file's label and score, once every header is checked. `tell` is given notes."""
    files, key = _Files(paths, defense, card), _key_for(seed)
    _check_shape(defense, paths[0], files.shape[1:])
    files.check_headers(tell)
    size = _chunk_size(defense, files)
    # The last chunk is batched as the others are, so that one compiled program serves all.
    like = np.broadcast_to(files[0], files[:size].shape)
    for first in range(0, len(files), size):
        images = np.asarray(files[first : first + size])
        verdict = map_images(defense, images, key, like=like, first=first)
        del images  # Before the next chunk is read.
        if isinstance(defense, Guard):
            scores = defense.threshold - verdict.margins[:, -1]
        else:
            scores = _leading_probabilities(verdict.scores)
        labels = [name_of_class(label, class_names) for label in verdict.label.tolist()]
        yield from zip(labels, scores.tolist(), strict=True)
