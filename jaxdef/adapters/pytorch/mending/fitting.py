"""Fits a differentiable map from an image to what an inner network was given in its place.

Throughout, `images` are what the module received, and `given` is what its inner network received
for each of them. Both are NHWC.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.stride_tricks import sliding_window_view

from jaxdef.core.pytree import Pytree, static

# The side of the fitted convolution's kernel, and the most pixels that it is fitted on.
_SIDE, _MOST_PIXELS = 5, 20_000
# Below this share of explained variance, a line's slope says little about the true scale.
_RELIABLE = 0.9
# Spreads are then compared at this size. The input counts as not normalised if its mean is within
# `_SAME_MEAN` of the image's, and its spread is less than `_SAME_SCALE` times the image's.
_COARSE_SIDE, _SAME_MEAN, _SAME_SCALE = 8, 0.15, 1.5
# Channels resemble one another, so another order must cut the misfit to this share.
_CLEARLY_LESS = 0.7


def _interpolation(old: int, new: int) -> np.ndarray:
    """The (new, old) matrix that resizes one axis linearly."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    weights = np.maximum(1 - np.abs(centres[:, None] - np.arange(old)) / max(old / new, 1), 0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def resized(images: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Images of shape (..., height, width, channels) at another height and width."""
    rows, columns = map(_interpolation, images.shape[-3:-1], size)
    return np.einsum("ih,...hwc,jw->...ijc", rows, images, columns, optimize=True)


class InputMap(Pytree):
    """Resizes images, and applies one convolution. With a 1×1 kernel that is an affine map."""

    size: tuple[int, ...] = static()
    kernel: Array | np.ndarray
    """(side, side, the image's channels, the network's channels)"""
    bias: Array | np.ndarray

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.size, len(self.bias)

    def __call__(self, images: Array) -> Array:
        if images.shape[1:3] != self.size:
            images = jax.image.resize(images, (len(images), *self.size, images.shape[3]), "linear")
        if len(self.kernel) == 1:
            return (images[..., None] * self.kernel[0, 0]).sum(-2) + self.bias
        reach = len(self.kernel) // 2
        padded = jnp.pad(images, ((0, 0), (reach, reach), (reach, reach), (0, 0)), "edge")
        layout = "NHWC", "HWIO", "NHWC"
        kernel = jnp.asarray(self.kernel, padded.dtype)
        return self.bias + jax.lax.conv_general_dilated(
            padded, kernel, (1, 1), "VALID", dimension_numbers=layout
        )


class Fit(NamedTuple):
    map: InputMap
    explained: float
    """The share of the given inputs' variance that a map of this kind accounts for."""
    is_identity: bool = False
    """Whether it leaves the pixels' values as they are."""


def explained_share(predicted: np.ndarray, given: np.ndarray) -> float:
    """The share of the variance of `given` that `predicted` accounts for."""
    return float(1 - np.square(predicted - given).mean() / (given.var(0).mean() + 1e-12))


def _source_channels(strengths: np.ndarray) -> np.ndarray:
    """For each given channel, the image's channel that it comes from, by squared correlation."""
    if len(strengths) != strengths.shape[1]:
        return strengths.argmax(0)
    channels = np.arange(len(strengths))
    kept, swapped = (1 - strengths[order, channels].mean() for order in (channels, channels[::-1]))
    return channels[::-1] if swapped < _CLEARLY_LESS * kept else channels


def _coarse_spread(images: np.ndarray) -> np.ndarray:
    """Each channel's standard deviation, after averaging away any noise in single pixels."""
    return resized(images, (_COARSE_SIDE, _COARSE_SIDE)).std((0, 1, 2)) + 1e-6


def fit_affine(images: np.ndarray, given: np.ndarray) -> Fit:
    """A scale and a shift for each given channel, from the image's channel that is most like it."""
    size = given.shape[1:3]
    x, y = resized(images, size).reshape(-1, images.shape[3]), given.reshape(-1, given.shape[3])
    covariance = (x - x.mean(0)).T @ (y - y.mean(0)) / len(x)
    strengths = np.square(covariance) / (np.outer(x.var(0), y.var(0)) + 1e-20)
    sources, channels = _source_channels(strengths), np.arange(y.shape[1])
    explained, x = float(strengths[sources, channels].mean()), x[:, sources]

    if explained >= _RELIABLE:
        scales = covariance[sources, channels] / (x.var(0) + 1e-12)
        is_identity = 1 - explained_share(x, y) < 2 * (1 - explained) + 1e-6
    else:  # The pixels were moved or drowned in noise, so compare only their means and spreads.
        scales = _coarse_spread(given) / _coarse_spread(images)[sources]
        has_same_mean = np.abs(y.mean(0) - x.mean(0)).max() < _SAME_MEAN
        is_identity = bool(has_same_mean and scales.max() < _SAME_SCALE)
    kernel = np.zeros_like(covariance)
    kernel[sources, channels] = 1 if is_identity else scales
    bias = np.zeros_like(scales) if is_identity else y.mean(0) - scales * x.mean(0)
    return Fit(InputMap(size, kernel[None, None], bias), explained, is_identity)


def fit_convolution(images: np.ndarray, given: np.ndarray) -> Fit:
    """One convolution, by ridge regression. It can follow a blur, a shift or a mix of channels."""
    size, reach = given.shape[1:3], _SIDE // 2
    padding = (0, 0), (reach, reach), (reach, reach), (0, 0)
    windows = sliding_window_view(
        np.pad(resized(images, size), padding, "edge"), (_SIDE,) * 2, (1, 2)
    )
    stride = max(round((given[..., 0].size / _MOST_PIXELS) ** 0.5), 1)
    x = np.moveaxis(windows[:, ::stride, ::stride], 3, -1).reshape(-1, _SIDE**2 * images.shape[3])
    y = given[:, ::stride, ::stride].reshape(len(x), -1)
    centred = (x - x.mean(0)).astype(np.float64)
    gram = centred.T @ centred
    ridge = (1e-4 * gram.diagonal().mean() + 1e-12) * np.eye(len(gram))
    weights = np.linalg.solve(gram + ridge, centred.T @ y).astype(np.float32)
    bias = y.mean(0) - x.mean(0) @ weights
    kernel = weights.reshape(_SIDE, _SIDE, images.shape[3], -1)
    return Fit(InputMap(size, kernel, bias), explained_share(x @ weights + bias, y))
