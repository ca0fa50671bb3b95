"""Threats that bound which pixels change, and not by how much: `L0` and `Patch`.

Their radius is a whole number of pixels. It is traced like any other, so no shape depends on it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdef.core.errors import InputError
from jaxdef.core.threats import TINY, Threat, clip_pixels

# A smaller difference is float32 rounding, as between x / 255 and x * (1 / 255).
_ROUNDING = 1e-6
# `ascent` is this long at the steepest value, or no new pixel could displace a changed one.
_LONG_STEP = 100
# Taking this from a float32's bits halves it.
_FIRST_STRIDE = 1 << 23


def changed_pixels(image: Array, point: Array) -> Array:
    """As (height, width), where any channel differs."""
    return ~(jnp.abs(point - image) <= _ROUNDING).all(-1)


def _threshold(values: Array, count: ArrayLike) -> Array:
    """A number that `count` of these values exceed, or fewer if they tie. It is at least 0.

    It searches among the floats' bits, whose order is theirs. XLA's sort is far slower on a CPU.
    The count is mostly small, so the search strides down from the top before it bisects.
    """
    bits = jax.lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32).ravel()
    top = jnp.maximum(bits.max(), 0)

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        """Over `count` values exceed `low`, and no more than that exceed `high`."""
        low, high = bounds
        middle = high - jnp.minimum((high - low) // 2, jnp.maximum(top - high, _FIRST_STRIDE))
        above = (bits > middle).sum()
        return jnp.where(above >= count, middle, low), jnp.where(above > count, high, middle)

    high = jnp.where((bits > 0).sum() <= count, 0, top)
    # Under `shard_map`, this zero varies over devices as the values do.
    start = jnp.where(jnp.less(count, 1), high, 0 * high), high
    _, found = jax.lax.while_loop(lambda bounds: bounds[1] - bounds[0] > 1, narrow, start)
    return jax.lax.bitcast_convert_type(found, jnp.float32)


def largest(values: Array, count: ArrayLike) -> Array:
    """Mark the `count` largest positive values. Any that tie with the next are left out."""
    return values > _threshold(values, count)


def _span(start: ArrayLike, side: ArrayLike, size: int) -> Array:
    return (jnp.arange(size) >= start) & (jnp.arange(size) < jnp.add(start, side))


def square_at(corner: Array, side: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Mark the pixels of the square with this top left corner, as (height, width)."""
    return _span(corner[0], side, shape[0])[:, None] & _span(corner[1], side, shape[1])


def fitting_starts(size: int, side: ArrayLike) -> Array:
    """Along an axis of this size, mark where a square may begin and still lie within the image."""
    return jnp.arange(size) <= jnp.maximum(size - jnp.asarray(side), 0)


def square_sums(values: Array, side: ArrayLike) -> Array:
    """By top left corner, the sum of a square of `values`; 0 where it would leave the image."""

    def spans(size: int) -> Array:
        starts, fits = jnp.arange(size)[:, None], fitting_starts(size, side)[:, None]
        return (_span(starts, side, size) & fits).astype(jnp.float32)

    rows, columns = map(spans, values.shape)
    return rows @ values.astype(jnp.float32) @ columns.T


def place_of_largest(values: Array) -> Array:
    """The row and column of the largest value."""
    row = values.max(1).argmax()  # XLA vectorises `max` on a CPU, but not `argmax`.
    return jnp.stack([row, values[row].argmax()])


def _worth(image: Array, point: Array) -> Array:
    """How much each pixel would cut the squared distance to `point`, if it were free to change."""
    clipped = clip_pixels(point)
    return ((clipped - image) * (2 * point - clipped - image)).sum(-1)


