"""Checks that the labels number the classes as the model does.

Throughout, `labels` are the data's, `answers` are the model's for the clean images, and `classes`
is its number of outputs. `names` are the data's classes if only their order ties them to the
outputs, and otherwise empty.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from jaxdef.core.defense import ABSTAIN
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.diagnostics.evidence import Change

_FEWEST_IMAGES = 8
# A model that belongs to its data gets at least this far from chance toward a perfect score.
_LEAST_SKILL = 0.5
_MOST_LISTED_CLASSES = 20
# Finding the best renumbering takes cubic time in the number of classes.
_MOST_REORDERED_CLASSES = 5000
# The accuracy by which a free reordering must beat a shift, to be reported in its place.
_CLEAR_LEAD = 0.1


def is_near_chance(labels: np.ndarray, answers: np.ndarray, classes: int) -> bool:
    """Whether accuracy is close to guessing, and lower than a fair model's could be by chance."""
    answered = answers != ABSTAIN
    count = int(answered.sum())
    if not count:
        return False
    labels, answers = labels[answered], answers[answered]
    shares = [np.bincount(x, minlength=classes) / count for x in (labels, answers)]
    accuracy = (labels == answers).mean()
    chance = min(max(float(shares[0] @ shares[1]), 1 / classes), 0.5)
    least = chance + _LEAST_SKILL * (1 - chance)
    # A model with the least skill scores below this on one sample in twenty.
    low_quantile = NormalDist(least, math.sqrt(least * (1 - least) / count)).inv_cdf(0.05)
    return bool(accuracy < min(low_quantile, chance + 0.15 * (1 - chance), 4 * chance + 0.02))


