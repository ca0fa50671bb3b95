"""Signs that a figure reflects a failed evaluation and not a strong defense."""

import numpy as np

from jaxdef.core.errors import InputError


class EvaluationWarning(UserWarning):
    """The attack probably could not do its work, so the defense looks stronger than it is."""


def about_scores(scores: np.ndarray) -> list[str]:
    if broken := np.isnan(scores).any(-1).sum():
        raise InputError(
            f"the model returns NaN for {broken} of {len(scores)} clean images; check its weights, "
            "and that it takes pixels in [0, 1]"
        )
    if scores.min() >= 0 and np.allclose(scores.sum(-1), 1, atol=1e-3):
        return [
            "The model's outputs are non-negative and sum to 1, so they look like probabilities. "
            "Attacks expect logits: remove the final softmax."
        ]
    return []


def about_search(flat: np.ndarray, no_start: np.ndarray) -> list[str]:
    found = []
    if flat.any():
        found.append(
            f"The gradient was zero or not finite at every step for {flat.sum()} of {len(flat)} "
            "images, so it is masked. Try a query attack such as square or rays."
        )
    if no_start.any():
        found.append(
            f"No start was found for {no_start.sum()} of {len(no_start)} images: no query met "
            "the goal at any distance. Allow more queries, or supply images of other classes."
        )
    return found
