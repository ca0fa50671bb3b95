"""Prune: a label-only search in L0 and for patches, which restores ever more of an example."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.draws import Draws
from jaxdef.attacks.sparse_moves import (
    any_place,
    coloured_blocks,
    far_corners,
    free_pixels,
    log_uniform,
    pick,
    squared_distances,
)
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.pytree import select
from jaxdef.core.sparse_threats import Patch, changed_pixels, largest, square_at
from jaxdef.core.traits import Traits

# A run's first queries are fresh random changes, and so is this share of the rest.
_OPENING, _FRESH = 40, 0.1
# A run ends after this many queries without progress, and this many more for each unit of size.
_PATIENCE, _PATIENCE_PER_PIXEL = 200, 20
# One move restores at most this share of the changed pixels.
_MOST_RESTORED = 0.2
# A new pixel lies within this squared distance of one that has changed.
_NEARBY = 8


class _State(NamedTuple):
    point: Array
    """The example with the fewest changed pixels; the image itself until there is one."""
    size: Array
    """Its `_size`: infinite until there is one, and −1 once it is within the radius."""
    queries: Array
    """In this run."""
    misses: Array
    """The queries since the size last fell."""


def _new_run(task: Task) -> _State:
    return _State(task.image, jnp.array(jnp.inf), jnp.array(0), jnp.array(0))


def _square_around(centre: Array, side: Array, shape: tuple[int, ...]) -> Array:
    """Mark the square at this centre, moved as little as will keep it in the image."""
    last = jnp.maximum(jnp.array(shape[:2]) - side, 0)
    return square_at(jnp.clip(jnp.round(centre - (side - 1) / 2), 0, last), side, shape)


def _centre(changed: Array) -> Array:
    sums = [(changed.sum(1 - axis) * jnp.arange(changed.shape[axis])).sum() for axis in range(2)]
    return jnp.stack(sums) / jnp.maximum(changed.sum(), 1)


def _core(task: Task, changed: Array) -> Array:
    """The pixels that need not be restored: a square in the middle of a patch, and none in L0."""
    if not isinstance(task.threat, Patch):
        return jnp.zeros_like(changed)
    return _square_around(_centre(changed), jnp.asarray(task.threat.eps), changed.shape)


def _size(task: Task, point: Array) -> Array:
    """The number to lower: the changed pixels outside the core."""
    changed = changed_pixels(task.image, point)
    return (changed & ~_core(task, changed)).sum(dtype=jnp.float32)


class Prune(QueryAttack, saved_as="prune"):
    """A search in `L0` or `Patch` that needs only labels. It is this library's own.

    It first finds an example that changes too much: random pixels, a larger patch, or an image of
    another class. Each query then restores a few pixels, and is kept if it still meets the goal.
    Half of the queries also strengthen what is left. In L0 they set as many new pixels or fewer,
    or push colours to their ends; in a patch they repaint a part of the square in its middle. A
    tenth of the queries try a fresh random change that is smaller than the example. When that
    stops shrinking, the search starts again.

    Labels say little in these threats, so it leaves more images correct than `SparseRS` and
    `PatchRS` do.

    Args:
        queries: the most for each image.

    Example:
        >>> attack = jaxdef.attacks.Prune(queries=200)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.L0(60))
        >>> bool(outcome.success.any()), outcome.threat_model
        (True, 'boundary')

    Reference:
        Restoring pixels for as long as an example holds is from the pointwise attack of Schott,
        Rauber, Bethge and Brendel, "Towards the First Adversarially Robust Neural Network Model on
        MNIST", 2019.
    """

    norms = ("l0", "patch")
    num_starts = 4

    def traits(self) -> Traits:
        geometry = "by restoring pixels"
        return super().traits().replace(needs_start=True, geometry=geometry, reads_region=True)

    def init(self, key: Array, task: Task) -> _State:
        return _new_run(task)

    def _fresh(self, draws: Draws, task: Task, state: _State, paint: Array) -> Array:
        """A random change, from the radius up to the example's size; or one of the starts."""
        image, free, eps = task.image, free_pixels(task), jnp.maximum(task.threat.eps, 1)
        scale, kind, start = draws.uniform(3)
        is_found = jnp.isfinite(state.size)
        widest = task.distance(jnp.where(is_found, state.point, image + 1))
        radius = jnp.floor(eps * jnp.maximum(widest / eps, 1) ** scale)
        if isinstance(task.threat, Patch):
            chosen = _square_around(any_place(draws, free), radius, image.shape)
        else:
            chosen = pick(draws, free, radius)
        # Noise seldom reaches a target, so some changes take their colours from a start.
        start = task.starts[(start * self.num_starts).astype(int)]
        chosen |= ~is_found & (kind < 0.1)
        return jnp.where(chosen[..., None], jnp.where(kind < 0.25, start, paint), image)

    def _pruned(self, draws: Draws, task: Task, point: Array, paint: Array) -> Array:
        """The example with a few pixels restored, and half of the time with others strengthened."""
        image = task.image
        scale, kind, amount = draws.uniform(3)
        changed = changed_pixels(image, point)
        core, count = _core(task, changed), log_uniform(scale, _MOST_RESTORED * changed.sum())
        noise = draws.uniform(*changed.shape)
        spots = core & free_pixels(task) if isinstance(task.threat, Patch) else changed
        spot = any_place(draws, spots)
        if isinstance(task.threat, Patch):  # Its outer pixels go first.
            noise *= 1 + squared_distances(_centre(changed), image.shape)
            side = log_uniform(amount, task.threat.eps / 2)
            enter = core & _square_around(spot, side, image.shape)
        else:
            is_near = squared_distances(spot, image.shape) <= _NEARBY * count
            among = free_pixels(task) & ~changed & is_near
            enter = pick(draws, among, jnp.ceil(amount * count))
        leave = largest((changed & ~core) * noise, count)
        ends = (changed & (noise / noise.max() < amount**2))[..., None] & (kind > 0.85)
        point = jnp.where(ends, point > image, point)
        point = jnp.where(enter[..., None] & (kind > 0.5) & (kind <= 0.85), paint, point)
        return jnp.where(leave[..., None], image, point)

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        draws = Draws(key)
        kind, block = draws.uniform(2)
        if isinstance(task.threat, Patch):
            side = log_uniform(block, task.threat.eps)
            paint = coloured_blocks(draws, task.image.shape, side)
        else:
            paint = far_corners(draws, task.image)
        opens = jnp.isinf(state.size) | (state.queries < _OPENING)
        fresh = self._fresh(draws, task, state, paint)
        pruned = self._pruned(draws, task, state.point, paint)
        return task._confine(jnp.where(opens | (kind < _FRESH), fresh, pruned))

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        size = jnp.where(task.threat.allows(task.distance(point)), -1, _size(task, point))
        point, size = select(answer.achieved & (size <= state.size), (point, size), state[:2])
        misses = jnp.where(size < state.size, 0, state.misses + 1)
        is_stuck = misses > _PATIENCE + _PATIENCE_PER_PIXEL * size
        return select(is_stuck, _new_run(task), _State(point, size, state.queries + 1, misses))

    def done(self, task: Task, state: _State) -> Array:
        return state.size < 0

    def result(self, task: Task, state: _State) -> Array:
        return state.point
