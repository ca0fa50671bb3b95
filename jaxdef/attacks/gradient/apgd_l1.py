"""A run of Auto-PGD in L1 (Croce and Hein, "Mind the Box", 2021).

A step moves the values with the largest gradients, each by the same amount, and is then projected.
How many it moves follows the sparsity of the best point. A shrinking run has three stages, within
three times, twice and once the radius, and each starts from the best point of the one before.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.core.attack import Probe, Task
from jaxdef.core.pytree import select
from jaxdef.core.threats import TINY
from jaxdef.core.thresholds import cut_to_budget

STAGES = 3
# The share of the values that a run's first step moves. Later steps move the best point's count of
# changed values, divided by the second number.
_FIRST_SHARE, _SPARSER = 0.2, 1.5
# If that count falls below this share of the last, the step size returns to the radius. Otherwise
# it is divided by the second number, down to the third's share of the radius.
_THINNED, _SLOWING, _LEAST_STEP = 0.95, 1.5, 0.1


class RunInL1(NamedTuple):
    """One run. All but the first three fields start afresh in each stage."""

    point: Array
    step: Array
    """The steps taken, in all stages."""
    scale: Array
    """The stage's radius, as a multiple of the threat's. It counts down to 1."""
    step_size: Array
    """As a share of the stage's radius."""
    since_check: Array
    moved: Array
    """How many values a step moves; 0 until the stage's first point has been counted."""
    changed: Array
    """How many values the best point had changed at the last checkpoint."""
    best: Array
    best_gradient: Array
    best_loss: Array


def project_within(scale: Array, task: Task, point: Array) -> Array:
    """Project onto the ball of `scale` times the radius."""
    return task.replace(threat=task.threat.replace(eps=scale * task.threat.eps)).project(point)


def _sparse_ascent(gradient: Array, count: Array) -> Array:
    """The signs of the `count` largest gradients, scaled to length 1 in L1."""
    sizes = jnp.abs(gradient).ravel()
    chosen = cut_to_budget(lambda least: jnp.float32(sizes > least), sizes.max(), count)
    return jnp.sign(gradient) * chosen.reshape(gradient.shape) / jnp.maximum(chosen.sum(), TINY)


def _unprojected_run(key: Array, task: Task, shrinks: Array | bool) -> RunInL1:
    point = task.image + jax.random.normal(key, task.image.shape)
    return RunInL1(
        point=point,
        step=jnp.array(0),
        scale=jnp.where(shrinks, STAGES, 1),
        step_size=jnp.array(1.0),
        since_check=jnp.array(0),
        moved=jnp.array(_FIRST_SHARE * point.size),
        changed=jnp.array(point.size),
        best=task.image,
        best_gradient=jnp.zeros_like(point),
        best_loss=jnp.array(-jnp.inf),
    )


def new_run(key: Array, task: Task, shrinks: Array | bool) -> RunInL1:
    """A run from Gaussian noise, projected onto the ball."""
    run = _unprojected_run(key, task, shrinks)
    return run._replace(point=project_within(run.scale, task, run.point))


def _stage_steps(run: RunInL1, steps: int, shrinks: Array | bool) -> tuple[Array, Array]:
    """The steps at which the run's stage begins and ends. The first two stages get 30% each."""
    early = jnp.where(shrinks, (3 * steps + 9) // 10, 0)
    begins = jnp.minimum((STAGES - run.scale) * early, steps)
    return begins, jnp.where(run.scale == 1, steps, jnp.minimum(begins + early, steps))


def advance(
    key: Array, task: Task, run: RunInL1, probe: Probe, steps: int, shrinks: Array | bool
) -> tuple[RunInL1, Array]:
    """Take a step, or begin the next stage or run. Also return whether the run has ended."""
    best, best_gradient, best_loss = select(
        probe.loss > run.best_loss,
        (run.point, probe.gradient, probe.loss),
        (run.best, run.best_gradient, run.best_loss),
    )
    begins, ends = _stage_steps(run, steps, shrinks)
    check = run.since_check >= jnp.maximum(4 * (ends - begins) // 100, 1)
    changed = jnp.count_nonzero(best != task.image)
    thinned = check & (changed < _THINNED * run.changed)
    slower = jnp.maximum(run.step_size / _SLOWING, _LEAST_STEP)
    step_size = jnp.where(thinned, 1, jnp.where(check, slower, run.step_size))
    moved, changed = select(
        check | (run.moved == 0),
        (jnp.maximum(jnp.ceil(changed / _SPARSER), 1), changed),
        (run.moved, run.changed),
    )
    point, gradient = select(thinned, (best, best_gradient), (run.point, probe.gradient))
    length = step_size * run.scale * task.threat.eps
    stepped = RunInL1(
        point=point + length * _sparse_ascent(gradient, moved),
        step=run.step + 1,
        scale=run.scale,
        step_size=step_size,
        since_check=jnp.where(check, 1, run.since_check + 1),
        moved=moved,
        changed=changed,
        best=best,
        best_gradient=best_gradient,
        best_loss=best_loss,
    )

    # The three cases share one projection, which is most of a step's own cost.
    fresh = _unprojected_run(key, task, shrinks)
    next_stage = fresh._replace(point=best, step=run.step, scale=run.scale - 1, moved=0 * moved)
    ended = (run.step >= ends) & (run.scale == 1)
    run = select(ended, fresh, select(run.step >= ends, next_stage, stepped))
    return run._replace(point=project_within(run.scale, task, run.point)), ended
