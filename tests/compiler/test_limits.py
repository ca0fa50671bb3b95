"""Kernels stay inside their buffers, and what they cannot take goes to XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxdef.compiler import limits, ops, program_for
from jaxdef.compiler.kernels import libraries, plan
from tests.compiler import fuzz
from tests.compiler.support import assert_same, needs_kernels, normal, steps_of, with_gradient

pytestmark = needs_kernels


def test_every_kernel_equals_xla_between_guard_pages():
    drivers = set()
    for seed in range(2 * len(fuzz.CASES)):
        print("seed", seed)
        drivers |= fuzz.check(seed)
    kinds = (
        "batched_matmul concatenation depthwise direct pooling threefry weight_gradient winograd"
    )
    others = "elementwise._generate_sums", "elementwise._generate_map", "winograd._generate_weights"
    assert drivers == {*(f"{kind}._generate" for kind in kinds.split()), *others}


def test_a_product_may_have_another_type_than_its_operands():
    def function(weights, x):
        y, scales = x @ weights, weights[0].astype(jnp.bfloat16)
        narrowed = [lax.mul(y, z, out_dtype=jnp.bfloat16) for z in (jnp.tanh(y), np.float32(3))]
        return [z.astype(float) for z in narrowed], y + lax.mul(scales, scales, out_dtype=y.dtype)

    assert_same(function, normal(32, 16), normal(4, 32), tolerance=1e-2)


def convolve(kernel, x, padding="SAME"):
    groups = x.shape[-1] // kernel.shape[2]
    return lax.conv_general_dilated(x, kernel, (1, 1), padding, None, None, fuzz.LAYOUT, groups)


def pool(start, reduce):
    return lambda _, x: lax.reduce_window(x, start, reduce, (1, 23, 23, 1), (1, 1, 1, 1), "SAME")


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (convolve, normal(23, 23, 1, 3)),
        (lambda kernel, x: convolve(kernel, jnp.tile(x, 2)), normal(23, 23, 6, 2)),
        (pool(0.0, lax.add), None),
        (pool(-np.inf, lax.max), None),
    ],
    ids=["blur", "convolution", "sum", "max"],
)
def test_a_wide_windows_tables_are_no_larger_than_a_few_maps(function, kernel):
    x = jax.ShapeDtypeStruct((2, 224, 224, 3), np.float32)

    def both(kernel, x):
        y, pull = jax.vjp(lambda x: function(kernel, x), x)
        return pull(y)

    prepared = program_for(both, kernel, x).prepare(kernel)
    assert sum(table.size for table in prepared) < 32 * x.size  # A tap for each pixel is 176.


def test_a_wide_blur_keeps_a_kernel_and_its_values(monkeypatch):
    monkeypatch.setattr(limits, "_SMALL_TABLE", 1000)
    arguments = with_gradient(convolve), normal(9, 9, 1, 3), normal(2, 20, 21, 3)
    assert ops.Convolution not in steps_of(*arguments)
    assert_same(*arguments)


def test_an_array_beyond_32_bit_offsets_is_left_to_xla():
    kernel = normal(3, 3, 64, 64)
    x = jax.ShapeDtypeStruct((1 << 10, 256, 256, 64), np.float32)
    assert steps_of(convolve, kernel, x) == [ops.Convolution]


def test_an_offset_that_only_a_plan_shows_is_left_to_xla(monkeypatch):
    monkeypatch.setattr(plan, "LARGEST_OFFSET", 100)
    kernel, x = normal(2, 2, 8, 40), normal(2, 9, 9, 8)

    def cropping(kernel, x):
        return convolve(kernel, x, [(-1, 1), (-1, 1)])

    assert ops.KernelCall not in steps_of(cropping, kernel, x)
    expected = convolve(kernel, np.pad(x[:, 1:, 1:], [(0, 0), (0, 1), (0, 1), (0, 0)]), "VALID")
    program = program_for(cropping, kernel, x)
    np.testing.assert_allclose(jax.jit(program)(program.prepare(kernel), x), expected, atol=1e-4)


def test_a_process_with_no_room_for_more_kernels_goes_on_in_xla(monkeypatch):
    monkeypatch.setattr(libraries, "_MOST_LIBRARIES", 0)
    arguments = lambda weights, x: jnp.tanh(x @ weights), normal(8, 16), normal(4, 8)
    assert ops.KernelCall not in steps_of(*arguments)
    assert_same(*arguments)
