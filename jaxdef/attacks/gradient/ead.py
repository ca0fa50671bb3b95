"""The elastic-net attack (Chen et al., 2018)."""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.gradient.penalty import PenaltyAttack
from jaxdef.core.attack import Objective, Probe, Task
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, static
from jaxdef.core.threats import clip_pixels


class EAD(PenaltyAttack, saved_as="ead"):
    """The elastic-net attack, which favours sparse changes. It is minimal, and works in L1 and L2.

    It runs FISTA on ‖δ‖₂² + β‖δ‖₁ + c·max(margin + κ, 0).

    Unlike the authors' code, a success needs a margin of 10⁻⁴, so that it holds on another device.
    A value of c is abandoned for each image by itself, judged by the lowest loss of the last tenth
    of the steps.

    Args:
        steps: for each value of c.
        searches: values of c to try: ten times more until one succeeds, then by bisection.
        initial_constant: the first c.
        step_size: the solver's learning rate.
        confidence: κ, the margin by which an example must succeed.
        abort_early: leave a value of c once a tenth of the steps gains less than 0.01%.
        beta: β, the weight of the L1 distance.
        rule: keep the success of least elastic-net cost (`en`), or of least L1 distance (`l1`).

    Example:
        >>> attack = jaxdef.attacks.EAD(steps=20, searches=1, initial_constant=10.0)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.L1())
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Chen, Sharma, Zhang, Yi and Hsieh, "EAD: Elastic-Net Attacks to Deep Neural Networks via
        Adversarial Examples", 2018.
    """

    norms = ("l1", "l2")

    beta: float = 1e-3
    rule: Literal["en", "l1"] = static(default="en")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "beta", low=0)
        if self.rule not in ("en", "l1"):
            raise InputError(f"EAD's rule is {self.rule!r}; it must be 'en' or 'l1'")

    def _new_solver(self, task: Task) -> Any:
        # FISTA's state is the iterate, and the point ahead of it where the gradient is taken.
        return task.image, task.image

    def _point(self, solver: Any) -> Array:
        return solver[1]

    def _descend(self, task: Task, solver: Any, gradient: Array, step: Array) -> Any:
        previous, ahead = solver
        change = ahead - self.step_size * jnp.sqrt(1 - step / self.steps) * gradient - task.image
        shrunk = jnp.sign(change) * jnp.maximum(jnp.abs(change) - self.beta, 0)
        point = clip_pixels(task.image + shrunk)
        return point, point + step / (step + 3) * (point - previous)

    def _candidate(self, objective: Objective, solver: Any, probe: Probe) -> Probe:
        # Evaluate the iterate itself. The probe lay ahead of it, where the change is not sparse.
        goal, verdict = objective.task.goal, objective.verdict(solver[0])
        achieved, margin = goal.achieved(verdict.label), goal.margin(verdict.scores)
        return Probe(solver[0], achieved, verdict.scores, margin, probe.gradient)

    def _cost(self, change: Array) -> Array:
        return jnp.sum(change**2) + self.beta * jnp.abs(change).sum()

    def _rank(self, change: Array) -> Array:
        return self._cost(change) if self.rule == "en" else jnp.abs(change).sum()
