"""FarSide: a label-only attack for defenses that abstain.

This file chooses where the walks start, and which of them gets the queries. `rectangle_walk` has
the walk itself.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters import Model, as_defense
from jaxdef.attacks.query.corners import point_on_ray
from jaxdef.attacks.query.rectangle_walk import FAR, NEAR, Walk
from jaxdef.core.attack import Answer, QueryAttack, Task, finite
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Targeted
from jaxdef.core.pytree import select
from jaxdef.core.threats import unit
from jaxdef.core.traits import Traits

# The rays toward this many of the nearest start images are each bisected this many times.
_RAYS, _HALVINGS = 10, 5
_SCOUTING = _RAYS * _HALVINGS
# The other queries are cut into this many turns, of at least this length.
_TURNS, _SHORTEST_TURN = 32, 30
# So many walks get a turn before any gets a second.
_FIRST_WALKS = 4
# A walk has settled if its last turn shrank the radius by less than this share for each query.
_SETTLED = 2e-5


class _Entry(NamedTuple):
    walk: Walk
    rival: Array
    """The place, in the surrogate's ranking of wrong classes, of the class to aim at."""
    aim: Array
    """That class; −1 until the surrogate has seen the walk's first query."""


class _State(NamedTuple):
    queries: Array
    nearest: Array
    """The numbers of the start images whose rays are bisected."""
    low: Array
    high: Array
    """Each ray fails at `low`. It succeeds at `high`, unless that is still 1."""
    current: _Entry
    other: _Entry
    """The closest of the walks that are not running."""
    before: Array
    """The current walk's distance when its turn began."""
    walks: Array
    """How many have been started."""


