"""Local intrinsic dimensionality (Ma et al., 2018)."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images
from jaxdef.core.pytree import static
from jaxdef.detectors.bank import reference_features
from jaxdef.detectors.control import Activations
from jaxdef.detectors.layers import at_every_layer, squared_distances
from jaxdef.detectors.method import Choice, Groups, Method


class LID(Method, saved_as="lid"):
    """Local intrinsic dimensionality: −k / Σᵢ log(rᵢ/rₖ) over the k nearest reference images.

    It is taken at every convolution and linear layer, averaged over positions. Build it with
    `LID.of`. The paper's reference is a minibatch that holds the query's own clean source, which a
    deployed detector never has; this one is a fixed set of other images. The logistic head has a
    fixed penalty, not a cross-validated one.

    Example:
        >>> method = jaxdef.detectors.LID.of(model, train.pixels[:100], neighbours=(10, 20))
        >>> sorted(jax.jit(method)(jax.random.key(0), images))
        ['k=10', 'k=20']

    Reference:
        Ma et al., "Characterizing Adversarial Subspaces Using Local Intrinsic Dimensionality",
        2018.
    """

    head = "logistic"

    _layers: Activations
    _reference: dict[str, np.ndarray]
    _neighbours: tuple[int, ...] = static()

    @classmethod
    def of(
        cls,
        model: Any,
        clean_images: ArrayLike,
        *,
        neighbours: int | Sequence[int] = range(10, 91, 10),
    ) -> Self:
        """Record the reference images' activations.

        Args:
            model: The classifier, or `Layers` of it.
            clean_images: The reference. They must not be among those that are fitted or scored.
            neighbours: The values of k that `fit` chooses among.

        Returns:
            The method, for `fit`.
        """
        images = check_images(clean_images)
        layers = Activations(at_every_layer(model, images.shape[1:]))
        neighbours = tuple(np.atleast_1d(neighbours).tolist())
        if not 2 <= min(neighbours, default=0) <= max(neighbours) <= len(images):
            raise InputError(
                f"LID's neighbours are {neighbours} and it has {len(images)} reference images; "
                "each k must be from 2 to their number"
            )
        return cls(layers, reference_features(layers, images), neighbours)

    def __call__(self, key: Array, images: Array) -> Groups:
        pooled, most = self._layers(key, images), max(self._neighbours)
        squares = jnp.stack(
            [squared_distances(pooled[x], self._reference[x]) for x in sorted(pooled)], 1
        )
        # The log of the distance to each of the nearest neighbours, nearest first.
        logs = jnp.log(jnp.maximum(-jax.lax.top_k(-squares, most)[0], 1e-12)) / 2
        return {
            f"k={k}": 1 / jnp.maximum(logs[..., k - 1] - logs[..., :k].mean(-1), 1e-4)
            for k in self._neighbours
        }

    def choices(self, names: Choice) -> list[Choice]:
        return [(name,) for name in names]
