"""The rewrites keep every value, and leave as little work as they should."""

import gc
import weakref
from random import Random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from jaxdef.compiler import ops, optimised, program_for
from jaxdef.models.layers import initialise
from tests.compiler.support import (
    assert_same,
    few_examples,
    needs_kernels,
    normal,
    steps_of,
    with_gradient,
)


def random_step(random, x, earlier, weights):
    """One operation of the kinds whose layouts the compiler follows, or that it folds or fuses."""
    axis, rank = random.randrange(x.ndim), x.ndim
    size, order = x.shape[axis], random.sample(range(rank), rank)
    vector = jnp.expand_dims(weights[0, :size] + 3, [i for i in range(rank) if i != axis])
    alike = random.choice([y for y in (*earlier, x) if y.shape == x.shape])
    merged = *x.shape[:axis], -1, *x.shape[axis + 2 :]
    steps = [
        lambda: x.transpose(order),
        lambda: x.reshape(merged) if rank > 2 and np.prod(x.shape[axis : axis + 2]) <= 64 else x,
        lambda: x.reshape(*x.shape[:axis], 2, -1, *x.shape[axis + 1 :]) if size % 2 == 0 else x,
        lambda: jnp.repeat(jnp.expand_dims(x, axis), random.choice([1, 2]), axis),
        lambda: jnp.moveaxis(
            jnp.tensordot(x, weights[:size, : random.choice([1, 3, 18])], (axis, 0)), -1, axis
        ),
        lambda: jnp.tensordot(weights[:size, :size], x, (1, axis)),
        lambda: x @ weights[: x.shape[-1], : x.shape[-1]],
        lambda: x * vector,
        lambda: (x - vector) / vector,
        lambda: vector - 2 * x,
        lambda: x + alike,
        lambda: x * jnp.tanh(alike) - x,
        lambda: jax.nn.silu(x),
        lambda: x - x.mean(axis, keepdims=True),
        lambda: jnp.concatenate([x, alike], axis) if size <= 32 else x,
        lambda: lax.slice_in_dim(x, size // 3, size, random.choice([1, 2]), axis),
        lambda: jnp.flip(x, axis),
        lambda: lax.pad(x, 0.5, [(int(i == axis and size < 60), 0, 0) for i in range(rank)]),
        lambda: jnp.cumsum(x, axis) / size,
    ]
    return random.choice(steps)()


@few_examples
@given(st.integers(0, 2**32))
def test_random_programs_keep_their_values_and_gradients(any_machine, seed):
    def program(weights, x):
        random, earlier = Random(seed), []
        for _ in range(14):
            earlier.append(x)
            x = random_step(random, x, earlier, weights) if x.size < 20_000 else x[:1]
        return x

    assert_same(with_gradient(program), normal(64, 64) / 4, normal(2, 3, 4, 16), tolerance=1e-4)


class Blocks(nn.Module):
    """Pre-activation, a shortcut, a depthwise layer, a dense connection and both pools."""

    @nn.compact
    def __call__(self, x):
        def norm(x):
            return nn.BatchNorm(use_running_average=True)(x)

        x = nn.max_pool(nn.relu(norm(nn.Conv(16, (5, 5), 2)(x))), (3, 3), (2, 2), "SAME")
        x = x + nn.Conv(16, (3, 3))(nn.silu(norm(nn.Conv(24, (3, 3))(nn.relu(norm(x))))))
        x = jnp.concatenate([x, nn.Conv(16, (3, 3), feature_group_count=16)(x)], -1)
        x = nn.avg_pool(nn.Conv(20, (1, 1))(nn.gelu(norm(x))), (2, 2), (2, 2))
        return nn.Dense(5)(x.reshape(len(x), -1))


def blocks():
    variables = initialise(Blocks(), 0, normal(1, 32, 32, 3))
    return jax.tree.map(
        lambda x: jnp.asarray(x + 0.2 * normal(*x.shape) / np.sqrt(x[..., 0].size)), variables
    )


def in_lanes(variables, x):
    return jax.vmap(with_gradient(Blocks().apply), (None, 0))(variables, x)


def test_a_flax_network_keeps_its_logits_and_gradients(any_machine):
    assert_same(in_lanes, blocks(), normal(3, 1, 32, 32, 3), tolerance=1e-4)


@needs_kernels
def test_a_channels_first_block_is_two_kernels_each_way_and_keeps_one_array_for_its_activation():
    def block(weights, x):
        first, second, scale = weights
        x = x.transpose(0, 3, 1, 2)
        y = jax.nn.silu(lax.conv(x, first, (1, 1), "SAME") * scale - 1)
        return jax.nn.relu(lax.conv(y, second, (1, 1), "SAME") / scale + x).transpose(0, 2, 3, 1)

    def both(weights, x):
        y, pull = jax.vjp(lambda x: block(weights, x), x)
        return pull(y)[0]

    weights = normal(16, 16, 3, 3) / 12, normal(16, 16, 3, 3, seed=1) / 12, normal(16, 1, 1) + 4
    assert_same(both, weights, x := normal(2, 8, 8, 16))
    assert steps_of(both, weights, x) == [ops.KernelCall] * 4
    steps = program_for(both, weights, x)._steps
    assert sum(isinstance(node.op, ops.Result) for node in steps) == 2 + 1 + 1 + 1


def test_normalisation_is_folded_on_every_backend(any_machine):
    def layer(weights, x):
        kernel, mean, variance = weights
        return (x * 2 @ kernel - mean) * lax.rsqrt(variance + 1e-5)

    arguments = (normal(8, 8), normal(8), normal(8) ** 2), normal(4, 8)
    assert_same(layer, *arguments)
    assert steps_of(layer, *arguments) in (
        [ops.KernelCall],
        [ops.Convolution, ops.Broadcast, ops.Elementwise],
    )


def test_new_weights_are_prepared_anew_even_in_the_same_memory():
    def layer(kernel, x):
        return x @ (2 * kernel)

    kernel, x = normal(8, 8), normal(4, 8)
    for _ in range(2):
        kernel += 1
        assert_same(layer, kernel, x)
        assert_same(layer, jnp.array(kernel), x)


def test_the_same_weights_are_prepared_once():
    variables = blocks()
    program = program_for(in_lanes, variables, normal(3, 1, 32, 32, 3))
    first, again = (program.prepare(variables) for _ in range(2))
    assert max(first, key=np.size) is max(again, key=np.size)


@pytest.mark.parametrize("rewrite", [False, True])
def test_weights_that_a_function_closes_over_stay_out_of_its_program(rewrite):
    outer, inner, x = normal(300, 300), normal(300, 300, seed=1), normal(2, 300)
    program = program_for(
        lambda _, x: jax.jit(lambda y: y @ inner)(x @ outer), None, x, rewrite=rewrite
    )
    arguments = program.prepare(None), x
    assert len(jax.jit(program).lower(*arguments).as_text()) < 10_000
    np.testing.assert_allclose(jax.jit(program)(*arguments), x @ outer @ inner, atol=1e-2)


def test_loops_callbacks_and_effects_run_as_they_were_written():
    seen = []

    def function(kernel, x):
        jax.debug.callback(seen.append, kernel[0, 0])
        x = lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ kernel), x @ kernel)
        return lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x).astype(jnp.bfloat16).astype(float)

    assert_same(function, normal(8, 8), normal(4, 8), tolerance=1e-2)
    jax.effects_barrier()
    assert len(seen) == 2


