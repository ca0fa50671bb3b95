"""The Fast Adaptive Boundary attack (Croce and Hein, 2020), aimed at one class after another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.gradient.fab_projection import to_plane
from jaxdef.attacks.gradient.fmn import searched_norm
from jaxdef.attacks.gradient.ranking import next_class
from jaxdef.core.attack import GradientAttack, Objective, Probe, Task
from jaxdef.core.goals import Targeted
from jaxdef.core.pytree import require_range, select
from jaxdef.core.threats import clip_pixels
from jaxdef.core.traits import Traits

# The paper's α_max, η and β: the most weight of the move from the image, the factor by which both
# moves overshoot the plane, and the share of its change that a success keeps for the next step.
_MOST_BIAS, _OVERSHOOT, _RETREAT = 0.1, 1.05, 0.9
_LEAST_LENGTH = 1e-8


class _State(NamedTuple):
    point: Array
    step: Array
    runs_done: Array
    target: Array
    """The class that the present run aims at."""
    best: Array
    best_distance: Array


class FAB(GradientAttack, saved_as="fab"):
    """The targeted Fast Adaptive Boundary attack, FAB-T. It is minimal, and works in L∞, L2 and L1.

    It makes one run from the image toward each of the likeliest wrong classes. A step linearises
    the boundary with that class, and projects both the present point and the image onto that plane,
    within the pixel range. It goes 5% beyond the two projections, and blends them with a weight of
    at most 0.1 for the image's. After a success it gives back a tenth of its change.

    These are the settings that AutoAttack uses, so there are no random restarts. With a given
    target there is one run, on that class's lead over all others. `FMN` usually finds closer
    examples.

    Args:
        steps: in each run. Each takes one gradient and one more forward pass.
        classes: how many wrong classes to aim at.

    Example:
        >>> attack = jaxdef.attacks.FAB(steps=20, classes=2)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.L2())
        >>> bool(outcome.success.all())
        True

    Reference:
        Croce and Hein, "Minimally Distorted Adversarial Examples with a Fast Adaptive Boundary
        Attack", 2020.
    """

    norms = ("linf", "l2", "l1")
    minimal = True

    steps: int = 100
    classes: int = 9

    def __post_init__(self) -> None:
        require_range(self, "steps", "classes", low=1)

    def traits(self) -> Traits:
        return super().traits().replace(run_steps=self.steps, geometry="for the least norm")

    def estimate_steps(self) -> int:
        return int(self.classes * self.steps)

    def init(self, key: Array, task: Task) -> _State:
        zero = jnp.array(0)
        return _State(task.image, zero, zero, zero, task.image, jnp.array(jnp.inf))

    def _target(self, task: Task, state: _State, scores: Array) -> Array:
        """The class for this run, chosen at its first step, whose scores are the clean image's."""
        scores = jax.lax.stop_gradient(scores)
        following = next_class(task, scores, state.target, state.runs_done == 0)
        return jnp.where(state.step == 0, following, state.target)

    def _lead(self, task: Task, state: _State, scores: Array) -> Array:
        """The difference of scores that is 0 on the boundary."""
        if isinstance(task.goal, Targeted):
            return -task.goal.margin(scores)
        return scores[self._target(task, state, scores)] - scores[task.goal.label]

    def _over_the_plane(self, task: Task, probe: Probe) -> Array:
        """The next point, just beyond the boundary as the probe has linearised it."""
        ball, image, normal = searched_norm(task.threat), task.image, probe.gradient
        lead = jnp.nan_to_num(probe.loss)
        move = to_plane(ball.name, probe.point, normal, -lead)
        direct = to_plane(ball.name, image, normal, jnp.sum(normal * (probe.point - image)) - lead)
        near, far = (jnp.maximum(ball.distance(0 * x, x), _LEAST_LENGTH) for x in (move, direct))
        bias = jnp.minimum(near / (near + far), _MOST_BIAS)
        onward, afresh = probe.point + _OVERSHOOT * move, image + _OVERSHOOT * direct
        return clip_pixels(onward + bias * (afresh - onward))

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        task = objective.task
        probe = objective.probe(state.point, lambda scores: self._lead(task, state, scores))
        point = self._over_the_plane(task, probe)
        verdict = objective.verdict(point)
        achieved = task.goal.achieved(verdict.label)

        shown = task.snap(point)
        distance = searched_norm(task.threat).distance(task.image, shown)
        best, best_distance = select(
            achieved & (distance < state.best_distance),
            (shown, distance),
            (state.best, state.best_distance),
        )
        onward = jnp.where(achieved, task.image + _RETREAT * (point - task.image), point)
        ended = state.step + 1 >= self.steps
        return _State(
            point=jnp.where(ended, task.image, onward),
            step=jnp.where(ended, 0, state.step + 1),
            runs_done=state.runs_done + ended,
            target=self._target(task, state, probe.scores),
            best=best,
            best_distance=best_distance,
        ), probe._replace(point=point, achieved=achieved, scores=verdict.scores)

    def done(self, task: Task, state: _State) -> Array:
        return state.runs_done >= jnp.minimum(self.classes, task._rival_classes)

    def result(self, task: Task, state: _State) -> Array:
        return state.best
