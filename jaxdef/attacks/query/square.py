"""The Square attack (Andriushchenko et al., 2020): random search on the scores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.attacks.query.scores import is_better, score_loss
from jaxdef.attacks.query.square_bumps import next_candidate, tiled_start
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.pytree import require_range, select, static
from jaxdef.core.threats import L1, L2, clip_pixels
from jaxdef.core.traits import Traits

# The paper's schedule: the squares' area halves after each of these numbers of queries.
HALVE_AFTER = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class _State(NamedTuple):
    point: Array
    loss: Array
    achieved: Array
    queries: Array
    best: "_State | None" = None
    """With restarts, the best of all runs."""


def _adds_bumps(task: Task) -> bool:
    """Whether the moves of L2 and L1 apply. A subclass with its own methods gets the L∞ ones."""
    return isinstance(task.threat, L2 | L1) and task.threat._is_norm_ball


def _better(state: _State, found: _State) -> _State:
    wins = is_better(found.loss, found.achieved, state.loss, state.achieved)
    return select(wins, found, state)


class Square(QueryAttack, saved_as="square"):
    """The Square attack: a random search in L∞, L2 or L1 that needs the model's scores.

    In L∞ it starts from vertical stripes of ±ε, and repaints a random square if that cuts the
    margin. Unlike the paper's, a square that would change nothing gets the opposite signs.

    In L2 it starts from a grid of bumps. The paper's move empties one square and spends its length
    on a bump in another, which discards part of what was found. So most queries here only add a
    small bump, and scale the change back to the radius. In L1 the bumps are steeper, and each
    candidate is projected, as in AutoAttack.

    Within a threat of your own, it repaints squares and projects each candidate.

    Args:
        queries: the most for each image.
        initial_area: the first squares' share of the image. It halves on a fixed schedule.
        restarts: the number of runs in all, each from a new start. They share the queries equally,
            and the best point of all is kept.
        nudges: in L2 and L1, the share of queries that only add a small bump. 0 gives the paper's
            search.
        fit_schedule: fit the schedule, made for 10,000 queries, to the queries of a run, as the
            authors' code does and AutoAttack does not. Without it the squares stay too large on a
            small budget.

    Example:
        >>> attack = jaxdef.attacks.Square(queries=50)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.Linf(0.2))
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Andriushchenko, Croce, Flammarion and Hein, "Square Attack: A Query-Efficient Black-Box
        Adversarial Attack via Random Search", 2020.
    """

    norms = ("linf", "l2", "l1")
    needs_scores = True

    queries: int = 5000
    initial_area: float = 0.8
    restarts: int = static(default=1)
    nudges: float = 0.8
    fit_schedule: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "initial_area", "nudges", low=0, high=1)
        require_range(self, "restarts", low=1, high=2**31 - 1)

    def traits(self) -> Traits:
        return super().traits().replace(geometry="over squares of one colour")

    def _start(self, key: Array, task: Task) -> Array:
        if _adds_bumps(task):
            return tiled_start(key, task)
        signs = jax.random.rademacher(key, task.image.shape[1:], jnp.float32)
        stripes = clip_pixels(task.image + task.threat.eps * signs)
        return stripes if task.threat._is_norm_ball else task.project(stripes)

    def init(self, key: Array, task: Task) -> _State:
        state = _State(self._start(key, task), jnp.array(jnp.inf), jnp.array(False), jnp.array(0))
        return state._replace(best=state) if self.restarts > 1 else state

    def _queries_in_run(self, state: _State) -> Array:
        """The queries that the present run has made."""
        if self.restarts == 1:
            return state.queries
        return state.queries % ((self.queries - 1) // self.restarts + 1)

    def _area(self, made: Array) -> Array:
        """A square's share of the image, after `made` queries of a run."""
        pace = jnp.where(self.fit_schedule, 1e4 * self.restarts / self.queries, 1)
        return self.initial_area * 0.5 ** jnp.sum(pace * made > jnp.array(HALVE_AFTER))

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        made = self._queries_in_run(state)
        if _adds_bumps(task):
            candidate = next_candidate(key, task, state.point, self._area(made), made, self.nudges)
        else:
            candidate = self._repainted(key, task, state.point, self._area(made))
        if self.restarts > 1:
            candidate = jnp.where(made == 0, self._start(key, task), candidate)
        return jnp.where(state.queries == 0, state.point, candidate)

    def _repainted(self, key: Array, task: Task, point: Array, area: Array) -> Array:
        """`point` with a random square set to the image ± ε, with one sign for each channel."""
        height, width, channels = task.image.shape
        side, size = jnp.sqrt(area * height * width), jnp.asarray(task.threat.eps)
        projects = not task.threat._is_norm_ball
        if projects:
            # A user's threat may be sparse, and its radius need not be in pixel values. So draw a
            # smaller side too, and paint stronger than the changes so far to survive projection.
            key, scale_key = jax.random.split(key)
            smaller, stronger = jax.random.uniform(scale_key, (2,))
            largest = jnp.abs(point - task.image).max()
            side, size = side**smaller, jnp.where(largest > 0, largest, 1) * (1 + stronger)
        side = jnp.clip(jnp.round(side).astype(jnp.int32), 1, max(1, min(height, width) - 1))
        place_key, sign_key = jax.random.split(key)
        top, left = jax.random.randint(place_key, (2,), 0, jnp.array([height, width]) - side + 1)
        # Whole arrays of indices, since a broadcast beside a short last axis is slow.
        row, column, channel = np.indices(point.shape, np.int32)
        inside = (row >= top) & (row < top + side) & (column >= left) & (column < left + side)
        bit = np.int32(1) << channel % 32

        def repaint(signs: Array) -> Array:
            words = signs[0] if channels <= 32 else signs[channel // 32]
            painted = task.image + jnp.where(words & bit != 0, size, -size)
            if projects:
                return task.project(jnp.where(inside, painted, point))
            painted = task.snap(clip_pixels(painted))
            return jnp.where(inside, painted, point)

        # Each channel's sign is one bit.
        signs = jax.random.bits(sign_key, (-(-channels // 32),), jnp.uint32).view(jnp.int32)
        unchanged = jnp.abs(repaint(signs) - point).max() < 1e-7  # That would waste a query.
        return repaint(jnp.where(unchanged, ~signs, signs))

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        assert answer.scores is not None
        loss = score_loss(task.goal, answer.scores)
        loss = jnp.where(jnp.isnan(loss), jnp.inf, loss)  # Nothing would ever beat a NaN start.
        found = _State(point, loss, answer.achieved, state.queries)
        kept = _better(state._replace(best=None), found)
        if state.best is not None:
            kept = select(self._queries_in_run(state) == 0, found, kept)
            kept = kept._replace(best=_better(state.best, found))
        return kept._replace(queries=state.queries + 1)

    def result(self, task: Task, state: _State) -> Array:
        return state.point if state.best is None else state.best.point
