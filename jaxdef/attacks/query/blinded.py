"""Any query attack behind just enough noise to pass a stateful defense."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.query.adba import ADBA
from jaxdef.attacks.query.oars import adapted
from jaxdef.attacks.query.wrapper import AroundQueries
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.eight_bit import rounds_each_value
from jaxdef.core.pytree import require_range, select
from jaxdef.core.threats import TINY, clip_pixels
from jaxdef.core.traits import Traits

_FIRST_NOISE, _MOST_NOISE = 1 / 255, 0.25
_TRIES, _TRIAL_EVERY = 16, 32


class _State(NamedTuple):
    base: Any
    key_data: Array
    """For the base's next query, which `tell` must draw again."""
    noise: Array
    misses: Array
    """Rejections in a row."""
    queries: Array


class Blinded(AroundQueries, saved_as="blinded"):
    """Adds uniform noise to another attack's queries, and learns from rejections how much.

    The base does not hear of a rejection unless 16 come in a row: its query is sent again under new
    noise. Until the first rejection there is no noise. After it, each 32nd query tries the base's
    best example as it is, pushed out to the radius. Noisy queries may lie outside the radius.
    The example is pushed out too, so within a finite radius its distance is not the least.

    This is OARS's adapting and resampling, applied to query blinding. The paper instead adapts the
    step sizes within each label-only attack.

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

    def _base_state(self, state: _State) -> Any:
        return state.base

    def init(self, key: Array, task: Task) -> _State:
        own, zero = jax.random.key_data(jax.random.fold_in(key, 1)), jnp.array(0)
        return _State(self._inner().init(key, task), own, jnp.array(0.0), zero, zero)

    def _wanted(self, task: Task, state: _State) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key_data), state.queries)
        query = clip_pixels(self._inner().ask(key, task, state.base))
        return task.snap(query) if rounds_each_value(task.threat) else query

    def _is_trial(self, task: Task, state: _State) -> Array:
        due = (state.queries + 1) % _TRIAL_EVERY == 0
        return due & (state.noise > 0) & jnp.isfinite(task.threat.eps)

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        noise = state.noise * jax.random.uniform(key, task.image.shape, minval=-1)
        trial = task.project(self.result(task, state))
        noisy = task._probe_around(self._wanted(task, state), noise)
        return jnp.where(self._is_trial(task, state), trial, noisy)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        rejected = jnp.asarray(answer.abstained)
        misses = (state.misses + 1) % _TRIES * rejected
        told = self._inner().tell(task, state.base, self._wanted(task, state), answer)
        noise = adapted(
            jnp.maximum(state.noise, rejected * _FIRST_NOISE), rejected, self.rejections
        )
        after = state._replace(
            base=select(misses == 0, told, state.base),
            noise=jnp.minimum(noise, _MOST_NOISE),
            misses=misses,
        )
        return select(self._is_trial(task, state), state, after)._replace(queries=state.queries + 1)

    def result(self, task: Task, state: _State) -> Array:
        point = self._inner().result(task, state.base)
        # Under noise, the closest success was a lucky one.
        longer = task.threat.eps / (task.distance(point) + TINY)
        stretches = (state.noise > 0) & jnp.isfinite(longer) & (longer > 1)
        return jnp.where(stretches, task.image + longer * (point - task.image), point)
