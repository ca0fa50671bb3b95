"""How the score-based attacks turn an answer into a loss, and choose between two answers."""

import jax.numpy as jnp
from jax import Array

from jaxdef.core.goals import Goal, Targeted


def score_loss(goal: Goal, scores: Array) -> Array:
    """The number to lower: the margin, or for a target its negative log-odds, as in Square's paper.

    A target's margin would depend on only two scores, and so show less of each move's effect.
    """
    return -goal.loss(scores) if isinstance(goal, Targeted) else goal.margin(scores)


def is_better(loss: Array, achieved: Array, best_loss: Array, best_achieved: Array) -> Array:
    """A success beats a failure, and otherwise the lower loss wins.

    The loss alone is not enough: a gate may reject a point whose scores meet the goal.
    """
    return jnp.where(achieved == best_achieved, loss < best_loss, achieved)
