"""Measures the *views* that a module gives its inner network: the image with its pixels moved.

A flip, a crop, a change of size and a shuffle under a secret key are all views. Each value of a
view is a weighted sum of a few neighbouring values of the image. The module is shown patterns that
spell out each value's position, so it does not matter in which library the pixels are moved.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.adapters.pytorch.mending.fitting import explained_share
from jaxdef.core.pytree import Pytree

# The patterns' two levels. They leave room for a step that adds to the image and then clips it.
_LOW, _HIGH = 0.25, 0.75
# The side of the neighbourhood that a value may be mixed from, which suits bilinear resizing.
_SIDE = 3
# A weight below this share of a value's largest is taken for noise, as from rounding.
_LEAST_WEIGHT = 0.02
# A view must explain this share of the variance of the network's input, on real images.
_LEAST_EXPLAINED = 0.7
# Two views are the same if this share of their values come from the same place.
_SAME_SOURCES = 0.9


class Views(Pytree):
    """Makes several views of each image, and gives them as consecutive rows of one batch."""

    sources: Array | np.ndarray
    """(terms, views, height, width, channels): places in the flattened image."""
    weights: Array | np.ndarray
    """Of the same shape."""
    bias: Array | np.ndarray
    """(views, height, width, channels)"""

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.bias.shape[1:]

    def __call__(self, images: Array) -> Array:
        terms = images.reshape(len(images), -1)[:, self.sources] * self.weights
        return (terms.sum(1) + self.bias).reshape(-1, *self.output_shape)

    def drawn(self, key: Array, count: int) -> Self:
        """This many of the views, chosen at random."""
        chosen = jax.random.randint(key, (count,), 0, len(self.bias))
        return jax.tree.map(lambda x: jnp.take(x, chosen, -4), self)

    def moves_pixels(self, image_shape: tuple[int, ...]) -> bool:
        """Whether any view differs from the image in more than its values."""
        if self.output_shape != image_shape:
            return True
        in_place = self.sources[0] == np.arange(np.prod(image_shape)).reshape(image_shape)
        return bool(in_place.mean((1, 2, 3)).min() < _SAME_SOURCES)


def _gray_code(length: int) -> np.ndarray:
    """(bits, length). Neighbours differ in one bit, so a mix of two reads as one of them."""
    numbers = np.arange(length)
    return (numbers ^ numbers >> 1) >> np.arange((length - 1).bit_length())[:, None] & 1


def _from_gray_code(bits: np.ndarray) -> np.ndarray:
    number = np.zeros(bits.shape[1:], int)
    for bit in bits[::-1]:
        number = 2 * number + (bit ^ number & 1)
    return number


def _patterns(shape: tuple[int, ...]) -> list[np.ndarray]:
    """Stacks of 0s and 1s: both plain images, each axis's code, and each class of neighbours."""
    places = np.indices(shape)
    plain = np.stack([np.zeros(shape), np.ones(shape)])
    codes = [_gray_code(length)[:, place] for length, place in zip(shape, places, strict=True)]
    classes = _SIDE * (places[0] % _SIDE) + places[1] % _SIDE
    return [plain, *codes, classes == np.arange(_SIDE**2).reshape(-1, 1, 1, 1)]


class _View(NamedTuple):
    """The fields of `Views` for one view, with each value's heaviest term first."""

    sources: np.ndarray
    weights: np.ndarray
    bias: np.ndarray

    @classmethod
    def read(cls, answers: list[np.ndarray], shape: tuple[int, ...]) -> Self:
        """From what the network was given for each stack of `_patterns(shape)`."""
        (low, high), *codes, by_class = answers
        row, column, channel = (
            np.minimum(_from_gray_code(abs(code - high) < abs(code - low)), length - 1)
            for code, length in zip(codes, shape, strict=True)
        )
        offsets = np.indices((_SIDE, _SIDE)).reshape(2, -1, 1, 1, 1) - _SIDE // 2
        rows, columns = row + offsets[0], column + offsets[1]
        raised = np.take_along_axis(by_class, _SIDE * (rows % _SIDE) + columns % _SIDE, 0)
        inside = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
        weights = inside * (raised - low) / (_HIGH - _LOW)
        weights *= abs(weights) >= _LEAST_WEIGHT * abs(weights).max(0)
        sources = np.ravel_multi_index((rows, columns, channel), shape, mode="clip")
        order = np.argsort(-abs(weights), 0, kind="stable")
        sources, weights = (np.take_along_axis(x, order, 0) for x in (sources, weights))
        return cls(sources.astype(np.int32), weights, low - _LOW * weights.sum(0))

    def of(self, images: np.ndarray) -> np.ndarray:
        return (images.reshape(len(images), -1)[:, self.sources] * self.weights).sum(1) + self.bias


def _joined(views: list[_View]) -> Views:
    sources, weights, bias = (np.stack(x, -4) for x in zip(*views, strict=True))
    terms = max(int((weights != 0).sum(0).max()), 1)
    return Views(sources[:terms], weights[:terms], bias)


def measure_views(
    draws: Sequence[Callable[[np.ndarray], np.ndarray]], images: np.ndarray
) -> Views | None:
    """The distinct views among a network's inputs, or None if none of them is a view.

    Args:
        draws: each runs the module on about 25 images, under the same random draws for all, and
            gives the network's inputs as (images, copies, height, width, channels).
        images: a few real ones, on which the views are checked.
    """
    shape = images.shape[1:]
    shown = [_LOW + (_HIGH - _LOW) * x.astype(np.float32) for x in _patterns(shape)]
    batch = np.concatenate([*shown, images])
    views: list[_View] = []
    for copy in (x for inputs_for in draws for x in np.moveaxis(inputs_for(batch), 1, 0)):
        *answers, given = np.split(np.nan_to_num(copy), np.cumsum([len(x) for x in shown]))
        view = _View.read(answers, shape)
        is_new = all((view.sources[0] == x.sources[0]).mean() < _SAME_SOURCES for x in views)
        if is_new and explained_share(view.of(images), given) >= _LEAST_EXPLAINED:
            views.append(view)
    return _joined(views) if views else None
