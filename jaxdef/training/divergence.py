"""Noticing that training has blown up, even where its loss stays finite."""

from typing import NamedTuple, Self

import numpy as np

from jaxdef.core.errors import InputError


class LossWatch(NamedTuple):
    """The first loss, the highest, and the mean of the latest. It is saved with each epoch."""

    first: float = np.nan
    peak: float = -np.inf
    recent: float = np.nan

    def updated(self, losses: list[float]) -> Self:
        """The summary after some more steps, which had these losses."""
        first = losses[0] if np.isnan(self.first) else self.first
        return type(self)(first, np.max([self.peak, *losses]), float(np.mean(losses)))

    def check(self, epoch: int, learning_rate: float, *, at_end: bool) -> None:
        """Raise if the loss is not finite, or if training ends with no recovery from an explosion.

        After an explosion, dead units often leave a finite loss near where it began.
        """
        exploded = self.peak > self.first + 100 * max(abs(self.first), 1)
        learnt = self.recent < self.first - 0.1 * abs(self.first)
        if not np.isfinite(self.recent) or (at_end and exploded and not learnt):
            raise InputError(
                f"training diverged by epoch {epoch}: the loss went from {self.first:.3g} to "
                f"{self.peak:.3g}; lower the learning rate from {learning_rate:g}"
            )
