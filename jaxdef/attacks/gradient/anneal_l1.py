"""`Anneal`'s moves in L1. They return points that are not yet projected, and share one projection.

The steepest step in L1 would move a single value. So a step follows the whole gradient, and the
projection then keeps only the values that gain most. A run begins within a larger radius, as
l1-APGD's does, which carries it past the plateaus that adversarial training leaves.
"""

import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.gradient.apgd_l1 import project_within
from jaxdef.core.attack import Task
from jaxdef.core.threats import TINY
from jaxdef.core.thresholds import cut_to_budget

# A run's radius is at first wider by this many times the size of its first step. It is the threat's
# own after the second number's share of the run.
_WIDENING, _NARROW_AFTER = 1.5, 0.5
_STRIDE = 1.5


def ascent(task: Task, gradient: Array) -> Array:
    """A step of size 1, scaled by the change that would be best for a linear model.

    A value with that change's mean slope moves `_STRIDE` times as far as its values do.
    """
    slopes, image = jnp.abs(gradient).ravel(), task.image.ravel()
    room = jnp.where(gradient.ravel() > 0, 1 - image, image)
    best = cut_to_budget(lambda x: jnp.where(slopes > x, room, 0), slopes.max(), task.threat.eps)
    return _STRIDE * jnp.sum(best**2) / jnp.maximum(jnp.sum(slopes * best), TINY) * gradient


def projected(task: Task, point: Array, first_step: Array, progress: Array) -> Array:
    """Project onto the ball that a run has after the share `progress` of its steps."""
    wider = _WIDENING * first_step * jnp.maximum(1 - progress / _NARROW_AFTER, 0)
    return project_within(1 + wider, task, point)
