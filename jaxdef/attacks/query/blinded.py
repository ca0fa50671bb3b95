"""Query blinding: any query attack, under just enough noise to pass a stateful defense."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.query.adba import ADBA
from jaxdef.attacks.query.oars import adapt_spread
from jaxdef.attacks.wrapper import QueryWrapper
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.eight_bit import rounds_each_value
from jaxdef.core.pytree import require_range, select
from jaxdef.core.threats import TINY, clip_pixels
from jaxdef.core.traits import Traits

_FIRST_NOISE, _MOST_NOISE = 1 / 255, 0.25
# A query is sent this many times before the base is told that it was rejected.
_TRIES = 16
# Under noise, one query in this many is the base's best example as it is.
_TRIAL_EVERY = 32


class _State(NamedTuple):
    base: Any
    key_data: Array
    """The key for the base's queries, kept so that `tell` can draw the same query again."""
    noise: Array
    """The amplitude of the uniform noise; 0 until the first rejection."""
    misses: Array
    """Rejections in a row."""
    queries: Array


class Blinded(QueryWrapper, saved_as="blinded"):
    """Adds uniform noise to another attack's queries, to pass a defense that rejects similar ones.

    There is no noise until the first rejection. Then it grows after each rejection and shrinks
    after each answer, so that the share of rejected queries settles at `rejections`. A rejected
    query is sent again under new noise, and the base hears of it only after 16 rejections in a row.
    Noisy queries may lie outside the radius, so each 32nd query tries the base's best example
    without noise, pushed out to the radius. The result is pushed out too, so within a finite radius
    its distance is not the least.

    This is OARS's adapting and resampling, applied to query blinding. The paper instead adapts the
    step sizes within each label-only attack. It does not hide from a service that closes an account
    at its first rejection.

    Args:
        queries: the most for each image, rejected ones included. The base's own are ignored.
        base: any query attack.
        rejections: the share of rejected queries to settle at. A higher one needs less noise.

    Example:
        >>> guarded = jaxdef.defenses.Blacklight(model, history=100)
        >>> attack = jaxdef.attacks.Blinded(queries=100)
        >>> outcome = jaxdef.run(attack, guarded, images, labels, jaxdef.Linf(0.1))
        >>> outcome.threat_model
        'boundary'

    Reference:
        Feng, Hooda, Mangaokar, Fawaz, Jha and Prakash, "Stateful Defenses for Machine Learning
        Models Are Not Yet Secure Against Black-box Attacks", 2023.
    """

    base: QueryAttack = dataclasses.field(default_factory=ADBA)
    rejections: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "rejections", low=0.01, high=0.99)

    def traits(self) -> Traits:
        return super().traits().replace(pushes_to_radius=True)

    def init(self, key: Array, task: Task) -> _State:
        own, zero = jax.random.key_data(jax.random.fold_in(key, 1)), jnp.array(0)
        return _State(self._inner().init(key, task), own, jnp.array(0.0), zero, zero)

    def _base_query(self, task: Task, state: _State) -> Array:
        """What the base wants to ask now, before the noise."""
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key_data), state.queries)
        query = clip_pixels(self._inner().ask(key, task, state.base))
        return task.snap(query) if rounds_each_value(task.threat) else query

    def _tries_result(self, task: Task, state: _State) -> Array:
        due = (state.queries + 1) % _TRIAL_EVERY == 0
        return due & (state.noise > 0) & jnp.isfinite(task.threat.eps)

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        noise = state.noise * jax.random.uniform(key, task.image.shape, minval=-1)
        result = task.project(self.result(task, state))
        noisy = task._probe_around(self._base_query(task, state), noise)
        return jnp.where(self._tries_result(task, state), result, noisy)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        rejected = jnp.asarray(answer.abstained)
        misses = jnp.where(rejected, (state.misses + 1) % _TRIES, 0)
        told = self._inner().tell(task, state.base, self._base_query(task, state), answer)
        noise = jnp.maximum(state.noise, jnp.where(rejected, _FIRST_NOISE, 0))
        noise = adapt_spread(noise, rejected, self.rejections)
        after = state._replace(
            base=select(misses == 0, told, state.base),
            noise=jnp.minimum(noise, _MOST_NOISE),
            misses=misses,
        )
        return select(self._tries_result(task, state), state, after)._replace(
            queries=state.queries + 1
        )

    def done(self, task: Task, state: _State) -> Array:
        return self._inner().done(task, state.base)

    def result(self, task: Task, state: _State) -> Array:
        point = self._inner().result(task, state.base)
        # Push the example out to the radius, since the closest success may owe much to its noise.
        longer = task.threat.eps / (task.distance(point) + TINY)
        stretches = (state.noise > 0) & jnp.isfinite(longer) & (longer > 1)
        return jnp.where(stretches, task.image + longer * (point - task.image), point)
