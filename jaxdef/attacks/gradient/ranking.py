"""How attacks with restarts rank the points that they have visited, and the wrong classes."""

import jax.numpy as jnp
from jax import Array

from jaxdef.core.attack import Probe, Task
from jaxdef.core.threats import TINY


def strength(loss: Array, achieved: Array) -> Array:
    """One number that orders points: any success beats any failure, and then the higher loss wins.

    The tanh keeps the loss's term within (−1, 1), so that it cannot outweigh the 2 for a success.
    """
    return jnp.tanh(loss / 100) + 2 * achieved


def linear_nearness(task: Task, probe: Probe) -> Array:
    """Minus the distance at which the probe's loss, a class's lead, would reach 0 if linear.

    That is the lead over the dual norm of its gradient, which is the gain of a unit step. The
    result is finite, so that it outranks the −∞ of a class that is not to be chosen.
    """
    gain = jnp.vdot(probe.gradient, task.threat.ascent(probe.gradient))
    return jnp.nan_to_num(probe.loss / (gain + TINY), nan=jnp.finfo(jnp.float32).min)
