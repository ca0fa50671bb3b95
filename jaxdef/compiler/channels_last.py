"""Gives the convolutions that are left to XLA the layout of its fast CPU implementation.

XLA converts a convolution to NHWC and HWIO by itself, but only outside loops. Inside one, a
convolution in any other layout, as every gradient is, takes a path that is several times slower.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxdef.core.interpreter import perform


def perform_channels_last(equation: JaxprEqn, inputs: Sequence[Any]) -> list[Array]:
    """Evaluate any equation. A convolution is transposed to channels-last, and its result back."""
    if equation.primitive.name != "conv_general_dilated":
        return perform(equation, inputs)
    given = equation.params["dimension_numbers"]
    (n, c, *sides), (o, i, *taps), (out_n, out_c, *out_sides) = given
    x = lax.transpose(inputs[0], (n, *sides, c))
    weights = lax.transpose(inputs[1], (*taps, i, o))
    last = x.ndim - 1
    maps = 0, last, *range(1, last)
    numbers = lax.ConvDimensionNumbers(maps, (last, last - 1, *range(last - 1)), maps)
    (y,) = perform(equation, [x, weights], dimension_numbers=numbers)
    return [jnp.moveaxis(y, range(y.ndim), (out_n, *out_sides, out_c))]
