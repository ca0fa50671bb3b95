"""The Fast Minimum-Norm attack (Pintor et al., 2021)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.gradient.fmn_projection import onto_ball
from jaxdef.core.attack import GradientAttack, Objective, Probe, Task
from jaxdef.core.goals import Targeted
from jaxdef.core.pytree import require_range, select
from jaxdef.core.threats import L1, L2, THREATS, TINY, Linf, Threat, unit
from jaxdef.core.traits import Traits

# The shares of `step_size` and `radius_rate` that are left at a run's end.
_LAST_STEP, _LAST_RATE = 0.01, 0.003
# Where the model is flat, the linearised boundary seems far too distant. So the first radius is at
# most this share of the largest possible, and until a success it grows by at most this factor.
_FIRST_RADIUS, _GROWTH = 0.05, 1.5
# A run after the first is checked this many times, and given up if its boundary seems further than
# this multiple of the best example's distance.
_CHECKS, _HOPELESS = 5, 1.15
# A success needs a margin of this share of the top score, or it could flip on another device.
_SAFE_MARGIN = 1e-5


class _Run(NamedTuple):
    """The search toward one class."""

    point: Array
    velocity: Array
    radius: Array
    """The paper's ε: the distance to which the point is projected."""
    step: Array
    succeeded: Array


class _State(NamedTuple):
    run: _Run
    runs_done: Array
    rival: Array
    """The class that the present run aims at. The first run follows whichever class leads."""
    best: Array
    best_distance: Array
    best_radius: Array
    """The distance of `best` before any rounding to eight bits."""


def searched_norm(threat: Threat) -> Threat:
    """The norm to search in. A threat of the user's own gets that of its base class, or L2."""
    return next((kind for kind in THREATS.values() if isinstance(threat, kind)), L2)()


def _scaled(ball: Threat, gradient: Array, free: Array) -> Array:
    """Normalise the gradient for this norm.

    `free` marks the pixels that can follow it without leaving [0, 1]. Only those count for its
    size.
    """
    gradient = unit(gradient)
    if isinstance(ball, Linf):
        return gradient
    order = jnp.inf if isinstance(ball, L1) else 2
    return gradient / jnp.maximum(jnp.linalg.norm((free * gradient).ravel(), order), 1e-3)


def _stride(ball: Threat, velocity: Array, change: Array, radius: Array) -> Array:
    """A step as large as the change so far, so that no setting depends on the model."""
    if isinstance(ball, L1):
        total = jnp.abs(change).sum()
        usual = jnp.sum(change**2) / jnp.maximum(total, TINY)
        return 3 * jnp.where(total > 0, usual, jnp.minimum(radius, 1)) * velocity
    return radius * (jnp.sign(velocity) if isinstance(ball, Linf) else velocity)


