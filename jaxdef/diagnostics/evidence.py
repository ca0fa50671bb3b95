"""Whether a change of the pixels or the labels gets more images right than chance could explain.

A change makes some images right and others wrong, and an exact sign test compares the two counts.
"""

import math
from typing import NamedTuple

import numpy as np

# The p-values that justify a refusal and a warning. A refusal takes at least ten images. A healthy
# model is refused far less often than this, since the changes that are tried make it worse.
_REFUSAL_LEVEL = 1e-3
_WARNING_LEVEL = 0.02


class Change(NamedTuple):
    """The images that a change made right, and those that it made wrong."""

    gained: int
    lost: int

    @classmethod
    def between(cls, before: np.ndarray, after: np.ndarray) -> "Change":
        """Both arrays say for each image whether it was classified rightly."""
        return cls(int((after & ~before).sum()), int((before & ~after).sum()))

    @property
    def net(self) -> int:
        """How many more images are right after the change."""
        return self.gained - self.lost

    def _log_p_value(self) -> float:
        """The log of the exact, one-sided sign test's p-value, which itself could underflow."""
        changed, losses = self.gained + self.lost, np.arange(1, self.lost + 1)
        log_binomials = np.cumsum(np.r_[0, np.log((changed + 1 - losses) / losses)])
        return float(np.logaddexp.reduce(log_binomials)) - changed * math.log(2)

    def is_decisive(self, log_alternatives: float = 0) -> bool:
        """Whether the gain justifies a refusal.

        `log_alternatives` is the log of the number of changes that this one was the best of, for
        Bonferroni's correction.
        """
        return self._log_p_value() + log_alternatives <= math.log(_REFUSAL_LEVEL)

    def is_suggestive(self) -> bool:
        """Whether the gain justifies a warning."""
        return self._log_p_value() <= math.log(_WARNING_LEVEL)
