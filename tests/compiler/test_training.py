"""A training step through the kernels, against the same step in XLA."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from jax import lax

from jaxdef.compiler import run_training_step
from jaxdef.compiler.windows import Axis
from jaxdef.models.layers import initialise
from jaxdef.models.network import ARCHITECTURES
from tests.compiler.support import few_examples, needs_kernels, normal, with_kernels
from tests.compiler.test_kernels import LAYOUT, convolve_by_slices, pairs

pytestmark = needs_kernels


def assert_close(found, expected, tolerance):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, 0, tolerance * np.abs(theirs).max(initial=1e-3))


def weight_gradient(convolve, kernel, x):
    y, pull = jax.vjp(lambda kernel: convolve(kernel, x), kernel)
    return pull(jnp.sin(x.ravel()[0] + normal(*y.shape)))[0]


PLAIN, SAME = (1, 1), ((1, 1), (1, 1))


@with_kernels
@settings(few_examples, max_examples=max(few_examples.max_examples // 2, 1))
@given(
    st.integers(1, 9),
    pairs(1, 11),
    pairs(1, 4),
    pairs(1, 3),
    st.tuples(pairs(-1, 3), pairs(-1, 3)),
    st.sampled_from([PLAIN, PLAIN, (2, 1)]),
    st.sampled_from([PLAIN, PLAIN, (2, 3)]),
    st.sampled_from([(3, 20), (17, 2), (1, 1), (9, 70)]),
)
@example(30, (10, 7), (3, 3), PLAIN, SAME, PLAIN, PLAIN, (21, 70))  # Winograd's, with remainders.
@example(9, (8, 8), (3, 3), PLAIN, SAME, PLAIN, PLAIN, (32, 128))  # Tasks that share pixels.
def test_any_weight_gradient(
    any_machine, count, size, taps, strides, padding, spacing, dilation, channels
):
    options = strides, padding, spacing, dilation
    assume(all(Axis(*x).outputs for x in zip(size, taps, *options, strict=True)))
    inputs = normal(*taps, *channels), normal(count, *size, channels[0])

    def ours(kernel, x):
        return lax.conv_general_dilated(x, kernel, *options, LAYOUT)

    step = jax.jit(partial(run_training_step, partial(weight_gradient, ours))).trace(*inputs)
    assert "conv_general_dilated" not in str(step.jaxpr)
    reference = partial(weight_gradient, lambda *x: convolve_by_slices(*x, *options, 1))
    assert_close(step.lower().compile()(*inputs), jax.jit(reference)(*inputs), 3e-5)


class Residual(nn.Module):
    """Flax's own layers, with a variance that takes two passes."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(24, (5, 5), 2)(x)
        y = nn.gelu(nn.BatchNorm(False, use_fast_variance=False)(nn.Conv(24, (3, 3))(x)))
        y = nn.Conv(24, (3, 3), feature_group_count=24)(y)
        return {"logits": nn.Dense(5)(nn.BatchNorm(False)(x + y).mean((1, 2)))}


@pytest.mark.parametrize(
    ("module", "any_machine"),
    [(ARCHITECTURES["fast-cnn-narrow"](5, True), "avx-512"), (Residual(), "avx2")],
    indirect=["any_machine"],
    ids=["built-in", "flax"],
)
def test_a_whole_step(module, any_machine):
    images = normal(12, 18, 14, 3)
    variables = initialise(module, 0, images)

    def step(variables, images):
        def loss(params):
            seen, stats = module.apply(
                variables | {"params": params}, images, mutable="batch_stats"
            )
            return (jnp.sin(seen["logits"] + normal(12, 5))).sum(), stats

        (value, stats), gradients = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        return value, stats, jnp.concatenate([x.ravel() for x in jax.tree.leaves(gradients)])

    found = jax.jit(partial(run_training_step, step))(variables, images)
    assert_close(found, jax.jit(step)(variables, images), 2e-4)
