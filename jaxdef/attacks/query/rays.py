"""RayS (Chen and Gu, 2020): a label-only search over the corners of the L∞ ball."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.query.corners import along_ray, flip_block
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.pytree import require_range, select
from jaxdef.core.traits import Traits

_FLIPS_BEFORE_STARTS = 32


class _State(NamedTuple):
    corner: Array
    """The best ray points from the image to here."""
    radius: Array
    """The L∞ length at which it is known to succeed; infinite until a start is found."""
    low: Array
    """While bisecting, a length at which it is known to fail."""
    bisecting: Array
    level: Array
    """The image is cut into 2 ** level blocks."""
    block: Array
    """The block to flip next."""
    misses: Array
    """The rays that have failed."""


class RayS(QueryAttack, saved_as="rays"):
    """RayS, a minimal attack that needs only labels. `ADBA` usually needs fewer queries.

    It searches the rays from the image toward the corners of the L∞ ball. It flips ever smaller
    blocks of signs, and keeps a flip if that shortens the ray. One query rejects a flip; a kept one
    is bisected.

    Unlike the paper's, if the first 32 flips all fail, as they do when a defense abstains on such
    images, it tries the rays toward 8 images of other classes. In L2 it is the same search over
    corners, so it cannot reach the L2 optimum.

    Args:
        queries: the most for each image, those for a start included.
        tolerance: bisection ends when the ray is known to within this L2 length.

    Example:
        >>> attack = jaxdef.attacks.RayS(queries=50)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.Linf())
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Chen and Gu, "RayS: A Ray Searching Method for Hard-label Adversarial Attack", 2020.
    """

    minimal = True
    num_starts = 8

    tolerance: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "tolerance", low=1e-5)

    def traits(self) -> Traits:
        return super().traits().replace(geometry="the corners of an L∞ ball")

    def init(self, key: Array, task: Task) -> _State:
        zero = jnp.array(0)
        corner = jnp.ones_like(task.image)
        return _State(
            corner, jnp.array(jnp.inf), jnp.array(0.0), jnp.array(False), zero, zero, zero
        )

    def _block_size(self, task: Task, state: _State) -> Array:
        return -(-task.image.size >> state.level)  # Rounded up.

    def _tries_start(self, state: _State) -> Array:
        """Whether the next ray points to an image of another class, since no corner succeeded."""
        turn = state.misses - _FLIPS_BEFORE_STARTS
        return jnp.isinf(state.radius) & (turn >= 0) & (turn < self.num_starts)

    def _candidate(self, task: Task, state: _State) -> Array:
        """The end of the next ray to try."""
        # Blocks are contiguous in channel-first order, as in the paper.
        height, width, channels = task.image.shape
        position = jnp.arange(task.image.size).reshape(channels, height, width).transpose(1, 2, 0)
        first = state.block * self._block_size(task, state)
        in_block = (position >= first) & (position < first + self._block_size(task, state))
        flipped = flip_block(task.image, state.corner, in_block)
        start = task.starts[(state.misses - _FLIPS_BEFORE_STARTS) % self.num_starts]
        return jnp.where(self._tries_start(state), start, flipped)

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        middle = along_ray(task.image, state.corner, (state.low + state.radius) / 2)
        tried = along_ray(task.image, self._candidate(task, state), state.radius)
        return jnp.where(state.bisecting, middle, tried)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        # If the query was a step of the bisection:
        middle = (state.low + state.radius) / 2
        bisected = select(
            answer.achieved, state._replace(radius=middle), state._replace(low=middle)
        )

        # If it tried a new ray at the best radius:
        level_done = (state.block + 1) * self._block_size(task, state) >= task.image.size
        next_level = jnp.where(self._block_size(task, state) == 1, 0, state.level + 1)
        moved_on = state._replace(
            level=jnp.where(level_done, next_level, state.level),
            block=jnp.where(level_done, 0, state.block + 1),
        )
        moved_on = select(self._tries_start(state), state, moved_on)
        kept = moved_on._replace(
            corner=self._candidate(task, state),
            radius=jnp.minimum(state.radius, 1),
            low=jnp.array(0.0),
            bisecting=jnp.array(True),
        )
        tried = select(answer.achieved, kept, moved_on._replace(misses=state.misses + 1))

        state = select(state.bisecting, bisected, tried)
        bracket_in_l2 = (state.radius - state.low) * task.image.size**0.5
        # The second test ends a bisection that has reached float32's resolution.
        coarse = (bracket_in_l2 > self.tolerance) & (state.radius - state.low > 2e-7)
        return state._replace(bisecting=state.bisecting & coarse)

    def result(self, task: Task, state: _State) -> Array:
        point = along_ray(task.image, state.corner, state.radius)
        return jnp.where(jnp.isinf(state.radius), task.image, point)
