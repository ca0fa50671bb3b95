"""C&W at the strength that Gao et al.'s code gives it."""

from typing import Any

import optax
from jax import Array

from jaxdef.attacks import CW
from jaxdef.core.attack import Task
from jaxdef.core.threats import clip_pixels

_ADAM = optax.scale_by_adam()


class PixelCW(CW, saved_as="pixel-cw"):
    """C&W in which Adam moves the pixels themselves, without the tanh change of variables.

    That makes its steps at least twice as long. Each image keeps its closest success, where the
    authors keep the step with a batch's lowest loss.
    """

    def _new_solver(self, task: Task) -> Any:
        return task.image, _ADAM.init(task.image)

    def _point(self, solver: Any) -> Array:
        return clip_pixels(solver[0])

    def _descend(self, task: Task, solver: Any, gradient: Array, step: Array) -> Any:
        update, moments = _ADAM.update(gradient, solver[1])
        return solver[0] - self.step_size * update, moments
