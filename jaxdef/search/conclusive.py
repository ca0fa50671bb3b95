"""Whether the images that an attack left correct say anything about the model.

They do not if the attack misses breaks that are known to exist (`AttackTest`), or if it was still
breaking images when its queries ran out (`LateBreaks`). The figure is then *inconclusive*. Both
rules work on counts, so they can be applied again when the chunks of a run are joined.
"""

from typing import Literal, NamedTuple, Self

import numpy as np

from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.pytree import Pytree, static

# An attack fails its test if one that misses a tenth of planted breaks would hardly ever miss as
# many. That takes all of 3 or 4 breaks, or 5 of 8.
_TOLERATED_MISSES, _SIGNIFICANCE = 0.1, 0.002
FEWEST_PLANTED = 3
# It passes if it finds this share. Between the two, the test shows nothing.
_PASSING_SHARE = 7 / 8
# A break is late if it took more than this share of the budget.
_LATE = 1 / 4
# Breaks were still arriving if the late ones are this many, and this share of the images at stake.
_FEWEST_LATE, _LEAST_LATE_SHARE = 2, 0.1
# Query attacks start slowly, so a lull within fewer queries than this shows nothing. Small images
# need only one query for each pixel value, which is what one gradient would take.
_ENOUGH_QUERIES = 1000


def binomial_tail(least: int, trials: int, chance: float) -> float:
    """The probability of at least `least` events. SciPy's would take a second to import."""
    counts = np.arange(trials + 1)
    log_factorials = np.cumsum(np.log(np.maximum(counts, 1)))
    log_ways = log_factorials[-1] - log_factorials - log_factorials[::-1]
    logs = log_ways + counts * np.log(chance) + (trials - counts) * np.log1p(-chance)
    return float(np.exp(logs[least:]).sum())


class AttackTest(Pytree, saved_as="attack-test"):
    """How many of the breaks that were planted in a model the attack found."""

    planted: int = static(default=0)
    found: int = static(default=0)
    skipped: str = static(default="")
    """If the test could not run, the reason, as a clause."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AttackTest) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.planted, self.found, self.skipped))

    def __add__(self, other: "AttackTest") -> "AttackTest":
        planted = self.planted + other.planted
        skipped = "" if planted else self.skipped or other.skipped
        return AttackTest(planted, self.found + other.found, skipped)

    def __str__(self) -> str:
        if self.result == "skipped":
            return f"skipped, because {self.skipped}"
        return f"{self.result}, with {self.found} of {self.planted} planted breaks found"

    @property
    def result(self) -> Literal["passed", "failed", "undecided", "skipped"]:
        if not self.planted:
            return "skipped"
        if self.found >= _PASSING_SHARE * self.planted:
            return "passed"
        chance = binomial_tail(self.planted - self.found, self.planted, _TOLERATED_MISSES)
        return "failed" if chance < _SIGNIFICANCE else "undecided"

    def check(self) -> list[Diagnostic]:
        """A diagnostic if the attack failed."""
        if self.result != "failed":
            return []
        return [Diagnostic("weak-attack", {"found": self.found, "planted": self.planted})]


class LateBreaks(NamedTuple):
    """The breaks that came in the last three quarters of a query budget.

    Query attacks break about as many images with each doubling of their budget, until few
    breakable ones are left. So these breaks estimate what four times the budget would add.
    """

    late: int
    left: int
    """The images that were never broken."""
    budget: int
    """The most queries that one of those got."""

    @classmethod
    def among(cls, broken_at: np.ndarray, queries: np.ndarray, success: np.ndarray) -> Self:
        """Count them, given each image's queries up to its break, and in all."""
        budget = int(queries[~success].max(initial=0))
        late = (success & (broken_at > _LATE * budget)).sum() if budget else 0
        return cls(int(late), int((~success).sum()), budget)

    @property
    def still_arriving(self) -> bool:
        return self.late >= max(_FEWEST_LATE, _LEAST_LATE_SHARE * (self.late + self.left))

    def check(self, pixel_values: int, queries_alone: bool) -> list[Diagnostic]:
        """A diagnostic if breaks were still arriving, or if they had no time to begin."""
        enough = min(_ENOUGH_QUERIES, pixel_values)
        if self.still_arriving:
            sign = f"{self.late:,} breaks came in the last three quarters of them"
        elif queries_alone and self.left and self.budget < enough:
            sign = f"with no gradient, a break often takes over {enough:,}"
        else:
            return []
        counts = {"late": self.late, "left": self.left}
        return [Diagnostic("late-breaks", counts, {"budget": self.budget, "sign": sign})]