class FarSide(QueryAttack, saved_as="far-side"):
    """A label-only attack in L∞ for defenses that abstain, such as BUZZ. It is minimal.

    Such a defense puts a zone of refusals between the classes. This attack first gets across that
    zone, to a point that is accepted and wrong, and then walks along the far side toward the image.
    Each query shrinks the radius a little and pushes one rectangle to the edge of the ball, and the
    walk moves there if that still succeeds. The shrinking is steered so that a fifth of the queries
    succeed. Earlier answers decide which rectangles are worth a query, and a long run of refusals
    makes the moves fainter. It believes each answer, so a random defense can mislead it.

    Walks start in turn from the image and from images of other classes. One from the image grows
    its change until it succeeds, and takes a refusal as a sign of progress. With a surrogate it
    does so along that model's gradient toward one wrong class after another, so it starts from a
    transferred example. Four walks get a turn each, and the closest goes on. Whenever it settles,
    a new one is tried, since another class may lie much nearer.

    Args:
        queries: the most for each image, those for a start included.
        surrogate: a differentiable model with the same classes, if the attacker has one. Its
            gradient also suggests half of the moves, and each query then costs one gradient.
            `evaluate` passes the ensemble of any `--sources`.

    Example:
        >>> cautious = jaxdef.defenses.Threshold(model, 0.6)
        >>> attack = jaxdef.attacks.FarSide(queries=200)
        >>> outcome = jaxdef.run(attack, cautious, images, labels, jaxdef.Linf(0.3))
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        The method is this library's. Its moves are like those of Andriushchenko et al., "Square
        Attack", 2020, and its walk is like that of Brendel et al., "Decision-Based Adversarial
        Attacks", 2018.
    """

    norms = ("linf",)
    minimal = True
    num_starts = 32

    surrogate: Model | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.surrogate is not None:
            object.__setattr__(self, "surrogate", as_defense(self.surrogate))

    def traits(self) -> Traits:
        traits = super().traits().replace(geometry="the corners of an L∞ ball")
        if self.surrogate is None:
            return traits
        return traits.replace(gradient="surrogate", reads_region=True)

    def map_surrogate(self, change: Callable[[Defense], Defense]) -> Self:
        if self.surrogate is None:
            return self
        return self.replace(surrogate=change(as_defense(self.surrogate)))

    def _from_the_image(self, task: Task, rival: Array) -> _Entry:
        radius = jnp.clip(jnp.float32(task.threat.eps) / 2, 1 / 255, 0.05)
        return _Entry(Walk.begin(task.image, radius, jnp.int32(NEAR)), rival, jnp.int32(-1))

    def _from_a_ray(self, task: Task, state: _State, rank: Array) -> _Entry:
        """A walk from the ray that is `rank`-th shortest."""
        ray = jnp.argsort(state.high)[rank % _RAYS]
        radius = state.high[ray]
        point = task.snap(point_on_ray(task, task.starts[state.nearest[ray]], radius))
        walk = Walk.begin(point, radius, jnp.where(radius < 1, FAR, NEAR))
        return _Entry(walk, jnp.int32(0), jnp.int32(-1))

    def _new_walk(self, task: Task, state: _State) -> _Entry:
        if isinstance(task.goal, Targeted) and self.surrogate is None:
            return self._from_a_ray(task, state, state.walks)  # Noise seldom reaches a given class.
        count = state.walks // 2
        from_image, from_ray = (
            self._from_the_image(task, count),
            self._from_a_ray(task, state, count),
        )
        return select(state.walks % 2 == 0, from_image, from_ray)

    def init(self, key: Array, task: Task) -> _State:
        nearest = jnp.argsort(((task.starts - task.image) ** 2).sum((1, 2, 3)))[:_RAYS]
        zero, low, high = jnp.int32(0), jnp.zeros(_RAYS), jnp.ones(_RAYS)
        entry = self._from_the_image(task, zero)
        return _State(zero, nearest, low, high, entry, entry, jnp.float32(jnp.inf), zero)

    def _bisection(self, state: _State) -> tuple[Array, Array]:
        """The ray that is being bisected, and the radius to try on it."""
        ray = jnp.minimum(state.queries // _HALVINGS, _RAYS - 1)
        return ray, (state.low[ray] + state.high[ray]) / 2

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        ray, radius = self._bisection(state)
        on_ray = point_on_ray(task, task.starts[state.nearest[ray]], radius)
        return jnp.where(state.queries < _SCOUTING, on_ray, state.current.walk.ask(key, task))

    def _with_gradient(self, task: Task, entry: _Entry, point: Array, key: Array) -> _Entry:
        """Average the surrogate's gradient at this query into the walk's."""
        if self.surrogate is None:
            return entry
        surrogate, label = as_defense(self.surrogate), task.goal.label
        scores, pull_back = jax.vjp(lambda x: surrogate(key, x[None]).scores[0], point)
        if len(scores) != task.num_classes:
            raise InputError(
                f"the surrogate has {len(scores)} classes and the model has {task.num_classes}"
            )
        rivals = jnp.argsort(-scores.at[label].set(-jnp.inf))
        aim = jnp.where(entry.aim < 0, rivals[entry.rival % (len(scores) - 1)], entry.aim)
        goal = task.goal if isinstance(task.goal, Targeted) else Targeted(label, aim)
        free = 1 if task.region is None else task.region
        gradient = free * finite(pull_back(jax.grad(goal.loss)(scores))[0])
        gradient = unit(unit(entry.walk.gradient) + unit(gradient)) * point.size**0.5
        return entry._replace(walk=entry.walk._replace(gradient=gradient), aim=aim)

    def _next_turn(self, task: Task, state: _State, length: Array) -> _State:
        """Go on with the current walk, go back to a closer one, or start a new one."""
        own, others = state.current.walk.distance, state.other.walk.distance
        # The factor by which the last turn shrank the radius, and what more such turns would give.
        factor = jnp.where(jnp.isfinite(state.before), own / state.before, 0.5)
        at_the_end = own * factor ** ((self.queries - state.queries) / length)
        is_moving = factor < 1 - _SETTLED * length
        is_moving |= jnp.isfinite(task.threat.eps) & (at_the_end <= task.threat.eps)
        has_choice = state.walks >= _FIRST_WALKS
        goes_on = has_choice & is_moving & (own * factor < others)
        goes_back = has_choice & (others < own)

        closest = select(own < others, state.current, state.other)
        new = state._replace(
            current=self._new_walk(task, state), other=closest, walks=state.walks + 1
        )
        back = state._replace(current=state.other, other=state.current)
        state = select(goes_on, state, select(goes_back, back, new))
        return state._replace(before=state.current.walk.distance)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        ray, radius = self._bisection(state)
        bisected = select(
            answer.achieved,
            state._replace(high=state.high.at[ray].set(radius)),
            state._replace(low=state.low.at[ray].set(radius)),
        )
        entry = state.current._replace(walk=state.current.walk.tell(task, point, answer))
        entry = self._with_gradient(task, entry, point, jax.random.key(state.queries))
        state = select(state.queries < _SCOUTING, bisected, state._replace(current=entry))
        state = state._replace(queries=state.queries + 1)

        walked, length = (
            state.queries - _SCOUTING,
            jnp.maximum(self.queries // _TURNS, _SHORTEST_TURN),
        )
        is_over = (walked >= 0) & (walked % length == 0)
        return select(is_over, self._next_turn(task, state, length), state)

    def result(self, task: Task, state: _State) -> Array:
        on_ray = self._from_a_ray(task, state, jnp.int32(0))
        walks = on_ray.walk, state.other.walk, state.current.walk
        distances = jnp.stack([walk.distance for walk in walks])
        closest = jnp.stack([walk.point for walk in walks])[distances.argmin()]
        return jnp.where(jnp.isinf(distances.min()), task.image, closest)
