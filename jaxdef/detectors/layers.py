"""The activations that detectors look at."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdef.adapters import as_defense
from jaxdef.core.pytree import Pytree
from jaxdef.models.layers import Activations


def as_extractor(model: Any) -> Pytree:
    """A pytree with an `activations(images)` method, or else any model, which shows its scores."""
    return (
        model if isinstance(model, Pytree) and hasattr(model, "activations") else as_defense(model)
    )


def hidden_layers(extractor: Any, key: Array, images: Array) -> Activations:
    """From the input side to the last hidden layer."""
    if not hasattr(extractor, "activations"):
        return {"scores": extractor(key, images).scores}
    return {name: x for name, x in extractor.activations(images).items() if name != "logits"}


def pool(activation: Array) -> Array:
    """The mean over positions, for each channel."""
    return jnp.reshape(activation, (len(activation), -1, activation.shape[-1])).mean(1)


def pooled_layers(extractor: Any, key: Array, images: Array) -> Activations:
    return {name: pool(x) for name, x in hidden_layers(extractor, key, images).items()}


def squared_distances(points: Array, others: ArrayLike) -> Array:
    """(points, others). Centring first keeps float32 from cancelling away small distances."""
    centre = jnp.mean(others, 0)
    points, others = points - centre, others - centre
    squares = (points**2).sum(-1)[:, None] - 2 * points @ others.T + (others**2).sum(-1)
    return jnp.maximum(squares, 0)