class SparseThreat(Threat):
    """What `L0` and `Patch` share."""

    def __post_init__(self) -> None:
        super().__post_init__()
        radii = self._known_radii()
        if (fractions := radii[radii != np.floor(radii)]).size:
            raise InputError(
                f"{type(self).__name__}'s eps is {fractions[0]:g}; it counts pixels, so pass a "
                "whole number"
            )

    def _check_fits(self, image_shape: tuple[int, ...]) -> None:
        radii, most = self._known_radii(), self._largest_radius(image_shape)
        if (large := radii[(radii > most) & np.isfinite(radii)]).size:
            raise InputError(
                f"{type(self).__name__}'s eps is {large[0]:g}, and the images are {image_shape[0]} "
                f"by {image_shape[1]} pixels; {self._meaning}, so it can be at most {most}"
            )

    def _nearest_radius(self, radius: float, image_shape: tuple[int, ...]) -> float:
        return float(min(max(round(radius), 1), self._largest_radius(image_shape)))

    @property
    def _meaning(self) -> str:
        """What `eps` is, for a message."""
        raise NotImplementedError

    def _largest_radius(self, image_shape: tuple[int, ...]) -> int:
        raise NotImplementedError

    def _best_pixels(self, worth: Array) -> Array:
        """Mark the allowed set of pixels whose `worth`, which is not negative, sums to most."""
        raise NotImplementedError

    def project(self, image: Array, point: Array) -> Array:
        clipped = clip_pixels(point)
        # Sums of worth may round a faint pixel away, so an allowed point is kept as it is.
        kept = self._best_pixels(_worth(image, point)) | self.allows(self.distance(image, clipped))
        return jnp.where(kept[..., None], clipped, image)

    def sample(self, key: Array, image: Array) -> Array:
        place_key, colour_key = jax.random.split(key)
        chosen = self._best_pixels(jax.random.uniform(place_key, image.shape[:2]))
        return jnp.where(chosen[..., None], jax.random.uniform(colour_key, image.shape), image)

    def ascent(self, gradient: Array) -> Array:
        return _LONG_STEP * (gradient / jnp.maximum(jnp.abs(gradient).max(), TINY))


class L0(SparseThreat, saved_as="l0"):
    """At most `eps` pixels change, each by any amount and in all its channels.

    `Auto`, `SparsePGD`, `SparseRS` and `Prune` work in it.

    Args:
        eps: the number of pixels.

    Example:
        >>> grey = jnp.full((4, 4, 3), 0.5)
        >>> point = jaxdef.L0(2).project(grey, grey + 0.25)
        >>> int((point != grey).sum()), float(jaxdef.L0().distance(grey, point))
        (6, 2.0)
    """

    _meaning = "it is the number of pixels that change"

    def _largest_radius(self, image_shape: tuple[int, ...]) -> int:
        return image_shape[0] * image_shape[1]

    def _best_pixels(self, worth: Array) -> Array:
        threshold = _threshold(worth, self.eps)
        above, ties = worth > threshold, worth == threshold
        return above | (ties & (ties.cumsum().reshape(ties.shape) <= self.eps - above.sum()))

    def distance(self, image: Array, point: Array) -> Array:
        return changed_pixels(image, point).sum(dtype=jnp.float32)


class Patch(SparseThreat, saved_as="patch"):
    """The pixels of one square of side `eps` change by any amount. The attacker chooses its place.

    The distance is the side of the smallest square that holds all the changed pixels. `Auto`,
    `PatchPGD`, `PatchRS` and `Prune` work in it. To fix the place, use a `Masked` threat.

    Args:
        eps: the square's side, in pixels.

    Example:
        >>> grey = jnp.full((8, 8, 1), 0.5)
        >>> point = jaxdef.Patch(3).project(grey, grey + 0.25)
        >>> int((point != grey).sum()), float(jaxdef.Patch().distance(grey, point))
        (9, 3.0)
    """

    _meaning = "it is the square's side and not its area"

    def _largest_radius(self, image_shape: tuple[int, ...]) -> int:
        return min(image_shape[:2])

    def _best_pixels(self, worth: Array) -> Array:
        return square_at(place_of_largest(square_sums(worth, self.eps)), self.eps, worth.shape)

    def distance(self, image: Array, point: Array) -> Array:
        def extent(lines: Array) -> Array:
            places = jnp.arange(len(lines))
            first = jnp.where(lines, places, len(lines)).min()
            return jnp.where(lines, places + 1, 0).max() - first

        changed = changed_pixels(image, point)
        side = jnp.maximum(extent(changed.any(1)), extent(changed.any(0)))
        return jnp.maximum(side, 0).astype(jnp.float32)


def is_sparse(threat: Threat) -> bool:
    """Whether it acts as `L0` or `Patch`."""
    return isinstance(threat, SparseThreat) and threat._is_built_in
