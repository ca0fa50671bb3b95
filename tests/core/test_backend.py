import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdef.core.runtime.backend import compiled


@pytest.mark.parametrize(
    ("activation", "options"),
    [
        ("relu", {}),
        ("gelu", {}),
        ("elu", {}),
        ("relu", {"window_strides": (2, 2)}),
        ("gelu", {"window_strides": (1, 2), "padding": [(0, 2), (1, 0)]}),
        # Not (-1, 1): there JAX 0.10 on a CPU reads out of bounds, whatever the options.
        ("relu", {"padding": [(1, -1), (0, -1)]}),
        ("elu", {"rhs_dilation": (2, 2)}),
        ("relu", {"lhs_dilation": (2, 2), "padding": [(1, 2), (1, 2)]}),
        ("relu", {"feature_group_count": 4}),
        ("gelu", {"feature_group_count": 16}),
        ("relu", {"dimension_numbers": ("NCHW", "HWIO", "NCHW")}),
    ],
    ids=str,
)
def test_tuned_compiler_options_change_no_value_or_gradient(options, activation):
    layout = "NHWC", "HWIO", "NHWC"
    options = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": layout} | options
    generator = np.random.default_rng(0)
    shapes = (8, 16, 16, 16), (3, 3, 16 // options.get("feature_group_count", 1), 16), ()
    arguments = [generator.normal(0, 0.2, shape).astype(np.float32) for shape in shapes]

    def loss(x, kernel, bias):
        first = jax.lax.conv_general_dilated(x, kernel, **options) + bias
        first = getattr(jax.nn, activation)(first)
        second = jax.lax.conv_general_dilated(first, kernel, **options)
        return jnp.sin(second + first if second.shape == first.shape else second).mean()

    function = jax.value_and_grad(loss)
    pairs = zip(
        compiled(function, effort="hot")(*arguments), jax.jit(function)(*arguments), strict=True
    )
    for tuned, plain in pairs:
        np.testing.assert_allclose(tuned, plain, atol=1e-3 * np.abs(plain).max())
