"""Projected gradient ascent: BIM (Kurakin et al., 2017) and PGD (Madry et al., 2018)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.gradient.ranking import strength
from jaxdef.core.attack import GradientAttack, Objective, Probe, Task
from jaxdef.core.pytree import require_range, select
from jaxdef.core.traits import Traits


class _State(NamedTuple):
    point: Array
    step: Array
    run: Array
    """The runs that have ended. Only `PGD` uses this and the fields below."""
    best: Array
    """The strongest of those runs' end points."""
    best_rank: Array


class BIM(GradientAttack, saved_as="bim"):
    """The basic iterative method: xₖ₊₁ = Π(xₖ + α·sign ∇L(xₖ)), starting at the image.

    Π projects onto the threat, and in L2 the step follows the unit gradient. L is the log-odds of
    success, whose gradient points the way of the paper's cross-entropy and does not vanish on a
    confident model.

    Args:
        steps: gradient steps.
        step_size: α; by default ε/4, or 2.5·ε/steps if that is larger.

    Example:
        >>> attack = jaxdef.attacks.BIM(steps=5)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.Linf(0.1))
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Kurakin, Goodfellow and Bengio, "Adversarial Examples in the Physical World", 2017.
    """

    steps: int = 40
    step_size: float | None = None

    def __post_init__(self) -> None:
        require_range(self, "steps", low=1)
        require_range(self, "step_size", low=0)

    def traits(self) -> Traits:
        return super().traits().replace(run_steps=self.steps)

    def _move(self, task: Task, probe: Probe) -> Array:
        default = task.threat.eps * jnp.maximum(0.25, 2.5 / self.steps)
        size = default if self.step_size is None else self.step_size
        return task.project(probe.point + size * task.threat.ascent(probe.gradient))

    def init(self, key: Array, task: Task) -> _State:
        return _State(task.image, jnp.array(0), jnp.array(0), task.image, jnp.array(-jnp.inf))

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        probe = objective.probe(state.point)
        return state._replace(point=self._move(objective.task, probe), step=state.step + 1), probe

    def done(self, task: Task, state: _State) -> Array:
        return state.step >= self.steps

    def result(self, task: Task, state: _State) -> Array:
        return state.point


class PGD(BIM, saved_as="pgd"):
    """Projected gradient descent: `BIM` from a random point within the radius.

    Of several runs, it keeps the strongest end point: a success first, and then the higher loss.

    Args:
        steps: gradient steps in each run.
        step_size: α; by default ε/4, or 2.5·ε/steps if that is larger.
        restarts: runs in all.
        start_radius: start within this distance; by default, anywhere in the ball.

    Example:
        >>> attack = jaxdef.attacks.PGD(steps=5, restarts=2)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.Linf(0.1))
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Madry, Makelov, Schmidt, Tsipras and Vladu, "Towards Deep Learning Models Resistant to
        Adversarial Attacks", 2018.
    """

    restarts: int = 1
    start_radius: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "restarts", low=1)
        require_range(self, "start_radius", low=0)

    def estimate_steps(self) -> int:
        return int(self.restarts * self.steps)

    def _start(self, key: Array, task: Task) -> Array:
        ball = task.threat
        if self.start_radius is not None:
            ball = ball.replace(eps=jnp.minimum(self.start_radius, ball.eps))
        return ball.sample(key, task.image)

    def init(self, key: Array, task: Task) -> _State:
        return super().init(key, task)._replace(point=self._start(key, task))

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        moved, probe = super().step(objective, state)
        # With restarts, each run takes one extra step, whose probe ranks the run's end point.
        rank = strength(probe.loss, probe.achieved)
        best = select(rank > state.best_rank, (state.point, rank), (state.best, state.best_rank))
        start = self._start(objective.key, objective.task)
        restarted = _State(start, jnp.array(0), state.run + 1, *best)
        return select(state.step >= self.steps, restarted, moved), probe

    def done(self, task: Task, state: _State) -> Array:
        return jnp.where(self.restarts > 1, state.run >= self.restarts, super().done(task, state))

    def result(self, task: Task, state: _State) -> Array:
        return jnp.where(self.restarts > 1, state.best, state.point)
