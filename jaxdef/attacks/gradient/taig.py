"""Transferable attacks from integrated gradients (Huang and Kong, 2022)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.core.attack import GradientAttack, Objective, Probe, Task
from jaxdef.core.goals import Targeted
from jaxdef.core.pytree import require_range, select
from jaxdef.core.traits import Traits


class _State(NamedTuple):
    point: Array
    step: Array
    segment: Array
    """How far along the path from black to `point` the next gradient is taken."""
    path_start: Array
    gradient_sum: Array


class TAIG(GradientAttack, saved_as="taig"):
    """Steps against the sign of the true class's integrated gradient, from black to the image.

    It works in L∞. As in the authors' code, the integral is the path's end-to-end difference times
    its mean gradient, which for the random path is an approximation.

    Args:
        steps: how often the image moves. Each takes `segments` + 1 gradients.
        step_size: by default ε/8, which is the paper's 1/255 at its radius of 8/255.
        segments: how many pieces the path from black to the image is cut into.
        random_path: TAIG-R moves each point of the path by U(−ε, ε); TAIG-S keeps it straight.

    Example:
        >>> attack = jaxdef.attacks.TAIG(steps=8, segments=2)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.Linf(0.2))
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Huang and Kong, "Transferable Adversarial Attack based on Integrated Gradients", 2022.
    """

    norms = ("linf",)

    steps: int = 20
    step_size: float | None = None
    segments: int = 20
    random_path: bool = True

    def __post_init__(self) -> None:
        require_range(self, "steps", "segments", low=1)
        require_range(self, "step_size", low=0)

    def traits(self) -> Traits:
        return super().traits().replace(run_steps=self.steps, geometry="by steps in L∞")

    def estimate_steps(self) -> int:
        return int(self.steps * self.segments)

    def init(self, key: Array, task: Task) -> _State:
        zeros = jnp.zeros_like(task.image)
        return _State(task.image, jnp.array(0), jnp.array(0), zeros, zeros)

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        task, goal = objective.task, objective.task.goal
        noise = task.threat.eps * jax.random.uniform(objective.key, task.image.shape, minval=-1)
        noise = jnp.where(self.random_path, noise, 0)
        on_path = state.segment / self.segments * state.point + noise
        probe = objective.probe(
            on_path, lambda z: z[goal.target] if isinstance(goal, Targeted) else -z[goal.label]
        )
        path_start = jnp.where(state.segment == 0, on_path, state.path_start)
        gradient_sum = state.gradient_sum + probe.gradient
        walking = _State(state.point, state.step, state.segment + 1, path_start, gradient_sum)

        # At the path's end, move the image and begin a new path.
        integral = (on_path - path_start) * gradient_sum
        size = task.threat.eps / 8 if self.step_size is None else self.step_size
        point = task.project(state.point + size * jnp.sign(integral))
        moved = self.init(objective.key, task)._replace(point=point, step=state.step + 1)
        return select(state.segment >= self.segments, moved, walking), probe

    def done(self, task: Task, state: _State) -> Array:
        return state.step >= self.steps

    def result(self, task: Task, state: _State) -> Array:
        return state.point
