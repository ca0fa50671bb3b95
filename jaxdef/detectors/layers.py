"""Reading an extractor's activations for a method, with its scores as the fallback.

An *extractor* is the model whose layers a method looks at: any classifier, `Layers` of one, or a
pytree with a method `activations(images)`.
"""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdef.core.defense import Defense
from jaxdef.core.errors import EvaluationWarning
from jaxdef.core.pytree import Pytree
from jaxdef.detectors.bank import shared
from jaxdef.detectors.hidden.extractor import (
    EVERY_LAYER,
    Layers,
    NoLayersError,
    as_extractor,
    why_no_layers,
)
from jaxdef.models.layers import Activations


def _warn_of_scores(cause: object) -> None:
    note = f"The detector sees only the model's scores, and so is weaker than it could be: {cause}."
    warnings.warn(note, EvaluationWarning, stacklevel=5)


def checked_extractor(model: Any) -> Pytree:
    """Make an extractor of a model, warning at once if it will show only its scores."""
    extractor = as_extractor(model)
    if cause := why_no_layers(extractor):
        _warn_of_scores(cause)
    return extractor


def at_every_layer(model: Any, image_shape: tuple[int, ...]) -> Pytree:
    """Select every convolution and linear layer of a classifier. Any other extractor is kept."""
    extractor = as_extractor(model)
    if not isinstance(extractor, Defense):
        return extractor
    try:
        layers = Layers(extractor, EVERY_LAYER)
        jax.eval_shape(layers.activations, jax.ShapeDtypeStruct((1, *image_shape), jnp.float32))
    except NoLayersError:
        return extractor
    return layers


def model_of(extractor: Any) -> Any:
    """The model inside `Layers`, or else the extractor itself."""
    return extractor.model if isinstance(extractor, Layers) else extractor


def _read(extractor: Any, key: Array, images: Array) -> tuple[Activations, Array | None]:
    if isinstance(extractor, Layers):
        return extractor._with_scores(images)
    if not why_no_layers(extractor):
        try:
            return Layers(extractor)._with_scores(images)
        except NoLayersError as cause:
            _warn_of_scores(cause)
    scores = extractor(key, images).scores
    return {"scores": scores}, scores


def layers_and_scores(extractor: Any, key: Array, images: Array) -> tuple[Activations, Any]:
    """An extractor's layers from the input side on, and its scores or None if it has none.

    An extractor that shows no layers gives its scores as the only one.
    """
    layers, scores = shared(_read, extractor, key, images)
    model = model_of(extractor)
    if scores is None and isinstance(model, Defense):
        scores = model(key, images).scores
    return layers, scores


def pool(activation: Array) -> Array:
    """The mean over positions, for each channel."""
    return jnp.reshape(activation, (len(activation), -1, activation.shape[-1])).mean(1)


def pooled_layers(extractor: Any, key: Array, images: Array) -> Activations:
    """Each of an extractor's layers, averaged over positions."""
    return {name: pool(x) for name, x in layers_and_scores(extractor, key, images)[0].items()}


def squared_distances(points: Array, others: ArrayLike) -> Array:
    """The squared distance from each of `points` to each of `others`.

    Both are centred first, or float32 would lose small distances to cancellation.
    """
    centre = jnp.mean(others, 0)
    points, others = points - centre, others - centre
    squares = (points**2).sum(-1)[:, None] - 2 * points @ others.T + (others**2).sum(-1)
    return jnp.maximum(squares, 0)
