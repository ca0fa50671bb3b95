import jax
import jax.numpy as jnp
import numpy as np

from jaxdef.models.blocked import paired_conv


def test_paired_columns_give_the_plain_convolution_in_both_modes_of_differentiation():
    generator = np.random.default_rng(0)
    point = tuple(generator.normal(size=s).astype("f") for s in ((2, 5, 6, 3), (3, 3, 3, 4)))
    direction = tuple(generator.normal(size=x.shape).astype("f") for x in point)

    def plain(x, kernel):
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)

    def derivatives(convolve):
        gradients = jax.grad(lambda *inputs: jnp.sin(convolve(*inputs)).sum(), (0, 1))(*point)
        return *jax.jvp(convolve, point, direction), *gradients

    for ours, expected in zip(derivatives(paired_conv), derivatives(plain), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)
