"""ADBA (Wang et al., 2025): RayS's search over corners, with comparisons in place of bisections."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.attacks.query.blocks import block_paths
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.eight_bit import scattered
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, select, static
from jaxdef.core.traits import Traits

_PAIRS_BEFORE_STARTS = 16
_START_HALVINGS = 8
# The authors' resolutions: of a trial radius as a share of the best, and of a tie after 5 rounds.
_FINEST_SHARE, _TIE = 1 / 600, 2e-4


class _State(NamedTuple):
    corner: Array
    """The best ray points from the image to here."""
    radius: Array
    """The L∞ length at which it is known to succeed; infinite until a start is found."""
    low: Array
    high: Array
    """The rays on trial fail at `low` and, after round 0, succeed at `high`."""
    trial: Array
    round: Array
    second: Array
    """Whether the pair's second ray is asked next."""
    first_achieved: Array
    level: Array
    parent: Array
    """The block whose halves give the pair."""
    misses: Array
    starts_tried: Array


def _along(task: Task, corner: Array, radius: Array) -> Array:
    if task.eight_bit:
        # Plain rounding would make all radii between two grey levels one query. Here the values
        # pass to the next level one by one, in an order that the golden ratio scatters.
        radius = jnp.floor(255 * radius + scattered(task.image.shape)) / 255
    return task.image + jnp.clip(corner - task.image, -radius, radius)


def _median_gain(least: Array, most: Array) -> Array:
    """Halve the authors' fitted density of the share by which a better ray is shorter."""

    def mass(gain: Array) -> Array:
        return 0.167556 * gain - 0.0313329 / 2.065969 * (gain + 0.134039) ** -2.065969

    def halve(_: int, bracket: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, _last = bracket
        middle = (low + high) / 2
        halved = select(mass(middle) < half, (middle, high, middle), (low, middle, middle))
        return select(high - low > _FINEST_SHARE, halved, bracket)

    half = (mass(least) + mass(most)) / 2
    return jax.lax.fori_loop(0, 10, halve, (least, most, (least + most) / 2))[2]


class ADBA(QueryAttack, saved_as="adba"):
    """Flips either half of a block of signs, and asks both rays at one radius until they differ.

    This is the paper's ADBA-md. If the first 32 queries all fail, as they do for most targets, it
    starts from the best ray toward an image of another class.

    Args:
        queries: the most for each image, those for a start included.
        rounds: the most radii below the best one at which a pair is compared.
        tiles: whether blocks are cut both ways. The paper's are runs of rows.

    Example:
        >>> attack = jaxdef.attacks.ADBA(queries=50)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.Linf())
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Wang, Zuo, Huang and Chen, "ADBA: Approximation Decision Boundary Approach for Black-Box
        Adversarial Attacks", 2025.
    """

    norms = ("linf",)
    minimal = True
    num_starts = 8

    rounds: int = 8
    tiles: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "rounds", low=1)
        if self.tiles not in (False, True):
            raise InputError(f"ADBA's tiles is {self.tiles!r}; it must be true or false")

    def traits(self) -> Traits:
        return super().traits().replace(geometry="the corners of an L∞ ball")

    def init(self, key: Array, task: Task) -> _State:
        zero, one, no = jnp.array(0), jnp.array(1.0), jnp.array(False)
        return _State(
            corner=jnp.ones_like(task.image),
            radius=jnp.array(jnp.inf),
            low=jnp.array(0.0),
            high=one,
            trial=one,
            round=zero,
            second=no,
            first_achieved=no,
            level=zero,
            parent=zero,
            misses=zero,
            starts_tried=zero,
        )

    def _paths(self, task: Task) -> tuple[np.ndarray, int]:
        return block_paths(task.image.shape, self.tiles)

    def _tries_start(self, state: _State) -> Array:
        return (state.misses >= _PAIRS_BEFORE_STARTS) & (state.starts_tried < self.num_starts)

    def _candidate(self, task: Task, state: _State, second: Array) -> Array:
        paths, depth = self._paths(task)
        in_block = jnp.right_shift(paths, depth - 1 - state.level) == 2 * state.parent + second
        upward = (state.corner >= task.image) & (state.corner > 0)
        flipped = jnp.where(in_block, 1.0 - upward, state.corner)
        start = task.starts[state.starts_tried % self.num_starts]
        return jnp.where(self._tries_start(state), start, flipped)

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        return _along(task, self._candidate(task, state, state.second), state.trial)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        # A start is a pair of one ray, so its comparison is a bisection.
        alone, second = self._tries_start(state), answer.achieved
        first = jnp.where(alone, second, state.first_achieved)
        low = jnp.where(first | second, state.low, state.trial)
        high = jnp.where(first | second, state.trial, state.high)
        best = jnp.minimum(state.radius, 1)

        rejected = (state.round == 0) & ~first & ~second
        tied = (state.round >= self.rounds) | ((state.round >= 5) & (high - low <= _TIE))
        tied |= high - low <= _FINEST_SHARE * best
        over = rejected | (first != second) | jnp.where(alone, state.round >= _START_HALVINGS, tied)

        median = best * (1 - _median_gain(1 - high / best, 1 - low / best))
        trial = jnp.where(alone, (low + high) / 2, median)
        again = state._replace(low=low, high=high, trial=trial, round=state.round + 1)

        winner = self._candidate(task, state, second & ~first)
        kept = select(rejected, state, state._replace(corner=winner, radius=high))
        new = select(over, self._next_pair(task, kept, alone), again)
        waiting = state._replace(second=jnp.array(True), first_achieved=answer.achieved)
        return select(alone | state.second, new._replace(second=jnp.array(False)), waiting)

    def _next_pair(self, task: Task, state: _State, after_start: Array) -> _State:
        level_done = state.parent + 1 >= 1 << state.level
        moved_on = state._replace(
            level=(state.level + level_done) % self._paths(task)[1],
            parent=jnp.where(level_done, 0, state.parent + 1),
            misses=state.misses + jnp.isinf(state.radius),
        )
        state = select(after_start, state._replace(starts_tried=state.starts_tried + 1), moved_on)
        best = jnp.minimum(state.radius, 1)
        return state._replace(low=jnp.array(0.0), high=best, trial=best, round=jnp.array(0))

    def result(self, task: Task, state: _State) -> Array:
        point = _along(task, state.corner, jnp.minimum(state.radius, 1))
        return jnp.where(jnp.isinf(state.radius), task.image, point)
