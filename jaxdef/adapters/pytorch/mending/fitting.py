"""Fits a differentiable map from an image to what an inner network was given in its place."""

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


def _explained(predicted: np.ndarray, given: np.ndarray) -> float:
    return float(1 - np.square(predicted - given).mean() / (given.var(0).mean() + 1e-12))


def fit_affine(images: np.ndarray, given: np.ndarray) -> Fit:
    """A scale and a shift for each given channel, from the image's channel that is most like it."""
    size = given.shape[1:3]
    x, y = resized(images, size).reshape(-1, images.shape[3]), given.reshape(-1, given.shape[3])
    covariance = (x - x.mean(0)).T @ (y - y.mean(0)) / len(x)
    ratios = (y.std(0) + 1e-6) / (x.std(0)[:, None] + 1e-6)
    slopes = covariance / (x.var(0)[:, None] + 1e-12)
    strengths, channels = np.square(slopes / ratios), np.arange(y.shape[1])
    sources = strengths.argmax(0)
    if (
        x.shape == y.shape
    ):  # Channels resemble one another, so another order must be clearly better.
        orders = [channels, channels[::-1]]
        misfits = [1 - strengths[order, channels].mean() for order in orders]
        sources = orders[1] if misfits[1] < 0.7 * misfits[0] else orders[0]
    explained = float(strengths[sources, channels].mean())

    # If it was flipped, shifted or drowned in noise, the pixels' range says more than a line does.
    in_range = np.abs(y.mean(0) - x.mean(0)[sources]).max() < 0.15 and y.std() < 2 * x.std() + 0.2
    is_identity = in_range and (
        explained < _RELIABLE or 1 - _explained(x[:, sources], y) < 2 * (1 - explained) + 1e-6
    )
    scales = (slopes if explained > 0.3 else ratios)[sources, channels]
    kernel, bias = np.zeros_like(covariance), y.mean(0) - scales * x.mean(0)[sources]
    kernel[sources, channels] = 1 if is_identity else scales
    return Fit(InputMap(size, kernel[None, None], bias * (not is_identity)), explained, is_identity)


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
    return Fit(InputMap(size, kernel, bias), _explained(x @ weights + bias, y))
