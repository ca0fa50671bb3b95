"""Whether a change of the set-up gets more images right than chance could explain."""

import math
from typing import NamedTuple

import numpy as np

# The most that a refusal's chance may be if no alternative is truly better. It takes at least ten
# images to reach, and a healthy model is far from that boundary, since alternatives make it worse.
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
        return self.gained - self.lost

    def _log_p_value(self) -> float:
        """Of the exact, one-sided sign test. Logarithms keep thousands of images from underflow."""
        changed, losses = self.gained + self.lost, np.arange(1, self.lost + 1)
        log_binomials = np.cumsum(np.r_[0, np.log((changed + 1 - losses) / losses)])
        return float(np.logaddexp.reduce(log_binomials)) - changed * math.log(2)

    def is_decisive(self, log_alternatives: float = 0) -> bool:
        """Whether it bears a refusal, as the best of so many alternatives (Bonferroni's bound)."""
        return self._log_p_value() + log_alternatives <= math.log(_REFUSAL_LEVEL)

    def is_suggestive(self) -> bool:
        """Whether it bears a warning."""
        return self._log_p_value() <= math.log(_WARNING_LEVEL)
