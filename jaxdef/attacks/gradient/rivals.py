"""Which wrong class each run of a sparse attack aims at, and the strongest point of all runs."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.gradient.ranking import strength
from jaxdef.core.attack import Probe, Task
from jaxdef.core.goals import Targeted
from jaxdef.core.pytree import select

ANY_CLASS = -1
"""In place of a class, for a run on the goal's own loss."""
# A class that has had a run counts as if it trailed by this much more of its gap.
_VISIT_COST = 0.5


def loss_toward(task: Task, rival: Array) -> Callable[[Array], Array]:
    """The lead of class `rival` over the true one; the goal's loss for `ANY_CLASS` or a target."""
    goal = task.goal
    if isinstance(goal, Targeted):
        return goal.loss

    def loss(scores: Array) -> Array:
        return jnp.where(rival == ANY_CLASS, goal.loss(scores), scores[rival] - scores[goal.label])

    return loss


class Rivals(NamedTuple):
    """What all the probes so far have shown."""

    gaps: Array
    """The least by which each class has trailed the true one."""
    visits: Array
    """The runs that each class has had."""
    strongest: Array
    rank: Array

    @classmethod
    def start(cls, task: Task) -> "Rivals":
        gaps = jnp.full(task.num_classes, jnp.inf)
        return cls(gaps, jnp.zeros(task.num_classes), task.image, jnp.array(-jnp.inf))

    def after(self, task: Task, probe: Probe) -> "Rivals":
        gaps = jnp.fmin(self.gaps, probe.scores[task.goal.label] - probe.scores)
        rank = strength(-task.goal.margin(probe.scores), probe.achieved)
        best = select(rank > self.rank, (probe.point, rank), (self.strongest, self.rank))
        return Rivals(gaps, self.visits, *best)

    def choose(self, task: Task) -> tuple[Array, "Rivals"]:
        """The class for the next run, by its gap and its runs so far, and the new record."""
        classes = jnp.arange(task.num_classes)
        cost = jnp.maximum(self.gaps, 1e-6) * (1 + _VISIT_COST * self.visits)
        cost = jnp.where(classes == task.goal.label, jnp.inf, jnp.nan_to_num(cost))
        rival = cost.argmin().astype(jnp.int32)
        return rival, self._replace(visits=self.visits + (classes == rival))
