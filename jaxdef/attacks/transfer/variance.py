"""Variance tuning (Wang and He, 2021)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.transfer.base import ModifiedObjective, TransferWrapper, require_whole
from jaxdef.core.attack import Objective, Probe, Task
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, select

# Folded into the step's key, so that the neighbours' draws differ from the base attack's own.
_NEIGHBOURS_STREAM = 0x7A116


class _State(NamedTuple):
    base: Any
    before: Any
    """The base's state before its last move. The neighbours lie around the point that it probed."""
    neighbour: Array
    """Which neighbour this step probes, counting from 1. At 0 the base attack moves."""
    variance: Array
    """The paper's v, which is summed up neighbour by neighbour."""


class VarianceTuning(TransferWrapper, saved_as="vmi"):
    """Variance tuning: runs `base` on a gradient that is corrected by those around the last point.

    The gradient is ∇L(xₖ) + vₖ, where vₖ₊₁ is the mean gradient around xₖ, less ∇L(xₖ). Each
    neighbour counts as a step of its own, so memory does not grow with their number. See `BSR` for
    how transfer wrappers combine.

    Args:
        base: any gradient attack that works within a radius and takes its gradients from
            `objective.probe`, or another transfer wrapper. The norms are the base's.
        neighbours: how many gradients are taken between two moves.
        spread: how far the neighbours lie, in radii. In L∞ each pixel moves by U(−spread·ε,
            spread·ε), as in the paper. In any other threat, the change is a draw from the threat,
            times `spread`.

    Example:
        >>> attack = jaxdef.attacks.VarianceTuning(base=jaxdef.attacks.MIM(steps=3), neighbours=2)
        >>> jaxdef.craft(attack, model, images, labels, jaxdef.Linf(0.1)).shape
        (16, 28, 28, 1)

    Reference:
        Wang and He, "Enhancing the Transferability of Adversarial Attacks through Variance
        Tuning", 2021.
    """

    neighbours: int = 20
    spread: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole(self, "neighbours")
        require_range(self, "neighbours", low=1)
        require_range(self, "spread", low=0)

    def estimate_steps(self) -> int:
        return int(self.neighbours + 1) * self.base.estimate_steps()

    def _noise(self, key: Array, task: Task) -> Array:
        """A random change within the radius, which is not clipped to the pixel range in a norm."""
        # `sample` clips and the paper does not, so L∞ is drawn directly, and other norms at grey.
        if task.threat.name == "linf":
            return jax.random.uniform(key, task.image.shape, minval=-1) * task.threat.eps
        around = jnp.full_like(task.image, 0.5) if task.threat._is_norm_ball else task.image
        return task.threat.sample(key, around) - around

    def init(self, key: Array, task: Task) -> _State:
        base = self.base.init(key, task)
        return _State(base, base, jnp.array(0), jnp.zeros_like(task.image))

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        modified, moves = ModifiedObjective.of(objective), state.neighbour == 0
        noise = self._noise(jax.random.fold_in(modified.key, _NEIGHBOURS_STREAM), modified.task)
        modified = modified.replace(
            offset=modified.offset + jnp.where(moves, 0, self.spread * noise),
            correction=modified.correction + jnp.where(moves, state.variance, 0),
        )
        # Only the base knows its point and its loss, so a neighbour's gradient comes from repeating
        # the base's last step with an offset, and discarding the state that it returns.
        before = select(moves, state.base, state.before)
        after, probe = self._step_base(modified, before)
        if probe.gradient.shape != state.variance.shape:
            raise InputError(
                f"VarianceTuning needs one gradient a step, and {type(self.base).__name__}'s "
                f"probe has shape {probe.gradient.shape}; give it a loss that is one number"
            )
        variance = state.variance + probe.gradient * jnp.where(moves, -1, 1 / self.neighbours)
        neighbour = (state.neighbour + 1) % (self.neighbours + 1)
        return _State(select(moves, after, state.base), before, neighbour, variance), probe

    def done(self, task: Task, state: _State) -> Array:
        return self.base.done(task, state.base)

    def result(self, task: Task, state: _State) -> Array:
        return self.base.result(task, state.base)
