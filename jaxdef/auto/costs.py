"""What `Auto` can afford on a defense that is costly to call.

Costs are in gradients of the defense's inner network on one image, as `Surrogate.cost` is. Work is
counted and not timed, so that runs repeat exactly.
"""

import dataclasses
from typing import Self

from jaxdef.attacks.auto import Auto
from jaxdef.search.problem import Problem

# By effort, what one pass may cost for one image, for each of `Auto.steps`.
_COST_PER_STEP = {"quick": 5, "standard": 30, "thorough": 300}
# By effort, what all the queries for one image may cost.
_COST_OF_QUERIES = {"quick": 12_000, "standard": 12_000, "thorough": 120_000}
# The operations that a CPU would do in the time that a command takes to start and to compile.
_START_UP_FLOPS = 8e11
# A ResNet's gradient, for a network whose operations could not be counted.
_FLOPS_PER_PIXEL_VALUE = 50_000
# Side work may be this share of the rest, which is a fifth of the whole.
_SIDE_SHARE = 1 / 4


def cost_per_pass(auto: Auto) -> float:
    """What one pass may cost for one image."""
    return _COST_PER_STEP[auto.effort] * auto.steps


def within_budget(auto: Auto, call_cost: float) -> Auto:
    """`auto` with fewer steps and queries, if each call of the model costs so much.

    The queries for an image may cost more if the user has asked for more than the default.
    """
    steps = min(auto.steps, max(int(cost_per_pass(auto) / (2 * call_cost)), 1))
    affordable = _COST_OF_QUERIES[auto.effort] / call_cost * max(auto.queries / Auto.queries, 1)
    return auto.replace(steps=steps, queries=min(auto.queries, max(int(affordable), 25)))


@dataclasses.dataclass
class SideBudget:
    """What is left for work that adds no break: the naive figure, the sweep, weaker attackers."""

    left: float

    @classmethod
    def after(cls, problem: Problem, spent: float) -> Self:
        """The budget of a run whose attacks have cost `spent`."""
        inspection = problem.judge.inspection
        unit = inspection.unit_flops or _FLOPS_PER_PIXEL_VALUE * problem.images[0].size
        # The clean images and the final examples are each judged once.
        verdicts = 2 * len(problem.images) * inspection.forward_cost
        return cls(_SIDE_SHARE * (_START_UP_FLOPS / unit + verdicts + spent))

    def take(self, cost_per_image: float, wanted: int, fewest: int) -> int:
        """Pay for up to `wanted` images, and return their number. It is 0 if under `fewest` fit."""
        count = min(wanted, int(self.left / cost_per_image))
        if count < min(fewest, wanted):
            return 0
        self.left -= count * cost_per_image
        return count
