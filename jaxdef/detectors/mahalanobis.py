"""The Mahalanobis detector (Lee et al., 2018)."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images, check_labels
from jaxdef.core.pytree import static
from jaxdef.detectors.bank import reference_features
from jaxdef.detectors.control import Activations
from jaxdef.detectors.layers import squared_distances
from jaxdef.detectors.method import Choice, Groups, Method

# Lee et al.'s grid over the channels' deviation of 0.2, as Gao et al.'s code applies it to pixels.
INPUT_STEPS = (0.0, 0.0025, 0.005, 0.007, 0.01, 0.025, 0.05)


def _gaussians(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A matrix that whitens the classes' shared covariance, and their whitened means."""
    classes, members = np.unique(labels, return_inverse=True)
    features = features.astype(np.float64)
    means = np.stack([features[labels == label].mean(0) for label in classes])
    residuals = features - means[members]
    variances, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    # Dead units make the covariance singular; this is its pseudo-inverse.
    live = variances > 1e-8 * variances.max()
    whitening = axes[:, live] / np.sqrt(variances[live])
    return whitening.astype(np.float32), (means @ whitening).astype(np.float32)


def _distinct(pooled: dict[str, np.ndarray]) -> list[str]:
    """The names of the layers, less any that repeats an earlier one.

    A network that ends in a mean over positions would otherwise show its last stage twice.
    """
    kept: list[str] = []
    for name, x in pooled.items():
        alike = (pooled[other] for other in kept if pooled[other].shape == x.shape)
        if not any(np.allclose(x, y, atol=1e-5 * np.abs(x).max()) for y in alike):
            kept.append(name)
    return kept


class Mahalanobis(Method, saved_as="mahalanobis"):
    """The distance to the nearest class's Gaussian, at each pooled layer.

    M = max_c −½(f − μ_c)ᵀΣ⁻¹(f − μ_c) is taken at x + ε·sign ∇M(x). Build it with `Mahalanobis.of`.
    `fit` chooses ε, which is in pixels. The default steps are those of Gao et al.'s code, and five
    times Lee et al.'s. Unlike the authors' code, the logistic head has a fixed, weak penalty, not a
    cross-validated one.

    Example:
        >>> method = jaxdef.detectors.Mahalanobis.of(model, train.pixels, train.labels, eps=0)
        >>> list(jax.jit(method)(jax.random.key(0), images))
        ['step=0']

    Reference:
        Lee, Lee, Lee and Shin, "A Simple Unified Framework for Detecting Out-of-Distribution
        Samples and Adversarial Attacks", 2018.
    """

    head = "logistic"

    _layers: Activations
    _gaussians: dict[str, tuple[np.ndarray, np.ndarray]]
    _steps: tuple[float, ...] = static()

    @classmethod
    def of(
        cls,
        model: Any,
        images: ArrayLike,
        labels: ArrayLike,
        *,
        eps: float | Sequence[float] = INPUT_STEPS,
    ) -> Self:
        """Fit a mean for each class, and one shared covariance, at each layer.

        Args:
            model: The classifier, or `Layers` of it.
            images: Clean training images.
            labels: Their classes.
            eps: The input steps ε that `fit` chooses among.

        Returns:
            The method, for `fit`.
        """
        layers, images = Activations(model), check_images(images)
        labels = check_labels(labels, len(images), int(np.max(labels)) + 1)
        steps = tuple(np.atleast_1d(eps).tolist())
        if min(steps, default=-1) < 0:
            raise InputError(f"eps is {eps}; pass one or more steps of at least 0")
        pooled = reference_features(layers, images)
        return cls(layers, {x: _gaussians(pooled[x], labels) for x in _distinct(pooled)}, steps)

    def _over_steps(self, layer: str, key: Array, images: Array) -> list[Array]:
        """One layer's confidence M, after each size of step up its gradient."""
        whitening, means = self._gaussians[layer]

        def confidence(x: Array) -> Array:
            return -squared_distances(self._layers(key, x)[layer] @ whitening, means).min(-1) / 2

        ascent = jnp.sign(jax.grad(lambda x: confidence(x).sum())(images))
        return [confidence(images + step * ascent if step else images) for step in self._steps]

    def __call__(self, key: Array, images: Array) -> Groups:
        layers = [self._over_steps(name, key, images) for name in sorted(self._gaussians)]
        columns = zip(self._steps, zip(*layers, strict=True), strict=True)
        return {f"step={step:g}": jnp.stack(values, -1) for step, values in columns}

    def choices(self, names: Choice) -> list[Choice]:
        return [(name,) for name in names]
