"""Checks by labels alone that a model's scores lead toward its decision boundary.

A defense such as AAA keeps its labels and makes its scores point the wrong way. That misleads the
gradients and the attacks by scores alike, so neither can expose it. This check needs no search, and
so nothing has to be compiled for it.
"""

import jax
import numpy as np

from jaxdef.adapters.access import counts_queries
from jaxdef.auto.allowance import clean_margins
from jaxdef.core.defense import Verdict
from jaxdef.core.images import to_float
from jaxdef.search.judge import Judge, margins_of
from jaxdef.search.predict import Stream

IMAGES = 16
"""How many of the nearest unbroken images to check."""
# A change is lengthened to this many times the length at which its scores predict a break.
_OVERSHOOT = 1.5
# The margin is read at this many points on the way to an example. Its rises, over all the images,
# may add up to this share of its falls.
_POINTS, _MOST_RISE = 8, 0.1


def labels_follow_scores(judge: Judge, examples: np.ndarray, numbers: np.ndarray) -> bool:
    """Whether the margin falls steadily toward these failed examples, and on to a break.

    They must break once they are lengthened, and not if they are reversed too. Those points lie
    beyond the radius, so they are never kept.
    """
    if not len(numbers) or counts_queries(judge.defense):
        return False
    # The path joins the two ends as the model gets them. Compressing each point would roughen it.
    images, ends = (to_float(judge.compressed(x[numbers])) for x in (judge.images, examples))
    changes, goals = ends - images, jax.tree.map(lambda x: x[numbers], judge.goals)

    def verdicts(factors: np.ndarray | float) -> Verdict:
        points = images + np.reshape(np.float32(factors), (-1, 1, 1, 1)) * changes
        return judge.uncompressed.verdicts(np.clip(points, 0, 1), Stream.REPEAT, narrow=True)

    def breaks(factors: np.ndarray) -> int:
        return int(np.asarray(goals.achieved(verdicts(factors).label)).sum())

    on_the_way = [margins_of(goals, verdicts((x + 1) / _POINTS).scores) for x in range(_POINTS)]
    margins = np.array([clean_margins(judge)[numbers], *on_the_way])
    steps, gained = np.diff(margins, axis=0), margins[0] - margins[-1]
    if not np.maximum(steps, 0).sum() <= _MOST_RISE * np.maximum(-steps, 0).sum():
        return False
    factors = np.divide(
        _OVERSHOOT * margins[0], gained, out=np.zeros_like(gained), where=gained > 0
    )
    # An example from a wider radius may break as it is.
    onward = breaks(np.where(margins[-1] < 0, 1, factors))
    return 2 * onward >= len(numbers) and 2 * breaks(-factors) <= onward
