"""TtBA's random probes, weighted toward where classifiers' gradients tend to lie.

A label tells one bit, so probes are best spent on likely directions. Each weight has a floor, so
that no direction within the frequency band is shut out.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdef.core.threats import TINY, unit

# This multiple of the channels' mean is added to each, since brightness matters more than hue.
_BRIGHTNESS = 2.0
# The variance falls as exp(-_CENTRE r²), where r is 1 at the middle of an edge.
_CENTRE = 0.7
# The squared change so far is blurred over this share of a side, and this floor is added to it.
_BLUR, _FLOOR = 0.03, 0.1
# The weight of a value at 0 or 1, where clipping removes half of the probes and of the steps.
_AT_A_BOUND = 0.5


def default_band(side: int) -> int:
    """All frequencies of a small image, and the lowest quarter of a large one's."""
    return min(side, max(48, side // 4))


def _cosines(side: int, band: int) -> np.ndarray:
    """The first `band` vectors of the orthonormal DCT-II, as columns."""
    waves = np.cos(np.pi / side * np.outer(np.arange(side) + 0.5, np.arange(band)))
    return (waves / np.linalg.norm(waves, axis=0)).astype(np.float32)


def _blur(side: int) -> np.ndarray:
    """The matrix that blurs a line with a Gaussian."""
    gaps = np.subtract.outer(np.arange(side), np.arange(side)) / (_BLUR * side)
    # Cut off the tails, which would hold denormal numbers and make the product slow.
    weights = np.where(np.abs(gaps) < 4, np.exp(-0.5 * gaps**2), 0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def band_noise(
    key: Array, shape: tuple[int, ...], band: int | None, weighting: ArrayLike = 1.0
) -> Array:
    """Noise with random signs on the lowest `band` DCT frequencies along each axis.

    If the band holds every frequency, the signs are put on the pixels directly.
    """
    height, width, channels = shape
    rows, columns = (min(side, band or default_band(side)) for side in (height, width))
    count = channels * rows * columns
    # A drawn word gives 32 signs; drawing is most of what a Gaussian probe costs.
    words = jax.random.bits(key, (-(-count // 32), 1), jnp.uint32)
    bits = (words >> jnp.arange(32, dtype=jnp.uint32) & 1).ravel()[:count]
    noise = 2 * bits.astype(jnp.float32).reshape(channels, rows, columns) - 1
    if channels > 1:
        noise += _BRIGHTNESS * weighting * noise.mean(0)
    if (rows, columns) != (height, width):
        noise = _cosines(height, rows) @ noise @ _cosines(width, columns).T
    return noise.transpose(1, 2, 0)


def probe_direction(
    key: Array, image: Array, point: Array, band: int | None, weighting: ArrayLike = 1.0
) -> Array:
    """A random unit vector, stronger near the centre and where `point` differs from `image`.

    `weighting` scales those two weights and that of brightness, from 1 for all to 0 for none.
    """
    height, width, _ = image.shape
    rows, columns = (
        np.exp(-_CENTRE / 2 * np.linspace(-1, 1, side, dtype=np.float32) ** 2)
        for side in (height, width)
    )
    energy = _blur(height) @ ((point - image) ** 2).sum(-1) @ _blur(width).T
    energy = _FLOOR + energy / jnp.maximum(energy.mean(), TINY)
    weight = (jnp.sqrt(jnp.sqrt(energy)) * rows[:, None] * columns)[..., None]
    weight = 1 + weighting * (weight - 1)
    weight = jnp.where((point <= 0) | (point >= 1), _AT_A_BOUND * weight, weight)
    return unit(weight * band_noise(key, image.shape, band, weighting))
