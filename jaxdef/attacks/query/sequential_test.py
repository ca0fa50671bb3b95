"""Wald's sequential test of whether a point fools a random defense on nearly every draw.

It decides between success rates of 99% and 94%. `Drift`, `ScoreDrift` and `Repeated` use it to know
when to stop.
"""

import jax.numpy as jnp
from jax import Array

# Evidence is the log-likelihood ratio, in units of one success: what a failure takes away, and how
# much passes the test.
_FAILURE, _ENOUGH = 35, 90


def update_evidence(evidence: Array, achieved: Array) -> Array:
    """The evidence after one more answer. A test starts at 0, and fails on falling back to 0."""
    return jnp.maximum(evidence + jnp.where(achieved, 1, -_FAILURE), 0)


def is_reliable(evidence: Array) -> Array:
    """Whether the test has passed."""
    return evidence >= _ENOUGH
