"""The kernel that multiplies a gradient in bytes, and which layers get it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdef.compiler import ops, optimised, program_for
from tests.compiler.guard_pages import guarding_kernels
from tests.compiler.support import needs_kernels, normal, with_gradient, with_kernels
from tests.compiler.test_bfloat16 import convolve, error, first_layers_round  # noqa: F401

pytestmark = [needs_kernels, pytest.mark.usefixtures("first_layers_round")]


def gradient_of(stride):
    def gradient(kernel, y):
        x = jnp.zeros((len(y), y.shape[1] * stride, y.shape[2] * stride, kernel.shape[2]))
        return jax.vjp(lambda x: convolve(x, kernel, stride), x)[1](y)[0]

    return gradient


def in_bytes(kernel, y, stride=1):
    with guarding_kernels() as drivers:
        found = np.asarray(optimised(gradient_of(stride), bfloat16=True)(kernel, y))
    assert drivers == {"quantised._generate"}
    return found


@with_kernels
@pytest.mark.parametrize(
    ("side", "inputs", "outputs", "stride"), [(1, 100, 771, 1), (3, 49, 50, 2), (1, 64, 48, 2)]
)
def test_values_that_bytes_can_hold_are_multiplied_exactly(
    any_machine, side, inputs, outputs, stride
):
    draw = np.random.default_rng(0)
    kernel = draw.choice(np.float32([-1, 1]), (side, side, inputs, outputs))
    y = np.float32(draw.integers(-127, 128, (2, 5, 3, outputs)))
    y[..., ::40] = -127
    y *= 2.0 ** draw.integers(-3, 3, (2, 5, 3, 1))
    assert error(in_bytes(kernel, y, stride), gradient_of(stride)(kernel, y)) < 1e-6


def test_weights_are_packed_alike_inside_a_trace():
    kernel, y = normal(3, 3, 49, 390), normal(1, 2, 2, 390)
    program = program_for(gradient_of(2), kernel, y, bfloat16=True)
    found = jax.jit(lambda kernel: program(program.prepare_in_trace(kernel), y))(kernel)
    assert error(found, in_bytes(kernel, y, 2)) < 2e-3


@with_kernels
def test_no_scale_of_a_channel_or_a_pixel_costs_precision(any_machine):
    draw = np.random.default_rng(0)
    before, after, pixels = (
        np.float32(10 ** draw.uniform(-4, 4, shape)) for shape in ((64, 1), 400, (1, 4, 4, 1))
    )
    kernel, y = normal(1, 1, 64, 400), normal(1, 4, 4, 400)
    kernel[..., 7] = kernel[..., 9, :] = y[0, 0, 0] = 0
    found = in_bytes(kernel * after, y / after * pixels * 1e-12) / pixels * 1e12
    assert error(found, gradient_of(1)(kernel, y)) < 0.015
    found = in_bytes(kernel * before, y) / before[:, 0]
    assert error(found, gradient_of(1)(kernel, y)) < 0.03


@with_kernels
def test_a_gradient_that_is_not_finite_stays_so_in_its_own_pixel_alone(any_machine):
    y = normal(1, 3, 3, 64)
    y[0, 0, 1, 5], y[0, 2, 2, 63] = np.nan, -np.inf
    is_finite = np.isfinite(in_bytes(normal(1, 1, 64, 64), y))
    assert (is_finite == np.isfinite(y).all(-1, keepdims=True)).all()


@pytest.mark.parametrize(("wrap", "repeated"), [(jax.jit, 0), (jax.checkpoint, 2)])
def test_only_the_backward_pass_behind_the_head_gets_bytes(wrap, repeated):
    def loss(weights, x):
        features = wrap(lambda x: jnp.tanh(jnp.tanh(x @ weights[0]) @ weights[0].T))(x)
        return jnp.sin(features @ weights[1]).sum()

    step = jax.vmap(jax.value_and_grad(loss, 1), (None, 0))
    program = program_for(step, list(normal(2, 64, 64)), normal(50, 64), bfloat16=True)
    calls = [x.op.plan for x in program._steps if isinstance(x.op, ops.KernelCall)]
    is_quantised = ["quantised" in x.driver.function.__module__ for x in calls if x.pack]
    assert is_quantised == [False] * (4 + repeated) + [True] * 2


def test_an_exact_forward_pass_leaves_only_the_gradient_rounded():
    def network(weights, x):
        return jnp.tanh(jnp.tanh(x @ weights[0]) @ weights[1]) @ weights[2]

    arguments = list(normal(3, 64, 64) / 8), normal(50, 64)
    both = with_gradient(network)
    found = optimised(both, bfloat16=True, exact_forward=True)(*arguments)
    of_outputs, of_gradient = map(error, found, jax.jit(both)(*arguments))
    assert of_outputs < 1e-5 and 1e-3 < of_gradient < 0.03
