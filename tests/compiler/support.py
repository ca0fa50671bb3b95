import os

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from jaxdef.compiler import ops, optimised, program_for
from jaxdef.compiler.kernels import machine

few_examples = settings(
    max_examples=int(os.environ.get("JAXDEF_TEST_EXAMPLES", 10)),
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
needs_kernels = pytest.mark.skipif(not machine.host(), reason="there are no kernels for this host")
# Leaves out the case with no kernels, where a test would compare XLA with itself, or would give its
# convolution negative padding, under which it reads out of bounds.
with_kernels = pytest.mark.parametrize("any_machine", ["avx-512", "avx2"], indirect=True)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def with_gradient(function):
    """Its value, and its input gradient under a different weight for each output."""

    def both(weights, x):
        y, pull = jax.vjp(lambda x: function(weights, x), x)
        return y, pull(normal(*y.shape, seed=1))[0]

    return both


def assert_same(function, *arguments, tolerance=3e-5):
    found, expected = optimised(function)(*arguments), jax.jit(function)(*arguments)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        scale = np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=0.1)
        np.testing.assert_allclose(ours, theirs, 0, tolerance * scale, strict=True)


def steps_of(function, *arguments):
    """The class of each operation that runs at every call, other than bookkeeping."""
    steps = [type(node.op) for node in program_for(function, *arguments)._steps]
    return [op for op in steps if op not in (ops.Result, ops.Reshape, ops.Literal)]
