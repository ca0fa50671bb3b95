"""What `jaxdef guard` shares with the detection study's `mrd` row: surrogates and the head."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.threats import Linf
from jaxdef.data.dataset import Split, in_memory
from jaxdef.defenses import train_madry
from jaxdef.detectors import FittedDetector, Method, Triples, fit
from jaxdef.search.predict import predict
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import train

RunStage = Callable[..., Any]
"""Runs a cached step. It takes a name, a function and its arguments, as `Study.cached` does."""

SURROGATE_RECIPE = Recipe(3, 128, learning_rate=0.03, weight_decay=0.02, shift=2, flip=True)
HEAD_RECIPE = Recipe(8, 128, "adam", 0.002, weight_decay=1e-3)
# Added to the seed. It exceeds the offsets of a study's other networks, the attacker's among them.
_SURROGATE_SEED = 16
# In a network that has learnt anything, some logit varies over images by more than this.
_MIN_LOGIT_RANGE = 0.05
# The surrogates train on at most as many pixel values as CIFAR-10 has.
_MAX_TRAINING_VALUES = 50_000 * 32 * 32 * 3


def train_surrogates(
    stage: RunStage, images: Split, classes: int, radius: float, recipe: Recipe, seed: int
) -> list[Defense]:
    """Train the defender's two small surrogates, the second adversarially.

    Examples that transfer from them teach the detector what black-box attacks look like.
    """
    most = _MAX_TRAINING_VALUES // math.prod(images.pixels.shape[1:])
    if len(images) > most:
        images = images[np.sort(np.random.default_rng(seed).permutation(len(images))[:most])]
    images = in_memory(images)
    data = images.pixels, images.labels

    def trained(name: str, trainer: Any, *threat: Linf, **options: Any) -> Defense:
        """Train a `small-cnn`, or a `fast-cnn-narrow` if that learns nothing.

        With many classes or a wide radius, all of `small-cnn`'s ReLUs may die.
        """
        for suffix, arch in (("", "small-cnn"), ("-again", "fast-cnn-narrow")):
            network = stage(
                name + suffix, trainer, *data, *threat, arch, recipe, num_classes=classes, **options
            )
            if np.ptp(predict(network, images.pixels[:64]).scores, 0).max() > _MIN_LOGIT_RANGE:
                break
        return network

    return [
        trained("train-own-nt", train, seed=seed + _SURROGATE_SEED),
        trained(
            "train-own-at", train_madry, Linf(radius), seed=seed + _SURROGATE_SEED + 1, steps=1
        ),
    ]


def require_examples(count: int) -> None:
    """Refuse to fit a detector to too few examples."""
    if count < 8:
        raise InputError(
            f"only {count} examples fooled the model on images that it gets right; check its "
            "accuracy on these data, or raise the radius"
        )


def fit_to_mixture(method: Method, triples: Triples, seed: int) -> FittedDetector:
    """Fit one detector to the triples of many attacks, as `mixed_triples` makes them."""
    require_examples(len(triples.source))
    return fit(
        method,
        triples.clean,
        triples.adversarial,
        noisy=triples.noisy,
        recipe=HEAD_RECIPE,
        seed=seed,
    )