@pytest.mark.parametrize("rewrite", [False, True])
def test_references_are_written_before_they_are_read(rewrite):
    outer = jax.new_ref(jnp.ones(8))

    def function(kernel, x):
        inner = jax.new_ref(jnp.zeros((4, 8)))
        before = inner[...]
        inner[...] = x @ kernel
        return inner[...] * outer[...], before

    kernel, x = normal(8, 8), normal(4, 8)
    for scale in (1, 2):
        outer[...] = jnp.full(8, float(scale))
        after, before = optimised(function, rewrite=rewrite)(kernel, x)
        np.testing.assert_allclose(after, x @ kernel * scale, atol=1e-5)
        assert not before.any()


def test_a_kernel_with_nan_in_it_serves_two_programs():
    def function(kernel, x):
        y = x @ kernel
        return jnp.where(y > 0, y, jnp.nan)

    for rows in (4, 5):
        assert_same(function, normal(8, 16), normal(rows, 8))


def test_an_image_that_was_joined_from_rows_is_not_taken_for_a_padded_one(any_machine):
    def function(kernel, x):
        image = jnp.concatenate([x, 2 * x]).reshape(2, 6, 6, 3).transpose(0, 3, 1, 2)
        return lax.conv(image, kernel, (1, 1), "VALID")

    assert_same(function, normal(16, 3, 3, 3), normal(6, 18))


def test_a_product_of_two_varying_arrays_takes_a_scalar(any_machine):
    assert_same(lambda _, x: x @ jnp.full((2, 8, 16), x.sum()), None, normal(2, 4, 8))


def test_clearing_jax_s_caches_frees_programs_and_traces_again():
    kernels = [normal(8, 8)]

    def function(_, x):
        return x @ kernels[0]

    program = weakref.ref(program_for(function, None, x := normal(4, 8)))
    assert program() is program_for(function, None, x)
    kernels[0] = normal(8, 8, seed=1)
    jax.clear_caches()
    gc.collect()
    assert program() is None
    assert_same(function, None, x)
