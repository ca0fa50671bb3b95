"""What HopSkipJump and TtBA share: estimating the decision boundary's normal from labels.

From a point on the boundary they query random offsets. Each answer is a vote, +1 for a success and
−1 for a failure, and the sum of the offsets times their votes points along the normal.

The functions here take either attack's state, which has these fields:

    phase, spent    the present phase, and the queries made in it
    point           the point that the probes surround
    signed_sum      Σ vote · offset
    plain_sum       Σ offset
    votes           Σ vote
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.pytree import is_built_in
from jaxdef.core.traits import Traits

T = TypeVar("T")

PROBE = 2
"""The number of the probing phase, which is the third in both attacks."""


def add_probe(state: Any, vote: Array, offset: Array) -> Any:
    """The state with one more probe in its sums."""
    return state._replace(
        signed_sum=state.signed_sum + vote * offset,
        plain_sum=state.plain_sum + offset,
        votes=state.votes + vote,
    )


def select_phase(phase: Array, states: Sequence[T]) -> T:
    """Of one next state for each phase, that of the present phase."""
    return jax.tree.map(lambda *leaves: jax.lax.select_n(phase, *leaves), *states)


def past_boundary(task: Task, point: Array) -> Array:
    """Lengthen a success a little, so that rounding on another device cannot undo it."""
    return point if task.eight_bit else point + 1e-4 * (point - task.image)


class BoundaryWalk(QueryAttack):
    """A minimal attack that probes for the normal. The engine may ask many probes at once."""

    minimal = True

    def traits(self) -> Traits:
        return super().traits().replace(geometry="with probes that move every pixel")

    def _probes(self, state: Any) -> Array:
        """How many probes the present iteration makes."""
        raise NotImplementedError

    def _normal(self, state: Any) -> Array:
        """The estimate of the normal, at any length."""
        # Subtracting the mean vote lowers the variance. If all votes agree it would leave nothing.
        probes = self._probes(state)
        mean_vote = jnp.where(jnp.abs(state.votes) < probes, state.votes / probes, 0)
        return state.signed_sum - mean_vote * state.plain_sum

    def _has_independent_queries(self) -> bool:
        # A user's subclass may choose each probe from the last answer.
        return is_built_in(type(self))

    def _independent_queries(self, state: Any) -> Array:
        return jnp.where(state.phase == PROBE, self._probes(state) - state.spent, 1)

    def _tell_early(self, state: Any, points: Array, answers: Answer, told: Array) -> Any:
        def add(state: Any, row: tuple[Array, Array]) -> tuple[Any, None]:
            return add_probe(state, *row), None

        votes = jnp.where(told, jnp.where(answers.achieved, 1, -1), 0)
        offsets = jax.vmap(jnp.where, (0, 0, None))(told, points - state.point, 0)
        # Add the rows in order, so that the sums round as they do with one probe a step.
        state = jax.lax.scan(add, state, (votes, offsets), unroll=True)[0]
        return state._replace(spent=state.spent + told.sum())
