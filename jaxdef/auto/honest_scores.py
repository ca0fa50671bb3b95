"""Checks by labels alone that a model's scores lead toward its decision boundary.

A defense such as AAA keeps its labels and makes its scores point the wrong way. That misleads the
gradients and the attacks by scores alike, so neither can expose it. This check needs no search, and
so nothing has to be compiled for it.
"""

import numpy as np

from jaxdef.adapters.access import counts_queries
from jaxdef.auto.allowance import clean_margins, margins_left
from jaxdef.core.images import to_float
from jaxdef.search.judge import Judge
from jaxdef.search.predict import Stream

IMAGES = 16
"""How many of the nearest unbroken images to check."""
# A change is lengthened to this many times the length at which its scores predict a break.
_OVERSHOOT = 1.5


def labels_follow_scores(judge: Judge, examples: np.ndarray, numbers: np.ndarray) -> bool:
    """Whether these failed examples break once they are lengthened, and not if they are reversed.

    The lengthened points lie beyond the radius, so they are never kept.
    """
    if not len(numbers) or counts_queries(judge.defense):
        return False
    clean = clean_margins(judge)[numbers]
    gained = clean - margins_left(judge, examples, numbers)[numbers]
    factors = np.divide(_OVERSHOOT * clean, gained, out=np.zeros_like(gained), where=gained > 0)
    images = to_float(judge.images[numbers])
    changes = np.float32(factors)[:, None, None, None] * (examples[numbers] - images)

    def breaks(points: np.ndarray) -> int:
        answers = np.array(judge.goals.label)
        answers[numbers] = judge.verdicts(np.clip(points, 0, 1), Stream.REPEAT, narrow=True).label
        return int(np.asarray(judge.goals.achieved(answers))[numbers].sum())

    onward = breaks(images + changes)
    return 2 * onward >= len(numbers) and 2 * breaks(images - changes) <= onward
