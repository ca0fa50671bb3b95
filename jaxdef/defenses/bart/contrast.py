"""BaRT's contrast group: equalising and stretching the levels of the whole image."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.defenses.bart.dice import Dice
from jaxdef.defenses.bart.planes import FLAT, per_channel, quantile, rescale, sort_nonnegative

MAX_BINS = 256


def equalise(image: Array, bins: Array) -> Array:
    """Map each channel through its cumulative histogram, interpolated between bin centres.

    A channel with no range is left unchanged.
    """

    def one(plane: Array) -> Array:
        low, high = plane.min(), plane.max()
        position = rescale(plane, low, high) * bins
        # Quantised pixels often lie on a bin's edge. Add a little, so that they always fall above.
        index = jnp.minimum((position + 1e-4).astype(jnp.int32), bins - 1)
        share = jnp.zeros(MAX_BINS, plane.dtype).at[index].add(1).cumsum() / plane.size
        centred = jnp.clip(position - 0.5, 0, bins - 1)
        below = jnp.minimum(centred.astype(jnp.int32), bins - 2)
        result = share[below] + (centred - below) * (share[below + 1] - share[below])
        return jnp.where(high - low > FLAT, result, plane)

    return jax.vmap(one)(image)


def stretch(image: Array, low: Array, high: Array, shared: Array) -> Array:
    """Stretch each channel so that its quantiles `low` and `high` become 0 and 1.

    If `shared`, the first channel's pair is taken of the whole image. A channel with no range is
    left unchanged.
    """

    def limits(values: Array, low: Array, high: Array) -> Array:
        ordered = sort_nonnegative(values.ravel())
        return jnp.stack([quantile(ordered, low), quantile(ordered, high)])

    ends = jax.vmap(limits)(image, low, high)
    if len(image) > 1:
        ends = jnp.where(shared, limits(image, low[0], high[0]), ends)
    return rescale(image, per_channel(ends[:, 0]), per_channel(ends[:, 1]))


def random_equalise(dice: Dice, image: Array) -> Array:
    return equalise(image, dice.integer(40, MAX_BINS))


def random_stretch(dice: Dice, image: Array) -> Array:
    each = (len(image),)
    low, high = dice.uniform(0.01, 0.04, each), dice.uniform(0.96, 0.99, each)
    return stretch(image, low, high, dice.coin())
