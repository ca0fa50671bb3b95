"""`fit`, which makes a detector from a method and examples, and the detector that it returns."""

import os
import zlib
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters import Model
from jaxdef.adapters.checkpoints import models_in, read_checkpoint, write_checkpoint
from jaxdef.adapters.model_records import holds_users_model
from jaxdef.adapters.refresh import refresh_model
from jaxdef.core.defense import Detector
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images
from jaxdef.core.metrics import area_under_roc
from jaxdef.core.pytree import RETIRED_CLASSES, static
from jaxdef.defenses.guard import Guard
from jaxdef.detectors.bank import measurer
from jaxdef.detectors.heads import ADVERSARIAL, Head, fit_head
from jaxdef.detectors.method import INCONSISTENT, Choice, Chosen, Method
from jaxdef.models.layers import Variables
from jaxdef.search.predict import map_images
from jaxdef.training.recipe import Recipe

Table = dict[str, np.ndarray]
"""A method's groups, with a row for each image."""

HEAD_RECIPE = Recipe(15, 128, "adam", 0.003, weight_decay=5e-3)


class FittedDetector(Detector, saved_as="fitted-detector"):
    """What `fit` returns: a method's chosen features, and a head that scores them.

    Example:
        >>> clean = train.images[:64]
        >>> detector = jaxdef.detectors.fit(jaxdef.detectors.Activations(model), clean, 1 - clean)
        >>> guard = detector.calibrate(model, train.images[64:128], false_alarms=0.05)
        >>> jaxdef.predict(guard, images).margins.shape
        (16, 1)
    """

    _features: Chosen
    _mean: np.ndarray
    _deviation: np.ndarray
    _params: Variables
    _image_shape: tuple[int, ...] | None = static(default=None)
    """Set if it holds a user's model, which a checkpoint then tries on images of this shape."""

    @property
    def chosen(self) -> tuple[str, ...]:
        """The names of the method's groups that it uses."""
        return self._features.names

    def __call__(self, key: Array, images: Array) -> Array:
        return Head(self._mean, self._deviation, self._params)(self._features(key, images))

    def score(self, images: ArrayLike, *, seed: int = 0) -> np.ndarray:
        """Score images, in batches.

        Args:
            images: NHWC, as uint8 or as floats in [0, 1].
            seed: For a method that draws random numbers.

        Returns:
            A number for each image, higher if it looks adversarial.
        """
        images = check_images(images)
        refresh_model(self, images.shape[1:], gradient=False)
        return map_images(self, images, jax.random.key(seed))

    def calibrate(
        self, model: Model, clean_images: ArrayLike, false_alarms: float = 0.05, *, seed: int = 0
    ) -> Guard:
        """Put the detector in front of a model.

        Args:
            model: The classifier to be guarded.
            clean_images: Normal images that fitting never saw.
            false_alarms: The share of them to reject.
            seed: For a method that draws random numbers.

        Returns:
            A `Guard`, which abstains on the images that the detector flags.
        """
        return Guard.calibrated(model, self, clean_images, false_alarms, seed=seed)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the detector, with its built-in networks, as `jaxdef.save` does.

        Args:
            folder: A path that does not exist yet, or an empty folder.
        """
        write_checkpoint(folder, self, {})

    @classmethod
    def restore(cls, folder: str | os.PathLike[str], *, model: Any = None) -> Self:
        """Open a saved detector.

        Args:
            folder: Where `save` wrote it.
            model: Your own model or models, if it was fitted on any, as in `jaxdef.load`.

        Returns:
            The detector.
        """
        detector, _ = read_checkpoint(folder, models_in(model))
        if not isinstance(detector, cls):
            raise InputError(f"{folder} holds a {type(detector).__name__}, not a fitted detector")
        return detector


# The class that the first checkpoints name.
RETIRED_CLASSES["learned-detector"] = lambda features, mean, deviation, params: FittedDetector(
    features, mean, deviation, params
)


def side_by_side(table: Table, choice: Choice) -> np.ndarray:
    """Concatenate the chosen groups into one array of features."""
    return np.concatenate([table[name] for name in choice], -1)


def choices_of(method: Method, table: Table) -> list[Choice]:
    """The sets of groups that a method offers, given a table of its features."""
    return method.choices(tuple(name for name in sorted(table) if name != INCONSISTENT))


def fit_choice(
    kind: str, choice: Choice, normal: Table, adversarial: Table, recipe: Recipe, seed: int
) -> Head:
    """Fit a head of this kind to one choice of groups."""
    features = [side_by_side(table, choice) for table in (normal, adversarial)]
    normal_kinds = normal.get(INCONSISTENT, np.zeros(len(features[0]))).ravel()
    labels = np.concatenate([normal_kinds, np.full(len(features[1]), ADVERSARIAL)])
    return fit_head(kind, np.concatenate(features), labels.astype(np.int32), recipe, seed)


def rows_of(table: Table, rows: Any) -> Table:
    return {name: group[rows] for name, group in table.items()}


def _checked(method: Method, table: Any) -> Table:
    """Refuse a method's output unless it is a table."""
    if not isinstance(table, dict) or any(group.ndim != 2 for group in table.values()):
        raise InputError(
            f"{type(method).__name__} must return a dict of arrays of shape (images, width)"
        )
    return table


