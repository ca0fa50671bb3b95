"""When idle lanes are worth a narrower program. Work is counted and not timed, so runs repeat."""

import math

import numpy as np

from jaxdef.core.attack import Attack, GradientAttack
from jaxdef.core.policy import policy
from jaxdef.search.lane import Work

# An attack of no more steps than this is likely to end before another program has compiled.
_FEW_STEPS = 32


def narrowest(count: int, devices: int = 1) -> int:
    """The least of 1, 2, 3, 4, 6, 8, 12… lanes a device that holds `count`."""
    rows = -(-count // devices)
    power = 1 << (rows - 1).bit_length()
    return devices * (power * 3 // 4 if rows <= power * 3 // 4 else power)


def bounds_waste(attack: Attack, steps_taken: int = 0) -> bool:
    """Whether the policy's `idle_share` holds. With restarts, an attack outlasts its `steps`."""
    if policy().idle_share is None:
        return False
    steps = getattr(attack, "steps", None) if isinstance(attack, GradientAttack) else None
    return steps is None or max(np.max(steps), steps_taken) > _FEW_STEPS


class Waste:
    """One search's account of idle lane-steps, against the policy's `idle_share`."""

    def __init__(self, attack: Attack) -> None:
        self._attack, self._longest = attack, 0
        self._credit = self._reserve = 0.0

    def add(self, work: Work, width: int, steps: np.ndarray) -> None:
        used, paid = int(work.used.sum()), int(work.steps.sum()) * width // len(work.steps)
        earned = (policy().idle_share or 0) * used
        self._credit += earned - (paid - used)
        self._reserve += earned / 2
        self._longest = max(self._longest, int(steps.max()))

    def narrowed(self) -> None:
        self._reserve = max(self._credit, 0) / 2

    def steps_allowed(self, busy: np.ndarray) -> float:
        """How long these lanes may go on. Half of the credit is kept for later widths, or they
        would have to follow each other closely.
        """
        if not bounds_waste(self._attack, self._longest):
            return math.inf
        # Lanes finish during a call too.
        working = busy.sum() * (1 - policy().finished_share)
        loss = len(busy) - working - (policy().idle_share or 0) / 2 * working
        return (self._credit - self._reserve) / loss if loss > 0 else math.inf
