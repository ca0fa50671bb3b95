"""DeepFool (Moosavi-Dezfooli et al., 2016)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.core.attack import GradientAttack, Objective, Probe, Task
from jaxdef.core.goals import Targeted
from jaxdef.core.pytree import require_range, select, static
from jaxdef.core.threats import TINY, clip_pixels
from jaxdef.core.traits import Traits


class _State(NamedTuple):
    total: Array
    """The sum of the steps, before the overshoot."""
    rivals: Array
    """The wrong classes whose boundaries it considers, chosen at the clean image."""
    step: Array
    succeeded: Array


class DeepFool(GradientAttack, saved_as="deepfool"):
    """Steps to the nearest boundary of the linearised model, until the label changes.

    It is minimal. With a target, which the paper does not cover, it steps to where the target
    passes the leading class.

    Args:
        steps: the most steps.
        overshoot: the share by which the change is lengthened, to cross the boundary.
        candidates: how many of the clean image's top classes to consider, its own among them.

    Example:
        >>> attack = jaxdef.attacks.DeepFool(candidates=3)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.L2())
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Moosavi-Dezfooli, Fawzi and Frossard, "DeepFool: A Simple and Accurate Method to Fool Deep
        Neural Networks", 2016.
    """

    minimal = True

    steps: int = 50
    overshoot: float = 0.02
    candidates: int = static(default=10)

    def __post_init__(self) -> None:
        require_range(self, "steps", low=1)
        require_range(self, "overshoot", low=0)
        require_range(self, "candidates", low=2)

    def traits(self) -> Traits:
        geometry = "for the nearest boundary with no bound"
        return super().traits().replace(run_steps=self.steps, images_per_lane=4, geometry=geometry)

    def init(self, key: Array, task: Task) -> _State:
        rivals = jnp.zeros(min(self.candidates, task.num_classes) - 1, jnp.int32)
        return _State(jnp.zeros_like(task.image), rivals, jnp.array(0), jnp.array(False))

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        task = objective.task

        def rivals(scores: Array) -> Array:
            others = jax.lax.stop_gradient(scores).at[task.goal.label].set(-jnp.inf)
            ranked = jax.lax.top_k(others, len(state.rivals))[1]
            return jnp.where(state.step == 0, ranked, state.rivals)

        def gaps(scores: Array) -> Array:
            if isinstance(task.goal, Targeted):
                return -task.goal.margin(scores)[None]
            return scores[rivals(scores)] - scores[task.goal.label]

        probe = objective.probe(self.result(task, state), gaps)
        # A linearised boundary is the gap in scores, over the gradient's dual norm, away.
        directions = jax.vmap(task.threat.ascent)(probe.gradient)
        dual_norms = jax.vmap(jnp.vdot)(directions, probe.gradient)
        lengths = jnp.abs(probe.loss) / jnp.maximum(dual_norms, TINY)
        nearest = lengths.argmin()
        # The paper adds 10⁻⁴ in L2; in L∞ the same length is spread over all pixels.
        nudge = 1e-4 / jnp.maximum(jnp.linalg.norm(directions[nearest].ravel()), 1)
        total = state.total + (jnp.minimum(lengths[nearest], 1e6) + nudge) * directions[nearest]
        moved = _State(total, rivals(probe.scores), state.step + 1, probe.achieved)
        return select(probe.achieved, state._replace(succeeded=probe.achieved), moved), probe

    def done(self, task: Task, state: _State) -> Array:
        return state.succeeded | (state.step >= self.steps)

    def result(self, task: Task, state: _State) -> Array:
        return clip_pixels(task.image + (1 + self.overshoot) * state.total)
