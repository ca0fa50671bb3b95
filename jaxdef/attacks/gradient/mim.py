"""The momentum iterative method (Dong et al., 2018)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdef.core.attack import GradientAttack, Objective, Probe, Task
from jaxdef.core.pytree import require_range
from jaxdef.core.threats import TINY
from jaxdef.core.traits import Traits


class _State(NamedTuple):
    point: Array
    velocity: Array
    step: Array


class MIM(GradientAttack, saved_as="mim"):
    """The momentum iterative method, whose examples transfer well.

    gₖ₊₁ = μ·gₖ + ∇L/‖∇L‖₁ and xₖ₊₁ = Π(xₖ + α·sign gₖ₊₁), where Π projects onto the threat. In L2
    the step follows the unit vector of gₖ₊₁. L is the log-odds of success, whose gradient points
    the way of the paper's cross-entropy and does not vanish on a confident model.

    Args:
        steps: gradient steps.
        step_size: α; by default ε/steps.
        momentum: μ.

    Example:
        >>> attack = jaxdef.attacks.MIM(steps=5)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.Linf(0.1))
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Dong et al., "Boosting Adversarial Attacks with Momentum", 2018.
    """

    steps: int = 10
    step_size: float | None = None
    momentum: float = 1.0

    def __post_init__(self) -> None:
        require_range(self, "steps", low=1)
        require_range(self, "step_size", "momentum", low=0)

    def traits(self) -> Traits:
        return super().traits().replace(run_steps=self.steps)

    def init(self, key: Array, task: Task) -> _State:
        return _State(task.image, jnp.zeros_like(task.image), jnp.array(0))

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        task, probe = objective.task, objective.probe(state.point)
        normalised = probe.gradient / jnp.maximum(jnp.abs(probe.gradient).sum(), TINY)
        velocity = self.momentum * state.velocity + normalised
        size = task.threat.eps / self.steps if self.step_size is None else self.step_size
        point = task.project(state.point + size * task.threat.ascent(velocity))
        return _State(point, velocity, state.step + 1), probe

    def done(self, task: Task, state: _State) -> Array:
        return state.step >= self.steps

    def result(self, task: Task, state: _State) -> Array:
        return state.point
