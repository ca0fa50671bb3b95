"""How many lanes each of `Auto`'s passes gets on a CPU, so that few programs are compiled.

Each kind of attack at each number of lanes is a program. Later passes have ever fewer images, and
keep the lanes of an earlier one unless its idle lanes would cost more than compiling again.
"""

from typing import Any

import jax

from jaxdef.adapters.hosted import hosted_parts
from jaxdef.auto.work import compile_flops, is_small, search_flops
from jaxdef.core.attack import Attack, GradientAttack
from jaxdef.core.masked import unmasked
from jaxdef.core.sparse_threats import is_sparse
from jaxdef.search.narrowing import narrowest
from jaxdef.search.predict import default_width
from jaxdef.search.problem import Problem

# This many lanes run nearly as fast for each image as more would.
_ENOUGH_LANES = 4
# A small network's first pass gets only those, up to this many images. Its long searches on the
# last few images can then share that program, and leave few lanes idle.
_FEW_IMAGES = 500
# In a sparse threat, most gradient steps go to about one image in this many.
_IMAGES_A_SPARSE_LANE = 16
# A network whose forward pass takes this many operations runs about as fast in a single lane.
_ONE_LANE_FLOPS = 1e9


def _most_lanes(problem: Problem, attack: Attack) -> int:
    """The usual number, or fewer where searches differ so much in length that most would idle."""
    copy, usual = problem.search_copy, default_width(problem.images, None)
    is_uneven = isinstance(attack, GradientAttack) and is_sparse(unmasked(problem.threat))
    if not is_uneven or hosted_parts(copy.defense):
        return usual
    fewest = _ENOUGH_LANES if is_small(problem) else 2 if copy.flops < _ONE_LANE_FLOPS else 1
    return min(narrowest(max(len(problem.images) // _IMAGES_A_SPARSE_LANE, fewest)), usual)


class LaneCounts:
    """Remembers the numbers of lanes for which each kind of attack has been compiled."""

    def __init__(self) -> None:
        self._compiled: dict[Any, list[int]] = {}

    def choose(self, problem: Problem, attack: Attack, count: int) -> int:
        """`Problem.lanes` for an attack on `count` images."""
        usual = problem.settings.batch_size or _most_lanes(problem, attack)
        is_few = is_small(problem) and len(problem.images) <= _FEW_IMAGES
        is_few = is_few and not problem.settings.batch_size
        # Leave half of the images to a second group of lanes. One core gets the same number of
        # lanes, so that it rounds alike.
        at_once = -(-count // 2) if is_few and count > 2 * _ENOUGH_LANES else count
        needed = min(narrowest(max(at_once, 1)), usual)
        is_first = not self._compiled
        known = self._compiled.setdefault(jax.tree.structure(attack), [])
        most_idle = compile_flops(problem) / search_flops(problem, attack)
        if fitting := [x for x in known if min(needed, _ENOUGH_LANES) <= x <= needed + most_idle]:
            return min(fitting, key=lambda lanes: abs(lanes - needed))
        if is_first:  # The usual number lets the chunks of a run share this program.
            needed = min(_ENOUGH_LANES, usual) if is_few else usual
        known.append(needed)
        return needed
