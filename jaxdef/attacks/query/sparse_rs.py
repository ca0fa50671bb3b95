"""Sparse-RS (Croce et al., 2022) in L0: a random search over sets of pixels, by the scores."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.draws import Draws
from jaxdef.attacks.query.scores import is_better, score_loss
from jaxdef.attacks.sparse_moves import far_corners, free_pixels, pick, squared_distances
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.pytree import require_range, select
from jaxdef.core.sparse_threats import changed_pixels, place_of_largest
from jaxdef.core.traits import Traits

# The paper's schedule: after each of these shares of the queries, the first share of pixels to
# redraw is divided by the next number.
_STAGES, _DIVISORS = (0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8), (2, 4, 5, 6, 8, 10, 12, 15, 20)
# A nearby pixel is within this squared distance.
_NEARBY = 5


class _State(NamedTuple):
    point: Array
    loss: Array
    achieved: Array
    queries: Array


class SparseRS(QueryAttack, saved_as="sparse-rs"):
    """Sparse-RS: a random search in L0 that needs the model's scores.

    It sets `eps` random pixels to corners of the colour cube. Each query restores some of them and
    sets as many others, and is kept if it cuts the margin. The share that is redrawn falls over the
    run, on the paper's schedule, until it is one pixel.

    Unlike the paper's, colours far from a pixel's own are likelier, and some single pixels move
    only to a neighbour or take another colour.

    Args:
        queries: the most for each image.
        initial_share: the paper's α. The first queries redraw half of this share of the pixels.
        nearby: the share of moves of one pixel that stay near it. 0 gives the paper's moves.

    Example:
        >>> attack = jaxdef.attacks.SparseRS(queries=100)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.L0(30))
        >>> bool(outcome.success.any()), outcome.threat_model
        (True, 'score-based')

    Reference:
        Croce, Andriushchenko, Singh, Flammarion and Hein, "Sparse-RS: a Versatile Framework for
        Query-Efficient Sparse Black-Box Adversarial Attacks", 2022.
    """

    norms = ("l0",)
    needs_scores = True

    initial_share: float = 0.3
    nearby: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "initial_share", "nearby", low=0, high=1)

    def traits(self) -> Traits:
        return super().traits().replace(geometry="over sets of pixels", reads_region=True)

    def init(self, key: Array, task: Task) -> _State:
        return _State(task.image, jnp.array(jnp.inf), jnp.array(False), jnp.array(0))

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        image, count, draws = task.image, task.threat.eps, Draws(key)
        stage = (state.queries / self.queries > jnp.array(_STAGES)).sum()
        swaps = jnp.maximum(jnp.floor(count * self.initial_share / jnp.array(_DIVISORS)[stage]), 1)
        changed = changed_pixels(image, state.point)
        leave = pick(draws, changed, swaps)
        stay = changed & ~leave
        is_local = (leave.sum() == 1) & (draws.uniform() < self.nearby)
        is_near = squared_distances(place_of_largest(leave), image.shape) <= _NEARBY
        among = free_pixels(task) & ~stay & (is_near | ~is_local)
        enter = pick(draws, among, count - stay.sum())
        point = jnp.where(stay[..., None], state.point, image)
        return jnp.where(enter[..., None], far_corners(draws, image), point)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        assert answer.scores is not None
        loss = score_loss(task.goal, answer.scores)
        found = _State(point, loss, answer.achieved, state.queries)
        wins = is_better(loss, answer.achieved, state.loss, state.achieved)
        return select(wins, found, state)._replace(queries=state.queries + 1)

    def result(self, task: Task, state: _State) -> Array:
        return state.point
