"""Kernel density and Bayesian uncertainty (Feinman et al., 2017)."""

from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters import as_defense
from jaxdef.adapters.access import count_classes
from jaxdef.adapters.refresh import refresh_model
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images, check_labels
from jaxdef.detectors.bank import reference_features
from jaxdef.detectors.control import Activations
from jaxdef.detectors.hidden.extractor import Layers, NoLayersError
from jaxdef.detectors.layers import model_of, squared_distances
from jaxdef.detectors.method import Choice, Chosen, Groups, Method
from jaxdef.models.network import Network

# The dropout masks that the uncertainty is measured over.
_PASSES = 50
# Shares of the features' spread. The paper's absolute bandwidths suit only its own networks.
_BANDWIDTHS = (0.03, 0.1, 0.3, 1.0)


def _layers_with_head(model: Any, image_shape: tuple[int, ...]) -> Layers:
    """A user's model as `Layers`, refused unless it ends in a hidden layer and a linear one."""
    try:
        layers = Layers(model)
        example = jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
        jax.eval_shape(lambda x: layers._through_head(x, jnp.ones((1, 1, 1))), example)
    except NoLayersError as cause:
        raise InputError(f"KD+BU needs the last hidden layer, but {cause}") from None
    return layers


class KDBU(Method, saved_as="kd-bu"):
    """Kernel density and Bayesian uncertainty, at the last hidden layer.

    The features are its log density in the predicted class, and the output's variance under
    dropout. Build it with `KDBU.of`. The paper repeats the dropout that its networks trained with.
    Most have none, so here half of the last hidden layer is dropped. Bandwidths are shares of the
    features' spread, where the paper's are absolute; `fit` chooses among four.

    Example:
        >>> method = jaxdef.detectors.KDBU.of(model, train.pixels, train.labels)
        >>> jax.jit(method)(jax.random.key(0), images)["bandwidth=0.1"].shape
        (16, 2)

    Reference:
        Feinman, Curtin, Shintre and Gardner, "Detecting Adversarial Samples from Artifacts", 2017.
    """

    head = "logistic"

    _network: Network | Layers
    _reference: np.ndarray
    _labels: np.ndarray

    @classmethod
    def of(cls, network: Any, images: ArrayLike, labels: ArrayLike) -> Self:
        """Record the training images' features, which define the density.

        Args:
            network: The classifier. Its last hidden layer must be visible, unlike a `BlackBox`'s.
            images: Clean training images, which must cover every class.
            labels: Their classes.

        Returns:
            The method, for `fit`.
        """
        network, images = as_defense(model_of(network)), check_images(images)
        refresh_model(network, images.shape[1:], gradient=False)
        classes = count_classes(network, images.shape[1:])
        if not isinstance(network, Network):
            network = _layers_with_head(network, images.shape[1:])
        labels = check_labels(labels, len(images), classes)
        if missing := set(range(classes)) - set(labels.tolist()):
            raise InputError(f"KD+BU has no image of class {min(missing)}; give it more images")
        last_hidden = Chosen(Activations(network), ("features",))
        return cls(network, reference_features(last_hidden, images), labels)

    def __call__(self, key: Array, images: Array) -> Groups:
        seen = self._network.activations(images)
        masks = 2 * jax.random.bernoulli(key, 0.5, (_PASSES, *seen["features"].shape))
        if isinstance(self._network, Layers):
            logits, dropped = self._network._through_head(images, masks)
        else:
            head, logits = self._network.params["head"], seen["logits"]
            dropped = masks * seen["features"] @ head["kernel"] + head["bias"]
        uncertainty = jax.nn.softmax(dropped).var(0).mean(-1)
        squares = squared_distances(seen["features"], self._reference)
        same_class = self._labels == logits.argmax(-1)[:, None]
        chex.assert_equal_shape([squares, same_class])
        variance = jnp.var(self._reference, 0).sum()
        groups = {}
        for share in _BANDWIDTHS:
            total = jax.nn.logsumexp(-squares / (2 * share**2 * variance), -1, where=same_class)
            density = total - jnp.log(same_class.sum(-1))
            groups[f"bandwidth={share:g}"] = jnp.stack([density, uncertainty], -1)
        return groups

    def choices(self, names: Choice) -> list[Choice]:
        return [(name,) for name in names]
