"""BaRT's denoising group: non-local means (Buades et al., 2005)."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdef.defenses.bart.dice import Dice
from jaxdef.defenses.bart.planes import FLAT, pad, per_channel, slide
from jaxdef.defenses.bart.wavelet import estimate_noise

# The patch's size and the distance are traced, so the arrays are shaped for the largest of each.
MAX_HALF_PATCH, MAX_DISTANCE = 3, 11
# A patch whose scaled distance exceeds this gets no weight, as in scikit-image.
CUTOFF = 5


def nonlocal_means(
    image: Array, strength: Array, patch: Array, distance: Array, shared: Array
) -> Array:
    """Average each pixel with those within `distance`, weighted by how alike their patches are.

    `patch` is a patch's side, and a greater `strength` (scikit-image's `h`) lets less similar
    patches count. If `shared`, patches are compared over all channels at once. The weights use an
    exact exponential, where scikit-image has a fast approximation.
    """
    half = patch // 2
    padded = pad(image, MAX_HALF_PATCH + MAX_DISTANCE, "reflect")
    # Axes are (channel, row, sideways shift, column), so each patch sum is one matrix product.
    own = padded[:, MAX_DISTANCE:-MAX_DISTANCE, None, MAX_DISTANCE:-MAX_DISTANCE]
    shifts = jnp.moveaxis(slide(padded, MAX_DISTANCE, -1), 0, 2)
    near = jnp.abs(jnp.arange(-MAX_DISTANCE, MAX_DISTANCE + 1))[:, None] <= distance
    scale = per_channel(1 / (jnp.maximum(strength, FLAT) * (2 * half + 1)) ** 2)[..., None]
    inner = slice(MAX_HALF_PATCH, -MAX_HALF_PATCH)

    def box(size: int) -> Array:
        """The matrix that sums over a patch along one padded axis."""
        # scikit-image's fast mode, which BaRT uses, omits a patch's first row and column.
        offset = jnp.arange(-MAX_HALF_PATCH, size + MAX_HALF_PATCH) - jnp.arange(size)[:, None]
        return ((-half < offset) & (offset <= half)).astype(image.dtype)

    channels, height, width = image.shape
    rows, columns = jnp.tile(box(height), (channels, 1, 1)), box(width).T

    def add_row(down: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        """Add the weighted pixels, and their weights, for all shifts that go `down` rows."""
        others = lax.dynamic_slice_in_dim(shifts, MAX_DISTANCE + down, own.shape[1], axis=1)
        distances = jnp.einsum("cyr,crsx->cysx", rows, (others - own) ** 2) @ columns
        if channels > 1:
            distances = jnp.where(shared, sum(distances) / channels, distances)
        weights = jnp.where(near & (scale * distances <= CUTOFF), jnp.exp(-scale * distances), 0)
        return sums[0] + weights * others[:, inner, :, inner], sums[1] + weights

    zeros = jnp.zeros((channels, height, len(near), width), image.dtype)
    sums, weights = lax.fori_loop(-distance, distance + 1, add_row, (zeros, zeros))
    return sums.sum(2) / weights.sum(2)


def random_nonlocal_means(dice: Dice, image: Array) -> Array:
    shared, noise = dice.coin(), estimate_noise(image)
    each = dice.uniform(0.6, 1.15, (len(image),))
    strength = jnp.where(shared, each[0] * noise.mean(), each * noise)
    patch, distance = dice.integer(5, 2 * MAX_HALF_PATCH + 1), dice.integer(6, MAX_DISTANCE)
    return nonlocal_means(image, strength, patch, distance, shared)
