"""Each kernel against XLA, or against NumPy where XLA's own has faults."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from jax import lax

from jaxdef.compiler import ops, optimised
from jaxdef.compiler.kernels import autotune, machine
from jaxdef.compiler.windows import Axis, Window
from tests.compiler.support import (
    assert_same,
    few_examples,
    needs_kernels,
    normal,
    steps_of,
    with_gradient,
    with_kernels,
)

LAYOUT = "NHWC", "HWIO", "NHWC"


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def convolve_by_slices(kernel, x, strides, padding, spacing, dilation, groups):
    edges = [(*pair, gap - 1) for pair, gap in zip(padding, spacing, strict=True)]
    x, total = lax.pad(x, 0.0, [(0, 0, 0), *edges, (0, 0, 0)]), 0
    height, width = (x.shape[i + 1] - (kernel.shape[i] - 1) * dilation[i] for i in (0, 1))
    for i, j in np.ndindex(kernel.shape[:2]):
        patch = x[:, i * dilation[0] :, j * dilation[1] :][:, :height, :width]
        patch = patch[:, :: strides[0], :: strides[1]]
        patch = patch.reshape(*patch.shape[:3], groups, -1)
        total += jnp.einsum(
            "nhwgi,igo->nhwgo", patch, kernel[i, j].reshape(len(kernel[i, j]), groups, -1)
        )
    return total.reshape(*total.shape[:3], -1)


@with_kernels
@few_examples
@given(
    st.integers(1, 3),
    pairs(1, 11),
    pairs(1, 4),
    pairs(1, 3),
    st.tuples(pairs(-1, 3), pairs(-1, 3)),
    st.sampled_from([(1, 1), (1, 1), (2, 2), (1, 3)]),
    st.sampled_from([(1, 1), (1, 1), (2, 1), (2, 3)]),
    st.sampled_from(
        [(1, 3, 20), (1, 17, 2), (1, 1, 1), (1, 9, 70), (3, 5, 7), (19, 1, 1), (6, 1, 2)]
    ),
)
def test_any_convolution_and_its_gradient(
    any_machine, count, size, taps, strides, padding, spacing, dilation, channels
):
    assume(
        all(
            Axis(*x).outputs
            for x in zip(size, taps, strides, padding, spacing, dilation, strict=True)
        )
    )
    groups, inputs, outputs = channels
    kernel, x = normal(*taps, inputs, groups * outputs), normal(count, *size, groups * inputs)

    def convolve(kernel, x):
        return lax.conv_general_dilated(
            x, kernel, strides, padding, spacing, dilation, LAYOUT, groups
        )

    reference = partial(
        convolve_by_slices,
        strides=strides,
        padding=padding,
        spacing=spacing,
        dilation=dilation,
        groups=groups,
    )
    found, expected = (
        run(with_gradient(f))(kernel, x) for run, f in ((optimised, convolve), (jax.jit, reference))
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4, strict=True)


@pytest.mark.parametrize(
    ("shape", "outputs", "padding"),
    [
        ((3, 13, 10, 24), 40, 1),
        ((2, 16, 16, 12), 3, 1),
        ((5, 9, 8, 70), 130, 0),
        ((4, 10, 14, 16), 16, 2),
    ],
)
def test_winograd_equals_the_direct_convolution(any_machine, shape, outputs, padding):
    def convolve(kernel, x):
        return lax.conv_general_dilated(
            x, kernel, (1, 1), [(padding,) * 2] * 2, dimension_numbers=LAYOUT
        )

    if host := machine.host():
        window = Window(shape[0], *(Axis(x, 3, 1, (padding,) * 2) for x in shape[1:3]))
        assert (
            "winograd"
            in autotune.plan_convolution(host, window, shape[3], outputs).driver.function.__module__
        )
    assert_same(with_gradient(convolve), normal(3, 3, shape[3], outputs), normal(*shape))


@needs_kernels
def test_a_close_choice_is_timed_once_and_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(autotune, "_CLOSE", 100)
    monkeypatch.setattr(autotune, "_WORTH_TIMING", 0)
    shape, seconds = (
        (machine.host(), Window(2, *[Axis(8, 3, 1, (1, 1))] * 2), 32, 32),
        autotune._seconds,
    )

    def slow_winograd(machine, layer, *rest):
        return seconds(machine, layer, *rest) + 1000 * (
            "winograd" in layer.driver.function.__module__
        )

    for timer in (slow_winograd, None):
        monkeypatch.setattr(autotune, "_seconds", timer)
        monkeypatch.setattr(autotune, "_timed", {})
        assert "direct" in autotune.plan_convolution(*shape).driver.function.__module__


@with_kernels
@pytest.mark.parametrize("reduction", [(-np.inf, lax.max), (0.0, lax.add)], ids=["max", "sum"])
@pytest.mark.parametrize(
    ("taps", "strides", "padding", "channels"),
    [((2, 2), (2, 2), (0, 0), 70), ((3, 3), (2, 2), (1, 1), 5), ((3, 2), (1, 3), (0, 1), 16)],
)
def test_pools_break_ties_as_xla_does(any_machine, reduction, taps, strides, padding, channels):
    def pool(_, x):
        edges = (0, 0), (0, 0), padding, padding
        return lax.reduce_window(x, *reduction, (1, 1, *taps), (1, 1, *strides), edges)

    assert_same(with_gradient(pool), None, normal(2, channels, 9, 11).round())


@with_kernels
@pytest.mark.parametrize(
    "equation",
    ["bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd", "bhkq,bhkd->bhdq", "bdq,bkd->kqb", "bq,bqd->bd"],
)
def test_batched_products_in_any_order(any_machine, equation):
    sizes = {"b": 2, "h": 3, "q": 13, "k": 37, "d": 20}
    left, right = (normal(*map(sizes.get, x)) for x in equation.split("->")[0].split(","))

    def product(_, left, right):
        y, pull = jax.vjp(partial(jnp.einsum, equation), left, right)
        return y, pull(y / 2)

    assert_same(product, None, left, right)


@needs_kernels
@pytest.mark.parametrize(
    "activation",
    [
        *(jax.nn.relu, jax.nn.relu6, jax.nn.silu, jax.nn.hard_swish, jax.nn.leaky_relu, jnp.tanh),
        *(jax.nn.sigmoid, jax.nn.gelu, partial(jax.nn.gelu, approximate=False), jnp.exp, lax.erf),
        *(jnp.abs, lambda x: jnp.minimum(x, -x), lambda x: lax.clamp(-1.0, x, 2.0) + (x <= 1)),
    ],
)
def test_activations_after_a_layer_even_at_extremes(activation):
    def layer(one, x):
        y, pull = jax.vjp(activation, x @ one)
        return y, pull(jnp.ones_like(y))[0]

    usual = np.concatenate([np.linspace(-12, 12, 2001), np.geomspace(1e-20, 1, 50)])
    x = np.float32([*usual, 87, 100, -100, -1e4, 1e4, np.inf, -np.inf, np.nan])[:, None]
    arguments = np.ones((1, 3), np.float32), x
    for ours, theirs in zip(optimised(layer)(*arguments), jax.jit(layer)(*arguments), strict=True):
        np.testing.assert_allclose(ours[:-3], theirs[:-3], rtol=1e-5, atol=2e-5)
    ours, theirs = (run(layer)(*arguments)[0][-3:] for run in (optimised, jax.jit))
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_random_draws_are_jaxs_own_bit_for_bit(any_machine):
    def draw(_, key, numbers):
        keys = jax.vmap(partial(jax.random.fold_in, key))(numbers)
        many = jax.vmap(lambda key: jax.random.split(key, (2, 3)))(keys)
        return (
            jax.random.key_data(many),
            jax.vmap(lambda key: jax.random.bits(key, (5, 7, 3)))(many[:, 1, 2]),
            jax.random.bits(key, (9,), np.uint8),
            jax.random.randint(jax.random.fold_in(key, 3), (), 0, 1000),
        )

    arguments = None, jax.random.key(2**31 - 5), np.int32([0, 7, -1, 2**31 - 1])
    for ours, theirs in zip(optimised(draw)(*arguments), jax.jit(draw)(*arguments), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@needs_kernels
def test_one_images_nan_leaves_the_others_bits_alone():
    def network(kernel, x):
        return jax.nn.relu(
            lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=LAYOUT)
        )

    kernel, x = normal(3, 3, 16, 16), normal(5, 10, 10, 16)
    with_nan = np.where(np.arange(5).reshape(5, 1, 1, 1) == 1, np.nan, x)
    whole, clean = (optimised(network)(kernel, y) for y in (with_nan, x))
    assert np.isnan(whole[1]).all() and steps_of(network, kernel, x) == [ops.KernelCall]
    np.testing.assert_array_equal(np.delete(whole, 1, 0), np.delete(clean, 1, 0))


@needs_kernels
@pytest.mark.slow
def test_the_kernels_also_pass_when_compiled_for_avx2_alone():
    script = (
        "import sys, llvmlite.binding as llvm, pytest\n"
        "features = llvm.get_host_cpu_features()\n"
        "features.update({x: False for x in features if x.startswith(('avx5', 'avx1', 'amx'))})\n"
        "llvm.get_host_cpu_features = lambda: features\n"
        "llvm.get_host_cpu_name = lambda: 'haswell'\n"
        "sys.exit(pytest.main([sys.argv[1], '-q', '-k', '(avx2 or activations) and not alone']))"
    )
    run = subprocess.run([sys.executable, "-c", script, __file__], capture_output=True, text=True)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout[-2000:]
