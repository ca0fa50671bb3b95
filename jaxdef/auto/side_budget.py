"""Which side work `Auto` does: that which was asked for, and what fits in a fifth of the run.

Side work is whatever accompanies the figure: the naive attack, the sweep over radii with its plot,
and the weaker attackers. It is paid for in that order, in operations, and its programs' compiling
counts too.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdef.adapters.access import counts_queries, why_no_gradient
from jaxdef.auto import naive, sweep, weaker_attackers
from jaxdef.auto.passes import Passes
from jaxdef.auto.plan import weaker_attacker_queries
from jaxdef.auto.work import call_flops, compile_flops, unit_flops
from jaxdef.core.runtime.policy import policy

# Side work may be this share of the rest, which is a fifth of the whole.
_SIDE_SHARE = 1 / 4
# These take as long as compiling so many small programs: starting up, watching a module that
# hinders attacks or checking a doubtful figure, drawing a plot, and compiling a PyTorch call.
_START_UP, _EXAMINING, _PLOT, _HOSTED_PROGRAM = 1, 2, 0.5, 0.25

NAIVE, SWEEP, WEAKER = "the naive attack", "the sweep over radii", "the weaker attackers"


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


class SidePlan(NamedTuple):
    """The number of images for each kind of side work, where 0 leaves it out."""

    naive: int
    sweep: int
    weaker_attackers: int
    left_out: tuple[str, ...]
    """What did not fit, in words."""

    def description(self) -> str:
        """What will run, in words; empty if nothing will."""
        sizes = zip((NAIVE, SWEEP, WEAKER), self[:3], strict=True)
        return _listed([name for name, size in sizes if size])

    def note(self) -> str:
        """A sentence on what was left out and how to get it; empty if nothing was."""
        if not self.left_out:
            return ""
        return (
            "To keep its side work within a fifth of the run, auto left out "
            f"{_listed(self.left_out)}; --set auto.side_work=all asks for everything."
        )


@dataclasses.dataclass
class SideBudget:
    """The operations that are left for side work."""

    left: float
    left_out: list[str] = dataclasses.field(default_factory=list)

    def take(self, name: str, fixed: float, per_image: float, wanted: int, fewest: int) -> int:
        """Pay for up to `wanted` images, and return their number. It is 0 if under `fewest` fit."""
        count = int(np.clip((self.left - fixed) / per_image, 0, wanted))
        if count < min(fewest, wanted):
            self.left_out.append(name)
            return 0
        self.left -= fixed + count * per_image
        return count


def _budget(passes: Passes) -> SideBudget:
    """The main run's compiling earns nothing, since a later run finds those programs cached."""
    if passes.auto.side_work == "all":
        return SideBudget(np.inf)
    if passes.auto.side_work == "none":
        return SideBudget(-1)
    examinations = int(passes.findings.obstructed) + int(passes.is_in_doubt())
    waiting = (_START_UP + _EXAMINING * examinations) * policy().idle_flops
    # The clean images and the final examples are each judged once.
    verdicts = 2 * len(passes.problem.images) * call_flops(passes.problem, passes.auto.access)
    return SideBudget(_SIDE_SHARE * (waiting + verdicts + passes.work))


def _naive_images(passes: Passes, budget: SideBudget) -> int:
    problem, judge = passes.problem, passes.problem.judge
    wanted = min(naive.IMAGES, len(problem.images))
    if why_no_gradient(judge.defense, problem.images.shape[1:]):  # Then nothing has to run.
        return 0 if passes.auto.side_work == "none" else wanted
    program = _HOSTED_PROGRAM * policy().idle_flops if judge.has_module else compile_flops(problem)
    # A backward pass through a purifier is mostly one through the last network.
    step = call_flops(problem, passes.auto.access) + unit_flops(problem)
    return budget.take(NAIVE, program, (naive.STEPS + 1) * step, wanted, naive.FEWEST_IMAGES)


def _sweep_images(passes: Passes, budget: SideBudget) -> int:
    if passes.auto.sweep_images is not None:
        return int(passes.auto.sweep_images)
    per_image, fewest = sweep.cost_of_sweep(passes)
    wanted = min(sweep.IMAGES, len(passes.problem.images))
    return budget.take(SWEEP, _PLOT * policy().idle_flops, per_image, wanted, fewest)


def _weaker_images(passes: Passes, budget: SideBudget, attackers: int) -> int:
    auto, problem, judge = passes.auto, passes.problem, passes.problem.judge
    if auto.apart_images is not None:
        return int(auto.apart_images)
    if counts_queries(judge.defense):  # The user may pay for each query.
        return 0
    wanted = weaker_attackers.IMAGES[auto.effort]
    if (judge.total or 0) > len(judge.images):
        # All chunks must agree on one sample, so its size cannot follow from one chunk's budget.
        if auto.side_work != "all" and judge.first == 0:
            budget.left_out.append(WEAKER)
        return wanted if auto.side_work == "all" else 0
    queries = attackers * weaker_attacker_queries(auto.queries)
    programs, per_image = attackers * compile_flops(problem), call_flops(problem, auto.access)
    return budget.take(
        WEAKER, programs, queries * per_image, wanted, weaker_attackers.FEWEST_IMAGES
    )


def plan_side_work(passes: Passes, *, attackers: int) -> SidePlan:
    """Share out the budget that these passes have earned. Only a run's first chunk has one.

    `attackers` is the number of weaker attackers that could be measured.
    """
    budget, is_first = _budget(passes), passes.problem.judge.first == 0
    can_sweep = is_first and passes.cascade.best.radius > 0 and len(passes.breakable) > 0
    sizes = (
        _naive_images(passes, budget) if is_first and passes.remedies else 0,
        _sweep_images(passes, budget) if can_sweep else 0,
        _weaker_images(passes, budget, attackers) if attackers else 0,
    )
    return SidePlan(*sizes, () if passes.auto.side_work == "none" else tuple(budget.left_out))
