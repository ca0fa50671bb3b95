"""An attack on a copy of a defense that abstains, whose examples must pass the original too."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.core.attack import GradientAttack, Objective, Probe, Task, finite
from jaxdef.core.defense import Verdict
from jaxdef.core.pytree import require_range
from jaxdef.core.threats import L2, unit
from jaxdef.core.traits import Traits

_MOMENTUM = 0.7


class _State(NamedTuple):
    point: Array
    velocity: Array
    step: Array


class PastGates(GradientAttack, saved_as="past-gates"):
    """Aims well past every gate of your copy of a defense, so as to pass the original's too.

    `Adaptive` leaves a gate alone once it accepts the image. Its examples therefore lie on the
    copy's boundary, and the original rejects many of them. This attack keeps climbing

        log σ(L − slack) + gate_weight · Σ log σ(m − slack),

    where L is the log-odds of a wrong class and m is each gate's margin. The gates count only while
    the class is wrong. Its steps follow the gradient and not its sign, since a detector notices
    changes to pixels that do not matter. They have momentum, and shrink linearly to nothing, which
    also averages over the draws of a random copy. Use it with `craft`, and then `judge`.

    Args:
        steps: gradient steps.
        gate_weight: how much each gate counts beside the class.
        slack: how far past each boundary to aim, in the units of logits and margins.
        first_step: its length, as a share of the distance to the ball's farthest point. Longer
            steps leave noise that a detector notices.

    Example:
        >>> copy = jaxdef.defenses.Threshold(model, 0.9)
        >>> attack, threat = jaxdef.attacks.PastGates(steps=100), jaxdef.Linf(0.2)
        >>> examples = jaxdef.craft(attack, copy, images, labels, threat)
        >>> outcome = jaxdef.judge(copy.replace(confidence=0.95), images, labels, examples, threat)
        >>> bool(outcome.success.mean() > 0.5)
        True

    Reference:
        The method is this library's. It adds a detector's score to the loss as in Carlini and
        Wagner, "Adversarial Examples Are Not Easily Detected", 2017.
    """

    threat_model = "adaptive"

    steps: int = 200
    gate_weight: float = 1.0
    slack: float = 6.0
    first_step: float = 0.05

    def __post_init__(self) -> None:
        require_range(self, "steps", low=1)
        require_range(self, "gate_weight", "slack", "first_step", low=0)

    def traits(self) -> Traits:
        draws = round(1 / (1 - _MOMENTUM))  # Each step has a new draw, and momentum averages them.
        return super().traits().replace(gradient="exact", run_steps=self.steps, draws=draws)

    def init(self, key: Array, task: Task) -> _State:
        return _State(task.image, jnp.zeros_like(task.image), jnp.array(0))

    def _probe(self, objective: Objective, point: Array) -> Probe:
        goal = objective.task.goal

        def loss(x: Array) -> tuple[Array, Verdict]:
            verdict = objective.verdict(x)
            fooled = jax.nn.log_sigmoid(goal.loss(verdict.scores) - self.slack)
            passed = jax.nn.log_sigmoid(verdict.margins - self.slack).sum()
            wrong = goal.margin(verdict.scores) < 0
            return fooled + jnp.where(wrong, self.gate_weight * passed, 0), verdict

        (value, verdict), gradient = jax.value_and_grad(loss, has_aux=True)(point)
        return Probe(point, goal.achieved(verdict.label), verdict.scores, value, finite(gradient))

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        task, probe = objective.task, self._probe(objective, state.point)
        velocity = _MOMENTUM * state.velocity + (1 - _MOMENTUM) * unit(probe.gradient)
        corner = task.threat.eps * (1 if isinstance(task.threat, L2) else task.image.size**0.5)
        length = self.first_step * corner * (1 - state.step / self.steps)
        point = task.project(state.point + length * velocity)
        return _State(point, velocity, state.step + 1), probe

    def done(self, task: Task, state: _State) -> Array:
        return state.step >= self.steps

    def result(self, task: Task, state: _State) -> Array:
        return state.point
