"""How attacks with restarts rank the points that they have visited, and the wrong classes."""

import jax.numpy as jnp
from jax import Array

from jaxdef.core.attack import Probe, Task
from jaxdef.core.threats import TINY

# It exceeds the logarithm of every finite float32.
_LARGEST_LOG = 90


def strength(loss: Array, achieved: Array) -> Array:
    """One number that orders points: any success beats any failure, and then the higher loss wins.

    The logarithm keeps losses of any scale apart, and too small to outweigh a success.
    """
    size = jnp.minimum(jnp.log1p(jnp.abs(loss)), _LARGEST_LOG)
    return jnp.sign(loss) * size + 3 * _LARGEST_LOG * achieved


def linear_nearness(task: Task, probe: Probe) -> Array:
    """Minus the distance at which the probe's loss, a class's lead, would reach 0 if linear.

    That is the lead over the dual norm of its gradient, which is the gain of a unit step. The
    result is finite, so that it outranks the −∞ of a class that is not to be chosen.
    """
    gain = jnp.vdot(probe.gradient, task.threat.ascent(probe.gradient))
    return jnp.nan_to_num(probe.loss / (gain + TINY), nan=jnp.finfo(jnp.float32).min)


def next_class(task: Task, scores: Array, last: Array, is_first: Array) -> Array:
    """The best wrong class that ranks behind `last`, or the best of all if this one `is_first`.

    An argmax is much quicker than sorting thousands of classes.
    """
    classes = jnp.arange(len(scores))
    behind = (scores < scores[last]) | ((scores == scores[last]) & (classes > last))
    left = (behind | is_first) & (classes != task.goal.label)
    return jnp.where(left, jnp.nan_to_num(scores), -jnp.inf).argmax()
