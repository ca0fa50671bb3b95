"""A score-based search along a surrogate's gradients, after GFCS (Lord et al., 2022)."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters import Model, as_defense
from jaxdef.attacks.query.scores import is_better, score_loss
from jaxdef.attacks.transfer.diversity import diversify
from jaxdef.core.attack import Answer, QueryAttack, Task, finite
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, select
from jaxdef.core.threats import unit
from jaxdef.core.traits import Traits

# The `scale` of the resized copies, as in `InputDiversity`.
_CANVAS = 1.15


class _Best(NamedTuple):
    change: Array
    """The sum of the kept moves. It is projected only for a query, so it may leave the threat."""
    point: Array
    scores: Array
    loss: Array
    achieved: Array


class _State(NamedTuple):
    best: _Best
    move: Array
    """What the next query adds to the best change."""
    failures: Array
    """The moves that have failed since one was last kept."""
    key_data: Array


class PriorGuided(QueryAttack, saved_as="prior"):
    """A score-based search whose directions are a surrogate model's gradients.

    It tries a direction and then its opposite, and keeps a move that cuts the model's margin. The
    first direction is the surrogate's gradient toward the class that the model itself ranks next.
    Once that fails, directions are taken on resized copies, half of them for random class weights.
    Each query costs one gradient of the surrogate. It works in L∞, L2 and threats of your own.

    It follows GFCS (fiveai/GFCS), which also takes a gradient first and random class weights
    second. GFCS works only in L2, projects each move where this projects their sum, tries
    surrogates one by one, and resizes nothing.

    Args:
        queries: the most for each image.
        surrogate: a differentiable model with the same classes; for several, their `Ensemble`.
            `evaluate` passes the ensemble of `--sources`.
        step: a move's Euclidean length, as a share of the steepest step of the whole radius.

    Example:
        >>> attack = jaxdef.attacks.PriorGuided(surrogate=model, queries=5)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.Linf(0.2))
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Lord, Mueller and Bertinetto, "Attacking Deep Networks with Surrogate-Based Adversarial
        Black-Box Methods Is Easy", 2022.
    """

    needs_scores = True

    queries: int = 1000
    surrogate: Model | None = None
    step: float = 0.7

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "step", low=0)
        if self.surrogate is not None:
            object.__setattr__(self, "surrogate", as_defense(self.surrogate))

    def traits(self) -> Traits:
        return super().traits().replace(gradient="surrogate", reads_region=True)

    def map_surrogate(self, change: Callable[[Defense], Defense]) -> Self:
        if self.surrogate is None:
            return self
        return self.replace(surrogate=change(as_defense(self.surrogate)))

    def _direction(self, key: Array, task: Task, best: _Best, stuck: Array) -> Array:
        """A gradient of the surrogate at the best point; a randomised one if it is `stuck`."""
        assert self.surrogate is not None
        surrogate = as_defense(self.surrogate)
        model_key, copy_key, class_key, noise_key = jax.random.split(key, 4)

        def answer(point: Array) -> Array:
            return surrogate(model_key, diversify(copy_key, point, _CANVAS, stuck)[None]).scores[0]

        scores, pull_back = jax.vjp(answer, best.point)
        if len(scores) != task.num_classes:
            raise InputError(
                f"the surrogate has {len(scores)} classes and the model has {task.num_classes}"
            )
        draws = jax.random.uniform(class_key, (task.num_classes + 1,), minval=-1)
        toward = finite(jax.grad(lambda z: -score_loss(task.goal, z))(best.scores))
        weights = jnp.where(stuck & (draws[0] < 0), draws[1:], toward)
        free = 1 if task.region is None else task.region
        gradient = free * finite(pull_back(weights.astype(scores.dtype))[0])
        # Where the surrogate is flat, any direction beats asking the same again.
        noise = free * jax.random.normal(noise_key, gradient.shape)
        return jnp.where(gradient.any(), gradient, noise)

    def init(self, key: Array, task: Task) -> _State:
        if self.surrogate is None:
            raise InputError(
                "PriorGuided has no surrogate; pass surrogate=MODEL, or name one with --sources"
            )
        still, scores = jnp.zeros_like(task.image), jnp.zeros(task.num_classes)
        best = _Best(still, task.image, scores, jnp.array(jnp.inf), jnp.array(False))
        # The first query is the image itself. Starting at −1 keeps it from counting as a failure.
        return _State(best, still, jnp.array(-1), jax.random.key_data(key))

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        return task.project(task.image + state.best.change + state.move)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        assert answer.scores is not None
        best, loss = state.best, score_loss(task.goal, answer.scores)
        better = is_better(loss, answer.achieved, best.loss, best.achieved)
        moved = _Best(best.change + state.move, point, answer.scores, loss, answer.achieved)
        best, failures = select(better, moved, best), jnp.where(better, 0, state.failures + 1)

        key, now = jax.random.split(jax.random.wrap_key_data(state.key_data))
        direction = self._direction(now, task, best, stuck=failures >= 2)
        # Move along the gradient itself, since in L∞ its sign would stall among the corners. After
        # an odd number of failures, try the last move's opposite first.
        length = task.threat.eps * jnp.linalg.norm(task.threat.ascent(direction).ravel())
        move = jnp.where(failures % 2, -state.move, self.step * length * unit(direction))
        return _State(best, move, failures, jax.random.key_data(key))

    def result(self, task: Task, state: _State) -> Array:
        return state.best.point