class FMN(GradientAttack, saved_as="fmn"):
    """The Fast Minimum-Norm attack. It is minimal, and works in L∞, L2 and L1.

    It takes gradient steps within a radius that shrinks while the goal is met, and grows while it
    is not. It differs from the paper in ways that spare a search for each model's step size:

    - Steps are relative to the change so far, carry momentum, and in L∞ follow its sign. The
      paper's have a length in pixel values.
    - The radius moves by less than γ when the linearised boundary is near, and stays within a
      finite `eps`.
    - It projects onto the part of the ball that is in the pixel range. The paper projects onto the
      ball, and then clips.
    - After the paper's run, which follows whichever wrong class leads, it makes one for each
      further class. From a fifth of its steps on, such a run stops if its boundary seems 15%
      further than the best example.
    - It has no L0, and always starts from the image.

    Args:
        steps: gradient steps in each run.
        classes: the most runs, one for each of the likeliest wrong classes. A target needs one.
        step_size: the first step, relative to the change. It falls to a hundredth, on a cosine.
        radius_rate: the largest share by which the radius first moves in a step; the paper's γ.
        momentum: the share of each step's direction that the next one keeps.

    Example:
        >>> attack = jaxdef.attacks.FMN(steps=30, classes=1)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.L1())
        >>> bool(outcome.success.all())
        True

    Reference:
        Pintor, Roli, Brendel and Biggio, "Fast Minimum-norm Adversarial Attacks through Adaptive
        Norm Constraints", 2021.
    """

    norms = ("linf", "l2", "l1")
    minimal = True

    steps: int = 100
    classes: int = 9
    step_size: float = 1.0
    radius_rate: float = 0.3
    momentum: float = 0.5

    def __post_init__(self) -> None:
        require_range(self, "steps", "classes", low=1)
        require_range(self, "step_size", low=0)
        require_range(self, "radius_rate", "momentum", low=0, high=0.99)

    def traits(self) -> Traits:
        return super().traits().replace(run_steps=self.steps, geometry="for the least norm")

    def _new_run(self, task: Task) -> _Run:
        still = jnp.zeros_like(task.image)
        return _Run(task.image, still, jnp.array(0.0), jnp.array(0), jnp.array(False))

    def init(self, key: Array, task: Task) -> _State:
        none, far = jnp.array(0), jnp.array(jnp.inf)
        return _State(self._new_run(task), none, none, task.image, far, far)

    def _rival(self, task: Task, state: _State, scores: Array) -> Array:
        """The class for this run, chosen at its first step, whose scores are the clean image's."""
        others = jax.lax.stop_gradient(scores).at[task.goal.label].set(-jnp.inf)
        ranked = jnp.argsort(-others)[state.runs_done].astype(state.rival.dtype)
        return jnp.where(state.run.step == 0, ranked, state.rival)

    def _margin(self, task: Task, state: _State, scores: Array) -> Array:
        """The gap in scores that this run must close."""
        if isinstance(task.goal, Targeted):
            return task.goal.margin(scores)
        lead = scores[task.goal.label] - scores[self._rival(task, state, scores)]
        return jnp.where(state.runs_done == 0, task.goal.margin(scores), lead)

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        task, run, ball = objective.task, state.run, searched_norm(objective.task.threat)
        probe = objective.probe(run.point, lambda scores: self._margin(task, state, scores))

        # Keep the closest success.
        unsure = jnp.abs(task.goal.margin(probe.scores)) < _SAFE_MARGIN * abs(probe.scores.max())
        met = probe.achieved & ~unsure
        shown, size = task.snap(run.point), ball.distance(task.image, run.point)
        distance = ball.distance(task.image, shown)
        closer = state._replace(best=shown, best_distance=distance, best_radius=size)
        state = select(met & (distance < state.best_distance), closer, state)

        # Estimate the distance to the boundary, as if the model were linear.
        uphill = -probe.gradient
        free = jnp.where(uphill > 0, run.point < 1, run.point > 0)
        slope = jnp.vdot(ball.ascent(free * uphill), uphill)
        gap = jnp.nan_to_num(jnp.abs(probe.loss) / jnp.maximum(slope, TINY), nan=jnp.inf)

        # The radius never needs to pass the threat's, the image's range, or the best example.
        widest = ball.distance(task.image, jnp.where(task.image < 0.5, 1.0, 0.0))
        bound = jnp.minimum(task.threat.eps, widest) if task.threat._is_norm_ball else widest
        to_beat = jnp.minimum(state.best_radius, bound)

        # Until the first success the radius jumps toward the estimated boundary. After that it
        # shrinks on a success and grows on a failure, at a rate that decays over the run.
        fade = (1 + jnp.cos(jnp.pi * run.step / self.steps)) / 2
        rate = self.radius_rate * (_LAST_RATE + (1 - _LAST_RATE) * fade)
        reach = jnp.where(run.step == 0, _FIRST_RADIUS * widest, _GROWTH * run.radius)
        seeking = jnp.clip(size + gap, run.radius * (1 + rate), jnp.minimum(reach, to_beat))
        rate = jnp.clip(gap / jnp.maximum(run.radius, TINY), rate / 8, rate)
        growing = jnp.where(run.succeeded, jnp.minimum(run.radius * (1 + rate), bound), seeking)
        radius = jnp.where(met, jnp.minimum(run.radius * (1 - rate), to_beat), growing)

        # Step, and project onto the new radius.
        velocity = self.momentum * run.velocity + (1 - self.momentum) * _scaled(ball, uphill, free)
        change = run.point - task.image
        length = _LAST_STEP + (1 - _LAST_STEP) * fade
        change += self.step_size * length * _stride(ball, velocity, change, radius)
        point = onto_ball(ball.name, task.image, change, radius)
        run = _Run(point, velocity, radius, run.step + 1, run.succeeded | met)

        # End the run after its steps, or early if it is unlikely to beat the best example.
        checked = (state.runs_done > 0) & (run.step % jnp.maximum(self.steps // _CHECKS, 5) == 0)
        hopeless = checked & ~run.succeeded & (size + gap > _HOPELESS * to_beat)
        ended = hopeless | (run.step >= self.steps)
        return state._replace(
            run=select(ended, self._new_run(task), run),
            runs_done=state.runs_done + ended,
            rival=self._rival(task, state, probe.scores),
        ), probe

    def done(self, task: Task, state: _State) -> Array:
        runs = jnp.minimum(self.classes, task._rival_classes)
        return (state.runs_done >= runs) | (state.best_distance == 0)

    def result(self, task: Task, state: _State) -> Array:
        return state.best
