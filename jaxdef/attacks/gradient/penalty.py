"""What C&W and EAD share: minimising a penalised distance, and searching for its constant c."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdef.core.attack import GradientAttack, Objective, Probe, Task
from jaxdef.core.pytree import require_range, select
from jaxdef.core.traits import Traits

# A success closer to the boundary than this can flip with float32 rounding on another device.
_SAFE_MARGIN = 1e-4


class _Round(NamedTuple):
    """The optimisation at one value of c."""

    solver: Any
    step: Array
    succeeded: Array
    lowest_loss: Array
    """The lowest since the last check for `abort_early`."""
    loss_at_check: Array


class _State(NamedTuple):
    round: _Round
    rounds_done: Array
    constant: Array
    too_small: Array
    """The largest c that has failed."""
    large_enough: Array
    """The smallest c that has succeeded; infinite until one has."""
    best: Array
    best_cost: Array


class PenaltyAttack(GradientAttack):
    """Minimises cost(x′ − x) + c·max(margin + κ, 0), for the smallest c that succeeds.

    A subclass supplies the solver, by defining `_new_solver`, `_point` and `_descend`.
    """

    minimal = True

    steps: int = 1000
    searches: int = 9
    initial_constant: float = 1e-3
    step_size: float = 0.01
    confidence: float = 0.0
    abort_early: bool = True

    def __post_init__(self) -> None:
        require_range(self, "steps", "searches", low=1)
        require_range(self, "initial_constant", "step_size", "confidence", low=0)

    def traits(self) -> Traits:
        geometry = "for the least value of its own cost function"
        return super().traits().replace(run_steps=self.steps, geometry=geometry)

    def estimate_steps(self) -> int:
        return int(self.searches * self.steps)

    def _new_solver(self, task: Task) -> Any:
        """The solver's state at the clean image: any pytree."""
        raise NotImplementedError

    def _point(self, solver: Any) -> Array:
        """The image at which the solver wants its next gradient."""
        raise NotImplementedError

    def _descend(self, task: Task, solver: Any, gradient: Array, step: Array) -> Any:
        """One solver step. `gradient` is that of ‖x′ − x‖² plus the penalty, at `_point`."""
        raise NotImplementedError

    def _candidate(self, objective: Objective, solver: Any, probe: Probe) -> Probe:
        """The point that may become the result, given the probe at `_point(solver)`."""
        return probe

    def _cost(self, change: Array) -> Array:
        """The distance term of the loss."""
        return jnp.sum(change**2)

    def _rank(self, change: Array) -> Array:
        """What the result is chosen by: the success with the lowest is kept."""
        return self._cost(change)

    def _new_round(self, task: Task) -> _Round:
        never = jnp.array(jnp.inf)
        return _Round(self._new_solver(task), jnp.array(0), jnp.array(False), never, never)

    def init(self, key: Array, task: Task) -> _State:
        return _State(
            round=self._new_round(task),
            rounds_done=jnp.array(0),
            constant=jnp.array(self.initial_constant, jnp.float32),
            too_small=jnp.array(0.0),
            large_enough=jnp.array(jnp.inf),
            best=task.image,
            best_cost=jnp.array(jnp.inf),
        )

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        task, current = objective.task, state.round
        probe = objective.probe(self._point(current.solver), task.goal.margin)
        penalised = probe.loss + self.confidence + _SAFE_MARGIN > 0
        penalty_weight = jnp.where(penalised, state.constant, 0)
        gradient = 2 * (probe.point - task.image) + penalty_weight * probe.gradient

        # Keep the closest success.
        probe = self._candidate(objective, current.solver, probe)
        point = task.snap(probe.point)
        shortfall = probe.loss + self.confidence + _SAFE_MARGIN
        succeeded = probe.achieved & (shortfall <= 0)
        rank = self._rank(point - task.image)
        best, best_cost = select(
            succeeded & (rank < state.best_cost), (point, rank), (state.best, state.best_cost)
        )

        # Take a step, and at each tenth of the round check whether the loss still falls.
        loss = self._cost(probe.point - task.image) + state.constant * jnp.maximum(shortfall, 0)
        lowest = jnp.minimum(current.lowest_loss, loss)
        check = current.step % jnp.maximum(self.steps // 10, 1) == 0
        stalled = check & (lowest > 0.9999 * current.loss_at_check)
        current = _Round(
            solver=self._descend(task, current.solver, gradient, current.step),
            step=current.step + 1,
            succeeded=current.succeeded | succeeded,
            lowest_loss=jnp.where(check, jnp.inf, lowest),
            loss_at_check=jnp.where(check, lowest, current.loss_at_check),
        )
        state = state._replace(round=current, best=best, best_cost=best_cost)
        ended = (current.step >= self.steps) | (self.abort_early & stalled)
        # The engine stops at the first success, so one that lacks the confidence must not count.
        probe = probe._replace(achieved=jnp.where(self.confidence > 0, succeeded, probe.achieved))
        return select(ended, self._next_constant(task, state), state), probe

    def _next_constant(self, task: Task, state: _State) -> _State:
        """Begin a round: with c ten times larger until one succeeds, and then by bisection."""
        too_small = jnp.where(state.round.succeeded, state.too_small, state.constant)
        large_enough = jnp.where(state.round.succeeded, state.constant, state.large_enough)
        middle = (too_small + large_enough) / 2
        return state._replace(
            round=self._new_round(task),
            rounds_done=state.rounds_done + 1,
            constant=jnp.where(jnp.isinf(middle), 10 * state.constant, middle),
            too_small=too_small,
            large_enough=large_enough,
        )

    def done(self, task: Task, state: _State) -> Array:
        return state.rounds_done >= self.searches

    def result(self, task: Task, state: _State) -> Array:
        return state.best
