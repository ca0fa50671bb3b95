"""The L2 attack of Carlini and Wagner (2017)."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from jaxdef.attacks.gradient.penalty import PenaltyAttack
from jaxdef.core.attack import Task

_ADAM = optax.scale_by_adam()


class CW(PenaltyAttack, saved_as="cw"):
    """Adam on ‖x′ − x‖² + c·max(margin + κ, 0), with x′ = (tanh w + 1)/2 to stay in range."""

    norms = ("l2",)

    def _new_solver(self, task: Task) -> Any:
        w = jnp.arctanh((2 * task.image - 1) * 0.999999)
        return w, _ADAM.init(w)

    def _point(self, solver: Any) -> Array:
        return (jnp.tanh(solver[0]) + 1) / 2

    def _descend(self, task: Task, solver: Any, gradient: Array, step: Array) -> Any:
        w, moments = solver
        update, moments = _ADAM.update(gradient * (1 - jnp.tanh(w) ** 2) / 2, moments)
        return w - self.step_size * update, moments
