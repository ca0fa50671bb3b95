"""The bfloat16 kernels against NumPy, which rounds the factors and then sums in float64.

With AVX2's vectors, or on a processor without AVX-512 BF16, they use ordinary instructions.
"""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxdef.compiler import ops, optimised, program_for
from jaxdef.compiler.kernels.llvm_builder import BFLOAT, FLOAT, POINTER, Code
from jaxdef.compiler.passes import lowering
from tests.compiler import fuzz
from tests.compiler.guard_pages import address_of, guarding_kernels
from tests.compiler.support import needs_kernels, normal, with_gradient, with_kernels

pytestmark = needs_kernels


def rounded(x):
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float64)


def convolve(x, kernel, stride=1, groups=1):
    padding = [(len(kernel) // 2,) * 2] * 2
    return lax.conv_general_dilated(
        x, kernel, (stride,) * 2, padding, None, None, fuzz.LAYOUT, groups
    )


def convolve_in_numpy(x, kernel, stride, groups):
    side = len(kernel)
    padded = np.pad(x, [(0, 0), *[(side // 2,) * 2] * 2, (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (1, 2))
    parts = np.split(patches[:, ::stride, ::stride], groups, 3), np.split(kernel, groups, 3)
    return np.concatenate([np.einsum("nhwcij,ijco->nhwo", *x) for x in zip(*parts, strict=True)], 3)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture
def first_layers_round(monkeypatch):
    monkeypatch.setattr(lowering, "_follows_a_layer", lambda _: True)


@pytest.mark.parametrize("width", [8, 16])
def test_a_store_rounds_to_the_nearest_and_ties_go_to_even(width):
    code = Code(width, POINTER, POINTER)
    code.arguments[1].at(BFLOAT).store(code.arguments[0].at(FLOAT).load())
    store = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address_of(code.finish()))
    step = 2.0**-7
    given = [1 + step / 2, 1 + 1.5 * step, -1 - 0.51 * step, 2 - step / 4, 3.4e38, -np.inf, 0, 0]
    expected = [1, 1 + 2 * step, -1 - step, 2, np.inf, -np.inf, 0, np.nan]
    given, found = np.resize(np.float32(given), width), np.zeros(width, jnp.bfloat16)
    given.view(np.uint32)[7::8] = 0x7F800001  # A NaN whose upper half alone is infinity.
    store(given.ctypes.data, found.ctypes.data)
    np.testing.assert_array_equal(np.float32(found), np.resize(expected, width))


@with_kernels
@pytest.mark.parametrize(
    ("side", "inputs", "outputs", "stride", "groups"),
    [
        (1, 70, 100, 1, 1),
        (3, 18, 21, 2, 1),
        (3, 8, 88, 1, 11),
        (3, 4, 64, 2, 16),
        (5, 6, 120, 1, 5),
    ],
)
def test_a_convolution_sums_rounded_factors_in_float32(
    any_machine, first_layers_round, side, inputs, outputs, stride, groups
):
    x, kernel = normal(2, 7, 5, inputs * groups), normal(side, side, inputs, outputs)
    with guarding_kernels():
        found = optimised(lambda w, x: convolve(x, w, stride, groups), bfloat16=True)(kernel, x)
    assert error(found, convolve_in_numpy(rounded(x), rounded(kernel), stride, groups)) < 1e-6


@with_kernels
@pytest.mark.parametrize("left", ["hqd", "hdq"])
@pytest.mark.parametrize("right", ["hkd", "hdk"])
def test_attention_sums_rounded_factors_in_float32(any_machine, left, right):
    sizes = {"h": 2, "q": 19, "k": 37, "d": 35}
    operands = [normal(*map(sizes.get, axes)) for axes in (left, right)]
    formula = f"{left},{right}->hqk"
    with guarding_kernels():
        found = optimised(lambda _, x: jnp.einsum(formula, *x), bfloat16=True)(None, operands)
    assert error(found, np.einsum(formula, *map(rounded, operands))) < 1e-6


@with_kernels
def test_winograd_rounds_its_products_only_for_a_gradient(any_machine, first_layers_round):
    x, kernel = normal(2, 16, 16, 80), normal(3, 3, 80, 72)

    def both(kernel, x):
        y, pull = jax.vjp(lambda x: convolve(x, kernel), x)
        return y, pull(y)[0]

    y, gradient = optimised(both, bfloat16=True)(kernel, x)
    assert error(y, convolve_in_numpy(np.float64(x), kernel, 1, 1)) < 5e-3
    assert 5e-3 < error(gradient, jax.jit(both)(kernel, x)[1]) < 2e-2


@with_kernels
def test_the_first_layer_sees_a_change_that_bfloat16_would_round_away(any_machine):
    x, weights = np.full((1, 48), 0.75, np.float32), np.eye(48, dtype=np.float32)
    run = optimised(lambda w, x: (x @ w - 0.75) @ w, bfloat16=True)
    np.testing.assert_array_equal(run(weights, x + 2**-12), 2**-12)


@with_kernels
def test_maps_that_only_kernels_read_are_stored_in_bfloat16(any_machine):
    def network(weights, x):
        x = jnp.tanh(x @ weights[0])
        shown = x + jnp.tanh(x @ weights[1])
        return shown, shown @ weights[2]

    weights, x = list(normal(3, 48, 48) / 7), normal(5, 48)
    steps = program_for(network, weights, x, bfloat16=True)._steps
    calls = [node.op for node in steps if isinstance(node.op, ops.KernelCall)]
    types = [[np.dtype(dtype).name for _, dtype in call.results] for call in calls]
    assert types == [["bfloat16"], ["float32", "bfloat16"], ["float32"]]

    shown, last = optimised(network, bfloat16=True)(weights, x)
    hidden = rounded(jnp.tanh(x @ weights[0]))
    assert error(shown, hidden + np.tanh(hidden @ rounded(weights[1]))) < 1e-3
    assert error(last, rounded(shown) @ rounded(weights[2])) < 1e-6


@with_kernels
def test_a_maximum_of_two_maps_keeps_its_gradient(any_machine):
    def network(weights, x):
        x = x @ weights[0]
        return jnp.maximum(x @ weights[1], x @ weights[2] - 100) @ weights[3]

    arguments = list(normal(4, 48, 48) / 7), normal(5, 48)
    found = optimised(with_gradient(network), bfloat16=True)(*arguments)
    assert error(found[1], with_gradient(network)(*arguments)[1]) < 1e-2


@pytest.mark.slow
def test_random_layers():
    searching = [number for number, (_, trains) in enumerate(fuzz.CASES[:-1]) if not trains]
    for turn, number in enumerate(searching):
        fuzz.check(turn * len(fuzz.CASES) + number, bfloat16=True)
