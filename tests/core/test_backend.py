import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdef.core.backend import compiled


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window_strides": (2, 2)},
        {"window_strides": (1, 2), "padding": [(0, 2), (1, 0)]},
        {"padding": [(-1, 1), (0, -1)]},
        {"rhs_dilation": (2, 2)},
        {"lhs_dilation": (2, 2), "padding": [(1, 2), (1, 2)]},
        {"feature_group_count": 4},
        {"feature_group_count": 16},
        {"dimension_numbers": ("NCHW", "HWIO", "NCHW")},
    ],
    ids=str,
)
@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.gelu, jax.nn.elu])
def test_tuned_compiler_options_change_no_value_or_gradient(options, activation):
    layout = "NHWC", "HWIO", "NHWC"
    options = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": layout} | options
    generator = np.random.default_rng(0)
    shapes = (8, 16, 16, 16), (3, 3, 16 // options.get("feature_group_count", 1), 16), ()
    arguments = [generator.normal(0, 0.2, shape).astype(np.float32) for shape in shapes]

    def loss(x, kernel, bias):
        first = activation(jax.lax.conv_general_dilated(x, kernel, **options) + bias)
        second = jax.lax.conv_general_dilated(first, kernel, **options)
        return jnp.sin(second + first if second.shape == first.shape else second).mean()

    function = jax.value_and_grad(loss)
    pairs = zip(
        compiled(function, hot=True)(*arguments), jax.jit(function)(*arguments), strict=True
    )
    for tuned, plain in pairs:
        np.testing.assert_allclose(tuned, plain, atol=1e-3 * np.abs(plain).max())
