import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxdef.compiler import program_for, until_finished
from jaxdef.compiler.channels_last import perform_channels_last
from tests.compiler.support import needs_kernels, normal, with_gradient

LAYOUT = "NHWC", "HWIO", "NHWC"
# A thin strided layer, one for Winograd's method, a grouped one and a depthwise one.
LAYERS = [(3, 20, 2, 1), (20, 21, 1, 1), (7, 15, 2, 3), (1, 15, 1, 15)]
KERNELS = [normal(3, 3, inputs, outputs) / (3 * inputs**0.5) for inputs, outputs, *_ in LAYERS]
IMAGES = normal(2, 16, 16, 3)


def network(kernels, x):
    for kernel, (*_, stride, groups) in zip(kernels, LAYERS, strict=False):
        x = lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", None, None, LAYOUT, groups)
        x = jnp.tanh(2 * x + 0.1)
    return x


def climb(kernels, x):
    return x + 0.1 * with_gradient(network)(kernels, x)[1].astype(x.dtype)


def twice(kernels, x, step=climb, **options):
    def counted(kernels, _, state):
        return (step(kernels, state[0]), state[1] + 1), state[1] >= 1

    return until_finished(counted, kernels, (), (x, jnp.array(0)), jnp.array(False), **options)[0]


@pytest.mark.slow
def test_weights_packed_in_the_trace_equal_those_packed_on_the_host(any_machine):
    program = program_for(climb, KERNELS, IMAGES)
    traced = jax.jit(program.prepare_in_trace)(KERNELS)
    for found, expected in zip(traced, program.prepare(KERNELS), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


@needs_kernels
def test_the_loop_runs_on_kernels_even_under_vmap():
    batches, sweep = np.stack([IMAGES, -IMAGES]), jax.vmap(partial(twice, KERNELS))
    lowered = jax.jit(sweep).lower(batches)
    assert "@jaxdef_" in lowered.as_text() and "stablehlo.convolution" not in lowered.as_text()
    expected = jax.jit(jax.vmap(lambda x: climb(KERNELS, climb(KERNELS, x))))(batches)
    np.testing.assert_allclose(lowered.compile()(batches), expected, atol=1e-4)


@pytest.mark.parametrize("rewrite", [False, True])
@pytest.mark.cpu
def test_convolutions_left_to_xla_have_its_fast_layout_in_the_compiled_loop(rewrite):
    def in_bfloat16(kernels, x):
        forward = lambda x: network(kernels, x.astype(jnp.bfloat16)).astype(x.dtype).sum()  # noqa: E731
        return x + jax.grad(forward)(x)

    run = jax.jit(partial(twice, step=in_bfloat16, rewrite=rewrite))
    text = run.lower([x.astype(jnp.bfloat16) for x in KERNELS[:2]], IMAGES).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", text)) == {"b01f_01io->b01f"}


def test_any_layout_of_a_convolution_keeps_its_values():
    x, kernel = normal(5, 2, 7, 4), normal(3, 6, 2, 2)
    layout = "WNHC", "WOIH", "CHNW"
    convolve = partial(lax.conv_general_dilated, window_strides=(2, 1), padding=[(0, 1), (2, 0)])
    convolve = partial(convolve, dimension_numbers=layout, feature_group_count=2)
    (operation,) = jax.make_jaxpr(convolve)(x, kernel).eqns
    (found,) = perform_channels_last(operation, [x, kernel])
    np.testing.assert_allclose(found, convolve(x, kernel), atol=1e-5, strict=True)


def test_a_state_may_widen_its_type():
    assert twice((), jnp.array(1), lambda _, x: x / 2) == 0.25
