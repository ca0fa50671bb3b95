"""Signs that a model's outputs are not the logits that attacks need."""

import jax
import numpy as np

from jaxdef.adapters.access import gives_scores
from jaxdef.core.defense import ABSTAIN, Defense, Verdict
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.images import to_float
from jaxdef.search.evaluator import Evaluator
from jaxdef.search.predict import Stream
from jaxdef.search.search_model import Searched

_BLENDS = 4
# No vote has so many voters that one's share would be smaller.
_SMALLEST_SHARE = 1e-4


def _are_two_numbers(verdict: Verdict) -> bool:
    """Whether nearly all rows have one number for the label, and one other for the rest."""
    answered = np.asarray(verdict.scores)[np.asarray(verdict.label) != ABSTAIN]
    if not len(rows := np.sort(answered[:256], 1)):
        return False
    usual = np.median(rows, 0)
    return bool((rows == usual).all(1).mean() >= 0.9 and usual[0] == usual[-2] < usual[-1])


def _repeat_their_labels_row(verdicts: list[Verdict]) -> bool:
    """Whether the last verdict's scores are those of the first image that got the same label."""
    labels, scores = (np.concatenate([x[field] for x in verdicts]) for field in (0, 1))
    _, firsts, kinds = np.unique(labels, return_index=True, return_inverse=True)
    rows = np.arange(len(labels))[-len(verdicts[-1].label) :]
    rows = rows[(firsts[kinds[rows]] != rows) & (labels[rows] != ABSTAIN)][:256]
    return bool(len(rows) and (scores[rows] == scores[firsts[kinds[rows]]]).all(1).mean() >= 0.9)


def carry_only_labels(evaluator: Evaluator, clean: Verdict) -> bool:
    """Clean images may be alike, or all easy, so blends of them must bear it out."""
    if not gives_scores(evaluator.defense):
        return False
    if not (_are_two_numbers(clean) or _repeat_their_labels_row([clean])):
        return False
    rows = np.linspace(0, len(evaluator.images) - 1, _BLENDS).astype(int)
    images = to_float(evaluator.images[rows])
    shares = np.linspace(0.5, 0.7, _BLENDS, dtype=np.float32).reshape(-1, 1, 1, 1)
    blended = evaluator.verdicts(shares * images + 0.25 * images[::-1], Stream.REPEAT)
    answered = (np.asarray(blended.label) != ABSTAIN).sum() > 1
    if not ((answered and _are_two_numbers(blended)) or _repeat_their_labels_row([clean, blended])):
        return False
    # A softmax that has saturated looks the same, but the search sees behind it.
    return not Searched.optimised(evaluator.defense, evaluator.images).on_logits


def are_probabilities(scores: np.ndarray) -> bool:
    """Whether these are probabilities, other than the coarse shares of a vote or a one-hot row."""
    # Rounding moves the sums a little, and hidden classes take their share away.
    sums = scores.sum(-1)
    if not (scores.min() >= 0 and sums.max() < 1.05 and np.quantile(sums, 0.75) > 0.95):
        return False
    is_tiny = (scores > 0) & (scores < _SMALLEST_SHARE)
    return bool(scores.all() or is_tiny.any()) and bool(np.ptp(scores, 1).any())


def _gates_on_softmax(defense: Defense) -> bool:
    def is_gate(part: object) -> bool:
        return isinstance(part, Defense) and part._gates_on_softmax

    return any(map(is_gate, jax.tree.leaves(defense, is_leaf=is_gate)))


def _sum_to_one(scores: np.ndarray) -> bool:
    return bool(scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.02))


def check_outputs(evaluator: Evaluator, clean: Verdict) -> list[Diagnostic]:
    if not gives_scores(evaluator.defense):
        return []
    if broken := np.isnan(clean.scores).any(-1).sum():
        return [Diagnostic("nan-scores", {"broken": broken, "checked": len(clean.scores)})]
    if _gates_on_softmax(evaluator.defense) and _sum_to_one(np.asarray(clean.scores)):
        return [Diagnostic("double-softmax")]
    return [Diagnostic("label-scores")] if carry_only_labels(evaluator, clean) else []
