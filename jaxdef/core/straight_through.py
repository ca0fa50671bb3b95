"""Derivatives for steps that have none, which leave the steps' values as they are."""

import jax
import jax.numpy as jnp
from jax import Array

# The width of a smoothed step, as a share of its layer's root mean square.
_STEP_WIDTH = 0.3


@jax.custom_jvp
def with_gradient_of(exact: Array, smooth: Array) -> Array:
    """The value of `exact`, with the derivative of `smooth`: a straight-through estimator."""
    return exact


@with_gradient_of.defjvp
def _tangent(values: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    exact = values[0]
    return exact, jnp.broadcast_to(tangents[1], exact.shape).astype(exact.dtype)


def _slope_of_step(z: Array) -> Array:
    squared_width = _STEP_WIDTH**2 * jnp.mean(z * z) + 1e-20
    return squared_width * jax.lax.rsqrt(z * z + squared_width) ** 3


@jax.custom_jvp
def with_smoothed_step(sign: Array, z: Array) -> Array:
    """The `sign` of one image's layer z, with the derivative of z / √(z² + w²).

    The identity's derivative would count a unit that is far from switching as much as a near one.
    """
    return sign


@with_smoothed_step.defjvp
def _smoothed(values: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    sign, z = values
    return sign, tangents[1] * _slope_of_step(z)
