"""An image as amplitude and phase, channel by channel.

A phase φ is held as the complex number cos φ + i·sin φ, and never as an angle. On a CPU, going to
angles and back takes as long as all of a VAE's layers.
"""

import chex
import jax
import jax.numpy as jnp
from jax import Array

# A coefficient with less energy than this is taken for zero.
_FAINT = 1e-12


def polar(real: Array, imaginary: Array) -> tuple[Array, Array]:
    """The amplitude and the phase of complex numbers. Zero has the phase 1."""
    energy = real**2 + imaginary**2
    # A flat image's spectrum is zero almost everywhere, where both gradients would be NaN.
    present = energy > _FAINT
    amplitude = jnp.sqrt(jnp.where(present, energy, 1))
    cosine, sine = jnp.where(present, real, 1), jnp.where(present, imaginary, 0)
    return jnp.where(present, amplitude, 0), jax.lax.complex(cosine / amplitude, sine / amplitude)


def split(images: Array) -> tuple[Array, Array]:
    """The amplitude and the phase of the orthonormal 2-D FFT."""
    spectrum = jnp.fft.fft2(images, axes=(1, 2), norm="ortho")
    return polar(spectrum.real, spectrum.imag)


def join(amplitude: Array, phase: Array) -> Array:
    """The real image nearest to this spectrum."""
    chex.assert_equal_shape([amplitude, phase])
    return jnp.fft.ifft2(amplitude * phase, axes=(1, 2), norm="ortho").real
