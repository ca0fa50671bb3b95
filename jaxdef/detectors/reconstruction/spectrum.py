"""An image as amplitude and phase, channel by channel."""

import chex
import jax.numpy as jnp
from jax import Array

# A coefficient with less energy than this is taken for zero.
_FAINT = 1e-12


def split(images: Array) -> tuple[Array, Array]:
    """The amplitude and the phase of the orthonormal 2-D FFT."""
    spectrum = jnp.fft.fft2(images, axes=(1, 2), norm="ortho")
    # A flat image's spectrum is zero almost everywhere, where both gradients would be NaN.
    present = spectrum.real**2 + spectrum.imag**2 > _FAINT
    safe = jnp.where(present, spectrum, 1)
    return jnp.where(present, jnp.abs(safe), 0), jnp.arctan2(safe.imag, safe.real)


def join(amplitude: Array, phase: Array) -> Array:
    """The real image nearest to this spectrum."""
    chex.assert_equal_shape([amplitude, phase])
    return jnp.fft.ifft2(amplitude * jnp.exp(1j * phase), axes=(1, 2), norm="ortho").real