def _quarter_of_sources(clean: np.ndarray, seed: int) -> np.ndarray:
    """A mask of the rows of a quarter of the source images, so that none is on both sides."""
    numbers: dict[int, int] = {}
    source = [numbers.setdefault(zlib.crc32(x.tobytes()), len(numbers)) for x in clean]
    if len(numbers) < 2:
        source = [*range(len(clean))]
    return np.random.default_rng(seed).permutation(max(source) + 1)[source] % 4 == 0


def fit(
    method: Method,
    clean: ArrayLike,
    adversarial: ArrayLike,
    *,
    noisy: ArrayLike | None = None,
    recipe: Recipe = HEAD_RECIPE,
    seed: int = 0,
) -> FittedDetector:
    """Learn to tell adversarial images from clean and noisy ones.

    Row i of each array is made from the same source image, which the model should not have
    trained on. A quarter of the sources choose among the method's settings, such as its layer;
    the detector is then fitted to all. The features are standardised before the head sees them.

    Args:
        method: What to measure in each image, such as `PRD` or `LID`.
        clean: At least 8 normal images.
        adversarial: An example made from each, as by `make_triples`.
        noisy: Copies with random noise as strong as the attack, so that noise raises no alarm.
        recipe: How to train an MLP head.
        seed: For the split, the head's first weights and a random method's draws.

    Returns:
        The detector, whose `calibrate` makes a defense of it.

    Example:
        >>> clean = train.images[:64]
        >>> adversarial = jaxdef.craft(
        ...     jaxdef.attacks.FGSM(), model, clean, train.labels[:64], jaxdef.Linf(0.1)
        ... )
        >>> detector = jaxdef.detectors.fit(jaxdef.detectors.Activations(model), clean, adversarial)
        >>> detector.score(images).shape
        (16,)

    Reference:
        Gao, Lin, Yang and Sang, "Towards Black-box Adversarial Example Detection: A Data
        Reconstruction-based Method", 2023, Algorithm 1.
    """
    if not isinstance(method, Method):
        raise InputError(f"the method is a {type(method).__name__}; pass a detectors.Method")
    sets = [check_images(x) for x in (adversarial, clean, *([] if noisy is None else [noisy]))]
    if len({x.shape for x in sets}) > 1 or len(sets[0]) < 8:
        raise InputError(
            f"the sets of images have shapes {', '.join(str(x.shape) for x in sets)}; give each "
            "one row for each source image, and at least 8"
        )
    measure = measurer({"only": method}, sets[1], seed)
    attacked, *normals = (_checked(method, measure(images)["only"]) for images in sets)
    normal = {name: np.concatenate([table[name] for table in normals]) for name in attacked}
    held = _quarter_of_sources(sets[1], seed)

    def part(rows: np.ndarray) -> tuple[Table, Table]:
        return rows_of(normal, np.tile(rows, len(normals))), rows_of(attacked, rows)

    def validated(choice: Choice) -> float:
        """The AUC on the held-out quarter, of a head that was fitted to the rest."""
        head = fit_choice(method.head, choice, *part(~held), recipe, seed)
        return area_under_roc(*(head.scores(side_by_side(x, choice)) for x in part(held)))

    choices = choices_of(method, attacked)
    best = max(choices, key=validated) if len(choices) > 1 else choices[0]
    head = fit_choice(method.head, best, normal, attacked, recipe, seed)
    shape = sets[0].shape[1:] if holds_users_model(method) else None
    return FittedDetector(Chosen(method, best), *head, shape)
