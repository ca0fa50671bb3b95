"""Fitting the MRD detector to one model, for `jaxdef guard` and the detection study's `mrd` row."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdef.core.defense import ABSTAIN, Defense
from jaxdef.core.errors import InputError
from jaxdef.core.metrics import Estimate, allowing_for_unseen, mean_of, proportion
from jaxdef.core.threats import Linf
from jaxdef.data.dataset import Split, in_memory
from jaxdef.defenses import Guard, train_madry
from jaxdef.detectors import MRD, FittedDetector, Method, Triples, fit, mixed_triples
from jaxdef.report.results import Results
from jaxdef.search.predict import predict
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import train

RunStage = Callable[..., Any]
"""Runs a cached step. It takes a name, a function and its arguments, as `Study.cached` does."""

FEWEST_IMAGES = 100
SURROGATE_RECIPE = Recipe(3, 128, learning_rate=0.03, weight_decay=0.02, shift=2, flip=True)
_HEAD_RECIPE = Recipe(8, 128, "adam", 0.002, weight_decay=1e-3)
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


def fit_to_mixture(method: Method, triples: Triples, seed: int) -> FittedDetector:
    """Fit one detector to the triples of many attacks, as `mixed_triples` makes them."""
    if len(triples.source) < 8:
        raise InputError(
            f"only {len(triples.source)} examples fooled the model on images that it gets right; "
            "check its accuracy on these data, or raise the radius"
        )
    return fit(
        method,
        triples.clean,
        triples.adversarial,
        noisy=triples.noisy,
        recipe=_HEAD_RECIPE,
        seed=seed,
    )


def _share(hits: Any, source: np.ndarray) -> Estimate:
    """The rate of `hits`, counting each source image once however many examples it gave."""
    _, rows = np.unique(source, return_inverse=True)
    shares = np.bincount(rows, hits) / np.bincount(rows)
    return allowing_for_unseen(mean_of(shares), len(shares))


def guard_and_measure(
    stage: RunStage,
    model: Defense,
    images: Split,
    surrogates: Sequence[Defense],
    radius: float,
    false_alarms: float,
    seed: int,
) -> tuple[Guard, Results]:
    """Fit MRD to a model, put it in front, and measure its detection rate and false alarms.

    60% of the images fit the detector, 20% set its threshold, and 20% measure it.
    """
    order = np.random.default_rng(seed).permutation(len(images))
    fifth = len(order) // 5
    test, calibration, fitting = (images[x] for x in np.split(order, [fifth, 2 * fifth]))

    def triples(name: str, split: Split, sources: Sequence[Defense]) -> Triples:
        return stage(
            f"examples-{name}",
            mixed_triples,
            model,
            split.pixels,
            split.labels,
            radius,
            surrogates=sources,
            seed=seed,
        )

    made = triples("fitting", fitting, surrogates)
    detector = stage("detector", fit_to_mixture, MRD(model), made, seed)
    guard = detector.calibrate(model, calibration.pixels, false_alarms, seed=seed)

    results = Results()
    labels = predict(guard, test.pixels).label
    correct = predict(model, test.pixels).label == test.labels
    results.add("model", "clean", "none", "clean_accuracy", proportion(correct))
    results.add("mrd", "clean", "none", "clean_accuracy", proportion(labels == test.labels))
    results.add("mrd", "clean", "none", "false_alarm_rate", proportion(labels == ABSTAIN))
    made = triples("test", test, surrogates)
    if len(made.source):
        shown = {"noise_alarm_rate": made.noisy, "detection_rate": made.adversarial}
        for metric, pixels in shown.items():
            rejected = predict(guard, pixels).label == ABSTAIN
            results.add("mrd", "white-box", "mixture", metric, _share(rejected, made.source))
    results.warnings.append(
        "The detection rate is for the attacks that the detector learnt from, on other images. "
        "An attacker who aims at the guard itself can evade it."
    )
    if not surrogates:
        results.warnings.append(
            "The detector has seen no transferred examples, so it will catch fewer of them. Pass "
            "--surrogates, or data with a training split."
        )
    if fifth * false_alarms < 5:
        results.warnings.append(
            f"Only {fifth} images set the threshold, so the share of false alarms is rough."
        )
    return guard, results
