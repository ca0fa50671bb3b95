"""The work that every library is given."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Case:
    attack: str
    images: int
    eps: float = math.inf
    """In L∞. Without it the attack minimises the L2 distance."""
    steps: int = 0
    searches: int = 0
    queries: int = 0
    stop_early: bool = True
    only_correct: bool = True
    precision: str | None = None
    """jaxdef's, in place of its default."""
    budget: float = math.inf
    """Floating-point operations. A model that would need more gets fewer images."""
    whole_command: bool = False
    """Time the process from its start to its exit."""


CASES = {
    "pgd-10": Case("pgd", 128, 8 / 255, steps=10, stop_early=False, budget=2.5e12),
    "pgd-40-8": Case("pgd", 512, 8 / 255, steps=40, only_correct=False),
    "pgd-40-1": Case("pgd", 512, 1 / 255, steps=40, only_correct=False),
    "apgd-ce": Case("apgd", 128, 1 / 255, steps=100, only_correct=False),
    "auto": Case("auto", 128, 1 / 255, only_correct=False),
    "rays": Case("rays", 32, 8 / 255, queries=1000),
    # Eight of the peers' iterations take a little more than this many queries.
    "hsja": Case("hsja", 32, steps=8, queries=1750),
    "cw": Case("cw", 16, steps=100, searches=4),
    "ead": Case("ead", 16, steps=100, searches=4),
    "deepfool": Case("deepfool", 64, steps=50),
    "command": Case("pgd", 128, 8 / 255, steps=40, only_correct=False, whole_command=True),
    "command-auto": Case("auto", 128, 1 / 255, only_correct=False, whole_command=True),
}

# With so few searches, the usual start of 0.001 would never reach a useful constant.
INITIAL_CONSTANT = 0.1


@dataclasses.dataclass(frozen=True)
class Entry:
    """One contestant's turn at a case."""

    contestant: str
    model: str
    case: Case
    batch: int | None
