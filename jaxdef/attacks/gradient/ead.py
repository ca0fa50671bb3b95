"""The elastic-net attack (Chen et al., 2018)."""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.gradient.penalty import PenaltyAttack
from jaxdef.core.attack import Task
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, static
from jaxdef.core.threats import clip_pixels


class EAD(PenaltyAttack, saved_as="ead"):
    """FISTA on ‖δ‖₂² + β‖δ‖₁ + c·max(margin + κ, 0), which favours sparse changes.

    The paper tests each iterate with a second forward pass. Here the candidates are FISTA's
    look-ahead points, cut to the pixel range, which the gradient's own pass has tested.
    """

    norms = ("l1", "l2")

    beta: float = 1e-3
    rule: Literal["en", "l1"] = static(default="en")
    """Keep the success of least elastic-net cost, or of least L1 distance."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "beta", low=0)
        if self.rule not in ("en", "l1"):
            raise InputError(f"EAD's rule is {self.rule!r}; it must be 'en' or 'l1'")

    def _new_solver(self, task: Task) -> Any:
        return task.image, task.image

    def _point(self, solver: Any) -> Array:
        return solver[1]

    def _descend(self, task: Task, solver: Any, gradient: Array, step: Array) -> Any:
        previous, ahead = solver
        change = ahead - self.step_size * jnp.sqrt(1 - step / self.steps) * gradient - task.image
        shrunk = jnp.sign(change) * jnp.maximum(jnp.abs(change) - self.beta, 0)
        point = clip_pixels(task.image + shrunk)
        return point, clip_pixels(point + step / (step + 3) * (point - previous))

    def _cost(self, change: Array) -> Array:
        return jnp.sum(change**2) + self.beta * jnp.abs(change).sum()

    def _rank(self, change: Array) -> Array:
        return self._cost(change) if self.rule == "en" else jnp.abs(change).sum()
