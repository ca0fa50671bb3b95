"""Checks that a model's scores are the logits that attacks need."""

import jax
import numpy as np

from jaxdef.core.defense import ABSTAIN, Defense, Verdict
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.images import to_float
from jaxdef.search.judge import Judge
from jaxdef.search.predict import Stream
from jaxdef.search.search_copy import SearchCopy

_BLENDED_IMAGES = 4
# A pattern in the scores must hold for this share of the first so many rows.
_MOST_ROWS, _NEARLY_ALL = 256, 0.9
# No vote has so many voters that one's share would be smaller.
_SMALLEST_SHARE = 1e-4


def _are_one_hot(verdict: Verdict) -> bool:
    """Whether nearly all rows have one fixed number for the label, and another for the rest."""
    answered = np.asarray(verdict.scores)[np.asarray(verdict.label) != ABSTAIN]
    if not len(answered):
        return False
    rows = np.sort(answered[:_MOST_ROWS], 1)
    usual = np.median(rows, 0)
    return bool((rows == usual).all(1).mean() >= _NEARLY_ALL and usual[0] == usual[-2] < usual[-1])


def _depend_only_on_the_label(verdicts: list[Verdict]) -> bool:
    """Whether each row of the last verdict repeats the scores of the first image with its label."""
    labels = np.concatenate([verdict.label for verdict in verdicts])
    scores = np.concatenate([verdict.scores for verdict in verdicts])
    _, firsts, groups = np.unique(labels, return_index=True, return_inverse=True)
    first_with_label = firsts[groups]
    rows = np.arange(len(labels))[-len(verdicts[-1].label) :]
    rows = rows[(first_with_label[rows] != rows) & (labels[rows] != ABSTAIN)][:_MOST_ROWS]
    if not len(rows):
        return False
    return bool((scores[rows] == scores[first_with_label[rows]]).all(1).mean() >= _NEARLY_ALL)


def scores_give_only_labels(judge: Judge) -> bool:
    """Whether the model has scores, but they say no more than its label does.

    Clean images may be alike, or all easy, so the same must hold for a few blends of them.
    """
    if not judge.has_scores:
        return False
    clean = judge.clean
    if not (_are_one_hot(clean) or _depend_only_on_the_label([clean])):
        return False
    rows = np.linspace(0, len(judge.images) - 1, _BLENDED_IMAGES).astype(int)
    images = to_float(judge.images[rows])
    shares = np.linspace(0.5, 0.7, _BLENDED_IMAGES, dtype=np.float32).reshape(-1, 1, 1, 1)
    blended = judge.verdicts(shares * images + 0.25 * images[::-1], Stream.REPEAT, narrow=True)
    answered = (np.asarray(blended.label) != ABSTAIN).sum() > 1
    if not ((answered and _are_one_hot(blended)) or _depend_only_on_the_label([clean, blended])):
        return False
    # A saturated softmax looks the same, but the search copy gives the logits behind it.
    return not SearchCopy.optimised(judge.defense, judge.images).on_logits


def are_probabilities(scores: np.ndarray) -> bool:
    """Whether these are probabilities, other than the coarse shares of a vote or a one-hot row."""
    # Rounding moves the sums a little, and hidden classes take their share away.
    sums = scores.sum(-1)
    if not (scores.min() >= 0 and sums.max() < 1.05 and np.quantile(sums, 0.75) > 0.95):
        return False
    is_tiny = (scores > 0) & (scores < _SMALLEST_SHARE)
    return bool(scores.all() or is_tiny.any()) and bool(np.ptp(scores, 1).any())


def _gates_on_softmax(defense: Defense) -> bool:
    """Whether some part abstains by the softmax of its model's scores, as `Threshold` does."""

    def is_gate(part: object) -> bool:
        return isinstance(part, Defense) and part._gates_on_softmax

    return any(map(is_gate, jax.tree.leaves(defense, is_leaf=is_gate)))


def _sum_to_one(scores: np.ndarray) -> bool:
    return bool(scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.02))


def check_scores_are_logits(judge: Judge) -> list[Diagnostic]:
    """Find scores that are NaN, that pass through two softmaxes, or that give only the label."""
    if not judge.has_scores:
        return []
    scores = np.asarray(judge.clean.scores)
    with_nan = np.isnan(scores).any(-1).sum()
    if with_nan:
        return [Diagnostic("nan-scores", {"broken": with_nan, "checked": len(scores)})]
    if _gates_on_softmax(judge.defense) and _sum_to_one(scores):
        return [Diagnostic("double-softmax")]
    return [Diagnostic("label-scores")] if scores_give_only_labels(judge) else []