def _best_relabelling(labels: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """The labels under the one-to-one renumbering that agrees best with the answers.

    A class keeps its number unless the new one fits at least half of its images.
    """
    from scipy.optimize import linear_sum_assignment

    own, rows = np.unique(labels, return_inverse=True)
    theirs, columns = np.unique(answers, return_inverse=True)
    counts = np.zeros((len(own), len(theirs)), np.float32)
    np.add.at(counts, (rows, columns), answers != ABSTAIN)
    new = own.copy()
    for row, column in zip(*linear_sum_assignment(counts, maximize=True), strict=True):
        if counts[row, column] >= max(2, 0.5 * (rows == row).sum()):
            new[row] = theirs[column]
    return new[rows]


def _in_words(classes: int) -> str:
    return "1 class" if classes == 1 else f"{classes} classes"


def _mismatch(names: Sequence[str], labels: np.ndarray, classes: int) -> str:
    """A sentence to append, if the data and the model have different numbers of classes."""
    own = len(names) or len(np.unique(labels))
    if own == classes:
        return ""
    return f" The data have {_in_words(own)} and the model has {classes} outputs."


def _relabelling_diagnostic(
    kind: str,
    labels: np.ndarray,
    answers: np.ndarray,
    new: np.ndarray,
    log_alternatives: float,
    **facts: str | int,
) -> Diagnostic:
    """A refusal if the `new` labels fit decisively better, and otherwise a warning."""
    before, after = labels == answers, (new == answers) & (answers != ABSTAIN)
    # A healthy model may take most of one class for a similar one, so two classes must gain.
    gaining_classes = len(np.unique(labels[after & ~before]))
    certain = gaining_classes > 1 and Change.between(before, after).is_decisive(log_alternatives)
    accuracies = {"before": float(before.mean()), "after": float(after.mean())}
    return Diagnostic(kind, {}, {**facts, **accuracies}, "refused" if certain else "warned")


def _check_numeric_names(
    labels: np.ndarray, answers: np.ndarray, names: Sequence[str]
) -> list[Diagnostic]:
    """Find folders named 0, 1, 2, ... 10 that were numbered in alphabetical order: 0, 1, 10, 2."""
    if not (names and all(x.isdecimal() for x in names)):
        return []
    numbers = np.array([int(x) for x in names])[labels]
    if Change.between(labels == answers, numbers == answers).net <= (labels != numbers).sum() / 4:
        return []
    return [_relabelling_diagnostic("numeric-classes", labels, answers, numbers, 0)]


def _check_shift(labels: np.ndarray, answers: np.ndarray) -> list[Diagnostic]:
    """Find labels that are all off by one, as when one side counts from 1."""
    for shift, words in ((-1, "Subtracting 1 from"), (1, "Adding 1 to")):
        new = labels + shift
        change = Change.between(labels == answers, (new == answers) & (answers != ABSTAIN))
        if change.net > len(labels) / 4 and change.is_suggestive():
            return [
                _relabelling_diagnostic(
                    "shifted-labels", labels, answers, new, math.log(2), change=words
                )
            ]
    return []


def _log_renumberings(present: int, moved: int, classes: int) -> float:
    """The log of the number of ways to give `moved` of the `present` classes distinct outputs."""
    return math.log(math.comb(present, moved) * math.perm(classes, moved))


def _order_that_fits(labels: np.ndarray, new: np.ndarray, names: Sequence[str]) -> str:
    """A sentence to append, if the new numbering is a whole order of a few named classes."""
    by_output = {y: names[x] for x, y in zip(labels, new, strict=True)} if names else {}
    if not 0 < len(names) <= _MOST_LISTED_CLASSES or set(by_output) != set(range(len(names))):
        return ""
    return f" This order fits: {', '.join(by_output[x] for x in range(len(names)))}."


def _check_reordering(
    labels: np.ndarray, answers: np.ndarray, classes: int, names: Sequence[str]
) -> list[Diagnostic]:
    """Find any other renumbering that makes the accuracy jump, overall or for whole classes."""
    right, present = labels == answers, len(np.unique(labels))
    sizes, hits = np.bincount(labels, None, classes), np.bincount(labels, right, classes)
    # Two swapped classes among ten leave a fair accuracy, so look for a class with few right.
    has_failing_class = ((sizes > 1) & (hits < 0.25 * sizes)).any()
    if not has_failing_class or present > _MOST_REORDERED_CLASSES or not answers.std():
        return []
    new = _best_relabelling(labels, answers)
    moved = np.unique(labels[new != labels])
    # Each class that is moved to its best place gains an image by chance.
    gain = (new == answers).sum() - right.sum() - len(moved)
    is_large_gain = gain >= max(3, 0.08 * len(labels))
    # Among many classes, a few misplaced ones hardly show in the accuracy.
    new_hits = np.bincount(labels, new == answers, classes)
    misplaced = (sizes >= _FEWEST_IMAGES) & (hits <= 0.1 * sizes) & (new_hits >= 0.75 * sizes)
    is_better = is_large_gain or (misplaced.any() and gain > 0)
    if not is_better or (new == answers).mean() < 0.5:
        return []
    log_alternatives = _log_renumberings(present, len(moved), classes)
    example = int(misplaced.argmax() if misplaced.any() else moved[0])
    found = _relabelling_diagnostic(
        "class-order",
        labels,
        answers,
        new,
        log_alternatives,
        label=f"{example} ({names[example]})" if names else example,
        output=int(new[labels == example][0]),
        mismatch=_mismatch(names, labels, classes),
        order=_order_that_fits(labels, new, names),
    )
    return [found]


def check_order(
    labels: np.ndarray, answers: np.ndarray, classes: int, names: Sequence[str] = ()
) -> list[Diagnostic]:
    """The simplest renumbering of the labels that makes the accuracy jump, if any does."""
    simple = _check_numeric_names(labels, answers, names) or _check_shift(labels, answers)
    general = _check_reordering(labels, answers, classes, names)
    if not (simple and general):
        return simple or general
    # Swapping neighbours looks half like a shift.
    lead = float(general[0].facts["after"]) - float(simple[0].facts["after"])
    return general if lead > _CLEAR_LEAD and general[0].handling == "refused" else simple


def check_chance(
    labels: np.ndarray, answers: np.ndarray, classes: int, names: Sequence[str] = ()
) -> list[Diagnostic]:
    """Find a model that nearly always abstains, is near chance, or always gives one class."""
    count, abstained, right = len(labels), (answers == ABSTAIN).sum(), (labels == answers).sum()
    if count >= _FEWEST_IMAGES / 2 and abstained >= 0.9 * count:
        return [Diagnostic("abstains", {"abstained": abstained, "checked": count})]
    if is_near_chance(labels, answers, classes):
        # The sign test asks whether a model that is right half of the time could do this badly.
        # With no image right, nothing supports the guess that the classes are the first outputs.
        certain = right == 0 or Change(count - abstained - right, right).is_decisive()
        unmatched = len(names) not in (0, classes)
        facts: dict[str, str | float] = {"accuracy": float(right / count)}
        facts["mismatch"] = _mismatch(names, labels, classes)
        kind = "unmatched-classes" if unmatched else "near-chance"
        return [Diagnostic(kind, {}, facts, "refused" if unmatched and certain else "warned")]
    constant = len(np.unique(answers)) == 1 < len(np.unique(labels))
    if constant and count >= 2 * _FEWEST_IMAGES and count - right > 2:
        return [Diagnostic("constant-answer", {"checked": count}, {"label": int(answers[0])})]
    return []


def check_class_count(
    labels: np.ndarray, answers: np.ndarray, classes: int, names: Sequence[str]
) -> list[Diagnostic]:
    """Warn if the data and the model differ in their number of classes, and one does badly.

    Where a class's folder is missing, all that follow it are numbered wrongly.
    """
    sizes = np.bincount(labels, None, classes)
    hits = np.bincount(labels, labels == answers, classes)
    if len(names) in (0, classes) or (hits >= 0.5 * sizes).all():
        return []
    return [Diagnostic("class-count", {}, {"classes": _in_words(len(names)), "outputs": classes})]


def check_several_classes(labels: np.ndarray) -> list[Diagnostic]:
    """Warn if all the images have one label, as when a folder's labels were not given."""
    if len(labels) < _FEWEST_IMAGES or (labels != labels[0]).any():
        return []
    return [Diagnostic("one-class", {"checked": len(labels)}, {"label": int(labels[0])})]
