"""When to go on in fewer lanes, as the last slow images of a search finish.

An idle lane costs as much as a busy one, but a narrower program must be compiled first. On an
accelerator, a long attack narrows in time to pay for at most the policy's `idle_share` of idle
lane-steps for each one that it uses. Work is counted and not timed, so that runs repeat exactly.
"""

import math

import numpy as np

from jaxdef.core.attack import Attack
from jaxdef.core.runtime.policy import policy
from jaxdef.search.lane import Work

# An attack of no more steps than this is likely to end before another program has compiled.
_FEW_STEPS = 32


def narrowest(count: int, devices: int = 1) -> int:
    """The least of 1, 2, 3, 4, 6, 8, 12… lanes a device that holds `count`."""
    rows = -(-count // devices)
    power = 1 << (rows - 1).bit_length()
    return devices * (power * 3 // 4 if rows <= power * 3 // 4 else power)


def limits_idle_share(attack: Attack, steps_taken: int = 0) -> bool:
    """Whether the policy's `idle_share` applies: to any attack that is not known to be short.

    One with restarts may prove long only as it runs, which `steps_taken` shows.
    """
    if policy().idle_share is None:
        return False
    steps = attack.traits().run_steps
    return steps is None or max(np.max(steps), steps_taken) > _FEW_STEPS


class IdleBudget:
    """One search's allowance of idle lane-steps.

    Each step in a busy lane earns `idle_share` of credit, and each in an idle lane spends 1. Half
    of what is earned is reserved for later widths, or they would have to follow each other closely.
    """

    def __init__(self, attack: Attack) -> None:
        self._attack = attack
        self._longest_search = 0
        self._credit = self._reserve = 0.0

    def add(self, work: Work, width: int, steps: np.ndarray) -> None:
        """Account for one call on `width` lanes, whose searches have now taken `steps`."""
        used = int(work.used.sum())
        paid = int(work.steps.sum()) * width // len(work.steps)
        earned = (policy().idle_share or 0) * used
        self._credit += earned - (paid - used)
        self._reserve += earned / 2
        self._longest_search = max(self._longest_search, int(steps.max()))

    def narrowed(self) -> None:
        """Release half of the remaining credit to the new width."""
        self._reserve = max(self._credit, 0) / 2

    def steps_allowed(self, busy: np.ndarray) -> float:
        """For how many more steps the budget pays, if these lanes go on at their width."""
        if not limits_idle_share(self._attack, self._longest_search):
            return math.inf
        working = busy.sum() * (1 - policy().finished_share)  # Lanes finish during a call too.
        cost_a_step = len(busy) - working - (policy().idle_share or 0) / 2 * working
        return (self._credit - self._reserve) / cost_a_step if cost_a_step > 0 else math.inf
