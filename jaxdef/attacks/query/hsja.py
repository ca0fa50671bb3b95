"""HopSkipJump (Chen et al., 2020): a label-only walk along the decision boundary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.query.boundary_walk import (
    PROBE,
    BoundaryWalk,
    add_probe,
    past_boundary,
    select_phase,
)
from jaxdef.core.attack import Answer, Task
from jaxdef.core.pytree import require_range, select
from jaxdef.core.threats import Linf, unit

# The phases: find a success, bisect to the boundary, probe for its normal, and step along that.
_START, _BISECT, _PROBE, _STEP = 0, 1, PROBE, 3
_NOISE_BEFORE_STARTS = 16
_MAX_HALVINGS = 20


class _State(NamedTuple):
    phase: Array
    spent: Array
    """Queries made in this phase."""
    iteration: Array
    point: Array
    """Adversarial, once a start is found."""
    low: Array
    """While bisecting, a distance toward `point` at which the attack is known to fail."""
    signed_sum: Array
    """With the next two fields, the estimate of the normal; see `boundary_walk`."""
    plain_sum: Array
    votes: Array
    best: Array
    best_distance: Array


class HopSkipJump(BoundaryWalk, saved_as="hsja"):
    """HopSkipJump, a minimal attack that needs only labels. `TtBA` usually gets closer in L2.

    It estimates the boundary's normal from random probes, steps along it, and bisects back to the
    boundary. It differs from the paper in `precision`, and in its start: after 16 noise images have
    failed, it tries 8 images of other classes.

    On an accelerator, when few images are in flight, the engine asks up to 64 probes in one step.
    The queries and the result are those of one probe a step. A subclass is always asked one at a
    time.

    Args:
        queries: the most for each image, those for a start included.
        initial_probes: iteration t makes this many probes times √t.
        max_probes: the most probes in one iteration.
        precision: a probe's length, as a share of the current distance. The bisection is √d times
            finer, for an image of d values. The paper's share is 1/d, at which float32 rounding
            drowns the estimate.
        memory: the share of each estimate of the normal that the next one inherits, which helps on
            small budgets. The paper's is 0.

    Example:
        >>> attack = jaxdef.attacks.HopSkipJump(queries=50, initial_probes=10)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.L2())
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Chen, Jordan and Wainwright, "HopSkipJumpAttack: A Query-Efficient Decision-Based Attack",
        2020.
    """

    num_starts = 8

    initial_probes: int = 100
    max_probes: int = 10_000
    precision: float = 0.01
    memory: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "initial_probes", "max_probes", low=1)
        require_range(self, "precision", low=1e-6, high=1)
        require_range(self, "memory", low=0, high=1)

    def init(self, key: Array, task: Task) -> _State:
        zeros, zero = jnp.zeros_like(task.image), jnp.array(0)
        return _State(
            phase=jnp.array(_START),
            spent=zero,
            iteration=zero,
            point=task.image,
            low=jnp.array(0.0),
            signed_sum=zeros,
            plain_sum=zeros,
            votes=zero,
            best=task.image,
            best_distance=jnp.array(jnp.inf),
        )

    def _middle(self, task: Task, state: _State) -> Array:
        """The distance that the bisection tries next."""
        return (state.low + task.distance(state.point)) / 2

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        noise = jax.random.uniform(key, task.image.shape)
        turn = state.spent - _NOISE_BEFORE_STARTS
        tries_start = (turn >= 0) & (turn < self.num_starts)
        start = jnp.where(tries_start, task.starts[turn % self.num_starts], noise)

        middle = task.threat.replace(eps=self._middle(task, state)).project(task.image, state.point)

        direction = 2 * noise - 1
        if not isinstance(task.threat, Linf):
            direction = jax.lax.erf_inv(direction * (1 - 1e-7))  # Gaussian, from the same draw.
        length = self.precision * jnp.linalg.norm((state.point - task.image).ravel())
        if task.eight_bit:  # A shorter probe would be rounded away.
            length = jnp.maximum(length, 0.4 / 255 * task.image.size**0.5)
        probe = task._probe_around(state.point, length * unit(direction))

        # The step starts at distance / √t, and is halved until it lands on a success.
        size = task.distance(state.point) / jnp.sqrt(state.iteration) * 0.5**state.spent
        step = state.point + size * task.threat.ascent(self._normal(state))
        return jax.lax.select_n(state.phase, start, middle, probe, step)

    def _probes(self, state: _State) -> Array:
        wanted = self.initial_probes * jnp.sqrt(state.iteration)
        return jnp.minimum(wanted, self.max_probes).astype(jnp.int32)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        def enter(phase: int, state: _State) -> _State:
            return state._replace(phase=jnp.array(phase), spent=jnp.array(0))

        def next_iteration(state: _State) -> _State:
            inherited, zeros = self.memory * self._normal(state), jnp.zeros_like(point)
            cleared = state._replace(signed_sum=inherited, plain_sum=zeros, votes=jnp.array(0))
            return enter(_PROBE, cleared)._replace(iteration=state.iteration + 1)

        state = state._replace(spent=state.spent + 1)
        landed = enter(_BISECT, state._replace(point=point, low=jnp.array(0.0)))
        after_start = select(answer.achieved, landed, state)

        failed = state._replace(low=self._middle(task, state))
        bisected = select(answer.achieved, state._replace(point=point), failed)
        high = task.distance(bisected.point)
        tight = high - bisected.low <= high * self.precision / task.image.size**0.5
        if task.eight_bit:  # Rounding has left nothing between the two ends.
            tight |= answer.achieved & (point == state.point).all()
        ended = tight | (state.spent >= _MAX_HALVINGS)
        after_bisect = select(ended, next_iteration(bisected), bisected)

        probed = add_probe(state, jnp.where(answer.achieved, 1, -1), point - state.point)
        after_probe = select(state.spent >= self._probes(state), enter(_STEP, probed), probed)

        gave_up = select(state.spent >= _MAX_HALVINGS, next_iteration(state), state)
        after_step = select(answer.achieved, landed, gave_up)

        outcomes = after_start, after_bisect, after_probe, after_step
        new = select_phase(state.phase, outcomes)
        distance = jnp.where(new.phase == _START, jnp.inf, task.distance(new.point))
        closer = new._replace(best=new.point, best_distance=distance)
        return select(distance < new.best_distance, closer, new)

    def result(self, task: Task, state: _State) -> Array:
        return past_boundary(task, state.best)
