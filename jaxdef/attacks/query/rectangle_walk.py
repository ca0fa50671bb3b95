"""One walk of `FarSide`: out through the refusals to a wrong class, and then back toward the image.

Each query pushes a rectangle of the walk's point to the edge of an L∞ ball. Until a query succeeds,
the ball grows. From then on it shrinks, and the walk moves only to points that succeed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.query.corners import point_on_ray
from jaxdef.core.attack import Answer, Task
from jaxdef.core.pytree import select

# The three answers, in the order in which a path from the image meets them.
NEAR, REFUSED, FAR = 0, 1, 2

# On the way out, the radius grows by these factors after an answer from the near side and after a
# refusal, which is closer to the goal. A step along a surrogate's gradient is this share of it.
_GROWTH_NEAR, _GROWTH_REFUSED, _TRANSFER_STEP = 1.12, 1.05, 0.3
# A rectangle's typical share of the image: on the way out, and at first on the way back. The
# latter has halved after `_HALVING` queries, and falls as 1/t.
_OUTWARD_AREA, _FIRST_AREA, _HALVING = 0.25, 0.06, 100
# Its area varies by a factor of up to e to the first of these, and its sides by e to the second.
_AREA_SPREAD, _SIDE_SPREAD = 1.0, 2.0
# This share of the queries follows a surrogate's gradient, in rectangles this many times as large.
_GUIDED_SHARE, _GUIDED_AREA = 0.5, 6.0
# Each query is the most promising of this many moves.
_CANDIDATES = 6
# What the evidence loses with each query, and the weight of a surrogate's gradient beside it.
_FORGETTING, _TRUST = 0.0005, 0.1
# The pace is steered, at this speed, so that this share of the queries succeeds.
_SUCCESS_RATE, _STEERING = 0.2, 0.3
_FIRST_PACE, _MOST_PACE, _LEAST_SHRINK = 0.02, 0.15, 1e-4
# Refusals can take the pace down to this share of `_LEAST_SHRINK`, which makes the moves fainter.
_FAINTEST = 0.01


class Walk(NamedTuple):
    point: Array
    radius: Array
    side: Array
    """`NEAR`, `REFUSED` or `FAR`: the answer at the point."""
    age: Array
    """The queries made on the far side."""
    pace: Array
    """The share by which the next query shrinks the radius."""
    evidence: Array
    """The recent moves, added if they succeeded and subtracted if not. It estimates a gradient."""
    rate: Array
    """The recent share of successes."""
    gradient: Array
    """A surrogate's, scaled to a mean square of 1; zero if there is none."""

    @classmethod
    def begin(cls, point: Array, radius: Array, side: Array) -> "Walk":
        zeros, rate = jnp.zeros_like(point), jnp.float32(_SUCCESS_RATE)
        return cls(point, radius, side, jnp.int32(0), jnp.float32(_FIRST_PACE), zeros, rate, zeros)

    @property
    def distance(self) -> Array:
        """The radius within which it has succeeded; infinite until then."""
        return jnp.where(self.side == FAR, self.radius, jnp.inf)

    def _next_radius(self) -> Array:
        shrink = jnp.where(self.side == FAR, jnp.maximum(self.pace, _LEAST_SHRINK), 0)
        return self.radius * jnp.exp(-shrink)

    def _move(self, task: Task, draws: Array, is_guided: Array) -> Array:
        """A change to one random rectangle, from uniform `draws`: six, and one for each channel."""
        height, width, channels = task.image.shape
        area = _FIRST_AREA / (1 + self.age / _HALVING) * jnp.where(is_guided, _GUIDED_AREA, 1)
        area = jnp.where(self.side == FAR, area, _OUTWARD_AREA)
        side = jnp.sqrt(area * jnp.exp(_AREA_SPREAD * (2 * draws[0] - 1)))
        stretch = jnp.exp(_SIDE_SPREAD * (2 * draws[1] - 1))
        rows = _span(height, side * stretch, draws[2])
        columns = _span(width, side / stretch, draws[3])
        # Half of the moves change a single channel.
        chosen = (jnp.arange(channels) == jnp.floor(draws[4] * channels)) | (draws[5] < 0.5)
        signs = jnp.where(is_guided, jnp.sign(self.gradient), jnp.sign(draws[6:] - 0.5))
        # A detector may refuse every full move, so a run of refusals makes them fainter.
        length = 2 * self.radius * jnp.sqrt(jnp.minimum(self.pace / _LEAST_SHRINK, 1))
        moved = self.point + length * signs * (rows[:, None, None] & columns[:, None] & chosen)
        return task._confine(point_on_ray(task, moved.clip(0, 1), self.radius)) - self.point

    def ask(self, key: Array, task: Task) -> Array:
        draws = jax.random.uniform(key, (_CANDIDATES + 1, 6 + task.image.shape[-1]))
        has_gradient = self.gradient.any()
        is_guided = has_gradient & (draws[0, 0] < _GUIDED_SHARE)
        moves = jax.vmap(lambda row: self._move(task, row, is_guided))(draws[1:])
        lengths = jnp.sqrt((moves**2).sum((1, 2, 3)))
        promise = (moves * (self.evidence + _TRUST * self.gradient)).sum((1, 2, 3)) / lengths
        # A rectangle that is at that edge of the ball already would change nothing.
        move = moves[jnp.where(lengths > 0.02 * self.radius, promise, -jnp.inf).argmax()]
        transfer = _TRANSFER_STEP * self.radius * jnp.sign(self.gradient)
        move = jnp.where(has_gradient & (self.side != FAR), transfer, move)
        return point_on_ray(task, self.point + move, self._next_radius())

    def _outward(self, task: Task, point: Array, side: Array) -> "Walk":
        """Take any move that does not fall back from a refusal, and grow until one succeeds."""
        is_kept = (side >= self.side) | self.gradient.any()
        point, side = select(is_kept, (point, side), (self.point, self.side))
        growth = jnp.array([_GROWTH_NEAR, _GROWTH_REFUSED, 1])[side]
        radius = jnp.minimum(self.radius * growth, 1)
        grown = (task.image + (point - task.image) * radius / self.radius).clip(0, 1)
        return self._replace(point=jnp.where(side == FAR, point, grown), radius=radius, side=side)

    def _homeward(self, task: Task, point: Array, side: Array) -> "Walk":
        """Take a move that succeeded, and learn from one that did not."""
        achieved, radius = side == FAR, self._next_radius()
        move = point - point_on_ray(task, self.point, radius)
        move /= jnp.maximum(jnp.linalg.norm(move.ravel()), 1e-3 * self.radius)
        pace = self.pace * jnp.exp(_STEERING * (achieved - _SUCCESS_RATE))
        least = jnp.where(side == REFUSED, _FAINTEST * _LEAST_SHRINK, _LEAST_SHRINK)
        return self._replace(
            point=jnp.where(achieved, point, self.point),
            radius=jnp.where(achieved, radius, self.radius),
            age=self.age + 1,
            pace=jnp.clip(pace, jnp.minimum(least, self.pace), _MOST_PACE),
            evidence=(1 - _FORGETTING) * self.evidence + (achieved - self.rate) * move,
            rate=self.rate + (achieved - self.rate) / 30,
        )

    def tell(self, task: Task, point: Array, answer: Answer) -> "Walk":
        side = jnp.where(answer.achieved, FAR, jnp.where(answer.abstained, REFUSED, NEAR))
        homeward, outward = self._homeward(task, point, side), self._outward(task, point, side)
        return select(self.side == FAR, homeward, outward)


def _span(size: int, share: Array, draw: Array) -> Array:
    """A mask of about `share` of an axis. It may overhang, so all places are equally likely."""
    length = jnp.clip(jnp.round(share * size), 1, size)
    offsets = jnp.arange(size) - (jnp.floor(draw * (size + length - 1)) - length + 1)
    return (offsets >= 0) & (offsets < length)
