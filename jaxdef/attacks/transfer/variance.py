"""Variance tuning (Wang and He, 2021)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.transfer.part import Changed, Part, require_whole
from jaxdef.core.attack import Objective, Probe, Task
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, select

_NEIGHBOURS_STREAM = 0x7A116


class _State(NamedTuple):
    base: Any
    before: Any
    """The base attack ahead of its last move. The neighbours lie around the point it probed."""
    neighbour: Array
    """From 1; at 0 the base attack moves."""
    variance: Array


class VarianceTuning(Part, saved_as="vmi"):
    """Runs `base` on ∇L(xₖ) + vₖ, where vₖ₊₁ is the mean gradient around xₖ, less ∇L(xₖ).

    Each neighbour takes a step of its own, so memory does not grow with their number.

    Args:
        base: any gradient attack that works within a radius, or another transfer part.
        neighbours: the gradients that are taken between two moves.
        spread: how far they lie, in radii. In L∞ each pixel moves by U(−spread·ε, spread·ε); in
            any other threat, the change is one that the threat draws, times `spread`.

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
        # The paper's neighbours leave the pixel range, which `sample` keeps to.
        if task.threat.name == "linf":
            return jax.random.uniform(key, task.image.shape, minval=-1) * task.threat.eps
        around = jnp.full_like(task.image, 0.5) if task.threat._is_norm_ball else task.image
        return task.threat.sample(key, around) - around

    def init(self, key: Array, task: Task) -> _State:
        base = self.base.init(key, task)
        return _State(base, base, jnp.array(0), jnp.zeros_like(task.image))

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        changed, moves = Changed.of(objective), state.neighbour == 0
        noise = self._noise(jax.random.fold_in(changed.key, _NEIGHBOURS_STREAM), changed.task)
        changed = changed.replace(
            offset=changed.offset + jnp.where(moves, 0, self.spread * noise),
            correction=changed.correction + jnp.where(moves, state.variance, 0),
        )
        # Only the base attack knows its point and its loss, so it takes the neighbours' steps too.
        before = select(moves, state.base, state.before)
        after, probe = self._step_base(changed, before)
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
