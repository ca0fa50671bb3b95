"""ADBA (Wang et al., 2025): RayS's search over corners, with comparisons in place of bisections."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.attacks.query.corners import block_paths, flip_block, point_on_ray
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, select, static
from jaxdef.core.traits import Traits

_PAIRS_BEFORE_STARTS = 16
_START_HALVINGS = 8
# The authors' resolutions. A trial radius is found to within this share of the best radius, and
# after 5 rounds two rays whose lengths are known to within this L∞ distance count as tied.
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
    """The radius at which the pair is being compared."""
    round: Array
    """How many radii the pair has been compared at."""
    second: Array
    """Whether the pair's second ray is asked next."""
    first_achieved: Array
    level: Array
    """The image is cut into 2 ** level parent blocks."""
    parent: Array
    """The block whose halves give the pair."""
    misses: Array
    """The pairs that failed before any ray succeeded."""
    starts_tried: Array


def _median_gain(least: Array, most: Array) -> Array:
    """The share by which a better ray is likely to be shorter, between `least` and `most`.

    It is the median of the density that the authors fitted, whose integral is `mass`. A comparison
    at that radius is the most likely to tell two rays apart.
    """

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
    """ADBA, the strongest attack here in L∞ that needs only labels. It is minimal.

    Like `RayS` it searches the rays toward corners of the ball, but it does not bisect each ray. It
    flips either half of a block of signs, and asks about both rays at one radius after another
    until only one succeeds. This is the paper's ADBA-md, whose trial radius is the median of a
    fitted density. It differs from the authors' code (BUPTAIOC/ADBA) in four cases:

    - If the first 32 queries fail, as they do for most targets, it tries the rays toward 8 images
      of other classes, and goes on from the shortest.
    - If a pair is tied to 1/600 of the radius, it moves on. Their code asks again at the full
      radius.
    - Once the blocks are single values, it begins again with halves of the image.
    - With `eight_bit`, values pass to the next grey level one by one, so that radii between two
      levels still differ.

    Args:
        queries: the most for each image, those for a start included.
        rounds: the most radii below the best one at which a pair is compared.
        tiles: cut each block across its longer side. The paper's blocks are runs of rows.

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
        """Whether the next ray points to an image of another class, since no corner succeeded."""
        return (state.misses >= _PAIRS_BEFORE_STARTS) & (state.starts_tried < self.num_starts)

    def _candidate(self, task: Task, state: _State, second: Array) -> Array:
        """The end of the pair's first or `second` ray."""
        paths, depth = self._paths(task)
        in_block = jnp.right_shift(paths, depth - 1 - state.level) == 2 * state.parent + second
        flipped = flip_block(task.image, state.corner, in_block)
        start = task.starts[state.starts_tried % self.num_starts]
        return jnp.where(self._tries_start(state), start, flipped)

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        return point_on_ray(task, self._candidate(task, state, state.second), state.trial)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        # `first` and `second` say which of the pair's rays succeeded at the trial radius. A start
        # image has one ray, which stands for both, so that comparing them bisects it.
        alone, second = self._tries_start(state), answer.achieved
        first = jnp.where(alone, second, state.first_achieved)
        low = jnp.where(first | second, state.low, state.trial)
        high = jnp.where(first | second, state.trial, state.high)
        best = jnp.minimum(state.radius, 1)

        # The comparison is over if both fail at the best radius, if they differ, or if they tie.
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
        # After a pair's first ray, only note its answer.
        waiting = state._replace(second=jnp.array(True), first_achieved=answer.achieved)
        return select(alone | state.second, new._replace(second=jnp.array(False)), waiting)

    def _next_pair(self, task: Task, state: _State, after_start: Array) -> _State:
        """Move on to the next block or start image, and compare at the best radius first."""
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
        point = point_on_ray(task, state.corner, jnp.minimum(state.radius, 1))
        return jnp.where(jnp.isinf(state.radius), task.image, point)
