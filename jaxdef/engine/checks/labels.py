"""Signs that the labels do not number the classes as the model does."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from jaxdef.core.defense import ABSTAIN
from jaxdef.core.errors import InputError

_FEWEST_IMAGES = 8
# A model that belongs to its data gets at least this far from chance toward a perfect score.
_LEAST_SKILL = 0.5
_REMEDY = "Pass --classes FILE, with the classes' names in the order of the model's outputs."


def is_jump(before: np.ndarray, after: np.ndarray, least_share: float = 0.1) -> bool:
    """Whether clearly more images are right `after`, by a sign test on those that changed."""
    gained, lost = (after & ~before).sum(), (before & ~after).sum()
    return bool(gained - lost > max(2.2 * math.sqrt(gained + lost), least_share * len(before)))


def is_near_chance(labels: np.ndarray, answers: np.ndarray, classes: int) -> bool:
    answered = answers != ABSTAIN
    if not (count := int(answered.sum())):
        return False
    labels, answers = labels[answered], answers[answered]
    shares = [np.bincount(x, minlength=classes) / count for x in (labels, answers)]
    accuracy, chance = (
        (labels == answers).mean(),
        min(max(float(shares[0] @ shares[1]), 1 / classes), 0.5),
    )
    least = chance + _LEAST_SKILL * (1 - chance)
    unlucky = NormalDist(least, math.sqrt(least * (1 - least) / count)).inv_cdf(0.05)
    return bool(accuracy < min(unlucky, chance + 0.15 * (1 - chance), 4 * chance + 0.02))


def _best_relabelling(labels: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """The labels under the one-to-one renumbering that fits best, where it fits most of a class."""
    from scipy.optimize import linear_sum_assignment

    (own, rows), (theirs, columns) = (np.unique(x, return_inverse=True) for x in (labels, answers))
    counts = np.zeros((len(own), len(theirs)), np.float32)
    np.add.at(counts, (rows, columns), answers != ABSTAIN)
    new = own.copy()
    for row, column in zip(*linear_sum_assignment(counts, maximize=True), strict=True):
        if counts[row, column] >= max(2, 0.5 * (rows == row).sum()):
            new[row] = theirs[column]
    return new[rows]


def _counts(names: Sequence[str], labels: np.ndarray, classes: int) -> str:
    if (own := len(names) or len(np.unique(labels))) == classes:
        return ""
    return f" The data have {own} class{'es' * (own != 1)} and the model has {classes} outputs."


def about_order(
    labels: np.ndarray, answers: np.ndarray, classes: int, names: Sequence[str] = ()
) -> list[str]:
    right = labels == answers

    def rise(new: np.ndarray) -> str:
        return (
            f"would raise clean accuracy from {right.mean():.1%} to {(new == answers).mean():.1%}"
        )

    if names and all(x.isdecimal() for x in names):
        numbers = np.array([int(x) for x in names])[labels]
        if (numbers == answers).sum() > right.sum() + (labels != numbers).sum() / 4:
            return [
                "The class folders are numbered in the order of their names as text, so that 10 "
                f"comes before 2. Reading the names as numbers {rise(numbers)}. Pass --classes "
                "numeric."
            ]
    for shift, words in ((-1, "Subtracting 1 from"), (1, "Adding 1 to")):
        if is_jump(right, (labels + shift == answers) & (answers != ABSTAIN), 0.25):
            return [
                f"{words} each label {rise(labels + shift)}. One of the two counts from 1, or has "
                f"a background class. {_REMEDY}"
            ]
    # Two swapped classes among ten leave a fair accuracy, but a class with none right.
    sizes, hits = (np.bincount(labels, x, classes) for x in (None, right))
    if not ((sizes > 1) & (hits < 0.25 * sizes)).any() or len(np.unique(labels)) > 5000:
        return []
    new = _best_relabelling(labels, answers)
    moved = np.unique(labels[new != labels])
    # Each class that is moved to its best place gains an image by chance.
    gain = (new == answers).sum() - right.sum() - len(moved)
    many = gain >= max(3, 0.08 * len(labels))
    # Among many classes, a few misplaced ones hardly show in the accuracy.
    mended = np.bincount(labels, new == answers, classes)
    plain = (sizes >= _FEWEST_IMAGES) & (hits <= 0.1 * sizes) & (mended >= 0.75 * sizes)
    if not (many or (plain.any() and gain > 0)) or (new == answers).mean() < 0.5:
        return []
    if not answers.std():
        return []
    moved = np.flatnonzero(plain) if plain.any() else moved
    first = f"{moved[0]} ({names[moved[0]]})" if names else moved[0]
    return [
        f"The data and the model seem to order the classes differently: another numbering "
        f"{rise(new)}, with label {first} as output {new[labels == moved[0]][0]}."
        f"{_counts(names, labels, classes)} {_REMEDY}"
    ]


def about_chance(
    labels: np.ndarray, answers: np.ndarray, classes: int, names: Sequence[str] = ()
) -> list[str]:
    count, abstained = len(labels), (answers == ABSTAIN).sum()
    if count >= _FEWEST_IMAGES / 2 and abstained >= 0.9 * count:
        return [
            f"The model abstains on {abstained} of {count} clean images, so few attacks can "
            "succeed. Check its thresholds, and a service's quota."
        ]
    if not is_near_chance(labels, answers, classes):
        constant = len(np.unique(answers)) == 1 < len(np.unique(labels))
        return [
            f"The model gives class {answers[0]} for all {count} clean images, whatever their "
            "label. Check its weights, and that it takes pixels in [0, 1]."
        ] * (constant and count >= 2 * _FEWEST_IMAGES and (labels != answers).sum() > 2)
    found = (
        f"Clean accuracy is {(labels == answers).mean():.1%}, which is near chance, so attacks "
        f"succeed with nothing to do.{_counts(names, labels, classes)}"
    )
    if names and len(names) != classes:
        raise InputError(f"{found} {_REMEDY} For ImageNet's ids, pass --classes imagenet")
    return [
        f"{found} Check that the weights were loaded, that the classes are in the model's order "
        "(--classes), and that the model normalises pixels in [0, 1] inside itself."
    ]


def about_count(
    labels: np.ndarray, answers: np.ndarray, classes: int, names: Sequence[str]
) -> list[str]:
    """Where a folder is missing, all that follow it are numbered wrongly."""
    sizes, hits = (np.bincount(labels, x, classes) for x in (None, labels == answers))
    if len(names) in (0, classes) or (hits >= 0.5 * sizes).all():
        return []
    counts = _counts(names, labels, classes).strip()
    return [f"{counts} The classes were taken for its first outputs, in order. {_REMEDY}"]


def about_one_class(labels: np.ndarray) -> list[str]:
    if len(labels) < _FEWEST_IMAGES or (labels != labels[0]).any():
        return []
    return [
        f"All {len(labels)} images have the label {labels[0]}, so the figures describe that class "
        "alone. If they are of several classes, give each a folder, or pass --labels."
    ]
