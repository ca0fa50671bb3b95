"""Sparse-RS (Croce et al., 2022) for patches: a random search over colours and places."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.draws import Draws
from jaxdef.attacks.query.scores import is_better, score_loss
from jaxdef.attacks.query.square import HALVE_AFTER
from jaxdef.attacks.sparse_moves import (
    any_place,
    coloured_blocks,
    free_pixels,
    free_places,
    log_uniform,
    nearest,
)
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.pytree import require_range, select
from jaxdef.core.sparse_threats import square_at
from jaxdef.core.traits import Traits

# The paper moves the patch at one query in this many, by at most this share of the image's side.
_MOVE_EVERY, _LONGEST_MOVE = 4, 0.75
# A run ends after this many failed queries in a row for each value in the patch.
_PATIENCE = 12


class _Patch(NamedTuple):
    colours: Array
    """For every pixel of the image. Only those in the square are shown."""
    corner: Array


class _Found(NamedTuple):
    patch: _Patch
    loss: Array
    achieved: Array

    def beats(self, other: "_Found") -> Array:
        return is_better(self.loss, self.achieved, other.loss, other.achieved)


class _State(NamedTuple):
    held: _Found
    """The best of this run, which each candidate is a change to."""
    best: _Found
    candidate: _Patch
    """The next query. `tell` draws it, since a point does not show where its square lies."""
    key_data: Array
    queries: Array
    misses: Array
    """The queries since `held` last changed."""


def _shown(task: Task, patch: _Patch) -> Array:
    square = square_at(patch.corner, task.threat.eps, task.image.shape)
    return jnp.where(square[..., None], patch.colours, task.image)


class PatchRS(QueryAttack, saved_as="patch-rs"):
    """Sparse-RS for `Patch`: a random search that needs the model's scores.

    It starts from blocks of colour at a random place. One query in four moves the patch, and the
    others repaint a square of it in a corner of the colour cube. A change is kept if it cuts the
    margin. The squares shrink on the Square attack's schedule, and the moves grow shorter.

    Unlike the paper's, half of the moves are short from the start, and half of the changes to a
    single pixel turn over only one channel. A patch that has stopped improving, as a small one soon
    does, is given up for a new one elsewhere.

    Args:
        queries: the most for each image.
        initial_area: the first squares' share of the patch.

    Example:
        >>> attack = jaxdef.attacks.PatchRS(queries=100)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.Patch(10))
        >>> bool(outcome.success.any()), outcome.threat_model
        (True, 'score-based')

    Reference:
        Croce, Andriushchenko, Singh, Flammarion and Hein, "Sparse-RS: a Versatile Framework for
        Query-Efficient Sparse Black-Box Adversarial Attacks", 2022.
    """

    norms = ("patch",)
    needs_scores = True

    initial_area: float = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "initial_area", low=0, high=1)

    def traits(self) -> Traits:
        return super().traits().replace(geometry="over square patches", reads_region=True)

    def _start(self, draws: Draws, task: Task) -> _Found:
        block = jnp.maximum(jnp.round(jnp.sqrt(task.threat.eps) / 2), 1)
        corner = any_place(draws, free_places(task, draws.uniform()))
        patch = _Patch(coloured_blocks(draws, task.image.shape, block), corner)
        return _Found(patch, jnp.array(jnp.inf), jnp.array(False))

    def init(self, key: Array, task: Task) -> _State:
        start, zero = self._start(Draws(key), task), jnp.array(0)
        return _State(start, start, start.patch, jax.random.key_data(key), zero, zero)

    def _moved(self, draws: Draws, task: Task, patch: _Patch, progress: Array) -> _Patch:
        is_short, scale, cover = draws.uniform(3)
        longest = jnp.maximum(_LONGEST_MOVE * (1 - progress) * max(task.image.shape[:2]), 1)
        longest = jnp.where(is_short < 0.5, log_uniform(scale, longest), longest)
        shift = jnp.round((2 * draws.uniform(2) - 1) * (longest + 0.5)).astype(int)
        # Staying would waste the query.
        others = free_places(task, cover) & ~square_at(patch.corner, 1, task.image.shape)
        corner = jnp.where(others.any(), nearest(patch.corner + shift, others), patch.corner)
        return _Patch(jnp.roll(patch.colours, corner - patch.corner, (0, 1)), corner)

    def _repainted(self, draws: Draws, task: Task, patch: _Patch, progress: Array) -> _Patch:
        side, shape = task.threat.eps, task.image.shape
        spot, (is_fine, channel) = draws.uniform(2), draws.uniform(2)
        area = self.initial_area * 0.5 ** (1e4 * progress > jnp.array(HALVE_AFTER)).sum()
        size = jnp.maximum(jnp.floor(jnp.sqrt(area) * side), 1)
        corner = patch.corner + jnp.floor(spot * (side - size + 1))
        if task.region is not None:
            shown = free_pixels(task) & square_at(patch.corner, side, shape)
            corner = nearest(corner + size // 2, shown) - size // 2
        square = square_at(corner, size, shape)[..., None]
        colour = (draws.uniform(shape[-1]) < 0.5).astype(jnp.float32)
        is_same = (~square | (patch.colours == colour)).all()
        one_channel = jnp.arange(shape[-1]) == jnp.floor(channel * shape[-1])
        turned = jnp.where(one_channel, 1 - patch.colours, patch.colours)
        paint = jnp.where(is_same | ((size == 1) & (is_fine < 0.5)), turned, colour)
        return patch._replace(colours=jnp.where(square, paint, patch.colours))

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        return _shown(task, state.candidate)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        assert answer.scores is not None
        found = _Found(state.candidate, score_loss(task.goal, answer.scores), answer.achieved)
        wins = found.beats(state.held)
        held, misses = select(wins, found, state.held), jnp.where(wins, 0, state.misses + 1)
        best, queries = select(found.beats(state.best), found, state.best), state.queries + 1

        draws = Draws(jax.random.wrap_key_data(state.key_data), queries)
        change = draws, task, held.patch, queries / self.queries
        moves = (queries % _MOVE_EVERY == 0) & (free_places(task).sum() > 1)
        candidate = select(moves, self._moved(*change), self._repainted(*change))
        is_stuck = misses > _PATIENCE * task.image.shape[-1] * task.threat.eps**2
        start = self._start(draws, task)
        held, candidate, misses = select(
            is_stuck, (start, start.patch, 0 * misses), (held, candidate, misses)
        )
        return _State(held, best, candidate, state.key_data, queries, misses)

    def result(self, task: Task, state: _State) -> Array:
        return _shown(task, state.best.patch)
