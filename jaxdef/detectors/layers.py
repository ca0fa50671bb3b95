"""The activations that detectors look at."""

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
    why_closed,
)
from jaxdef.models.layers import Activations


def _warn_of_scores(cause: object) -> None:
    note = f"The detector sees only the model's scores, and so is weaker than it could be: {cause}."
    warnings.warn(note, EvaluationWarning, stacklevel=5)


def checked_extractor(model: Any) -> Pytree:
    """Warns at once of a model that will show only its scores."""
    if cause := why_closed(extractor := as_extractor(model)):
        _warn_of_scores(cause)
    return extractor


def at_every_layer(model: Any, image_shape: tuple[int, ...]) -> Pytree:
    """A classifier's every convolution and linear layer. Any other extractor stays as it is."""
    if not isinstance(extractor := as_extractor(model), Defense):
        return extractor
    try:
        layers = Layers(extractor, EVERY_LAYER)
        jax.eval_shape(layers.activations, jax.ShapeDtypeStruct((1, *image_shape), jnp.float32))
    except NoLayersError:
        return extractor
    return layers


def model_of(extractor: Any) -> Any:
    return extractor.model if isinstance(extractor, Layers) else extractor


def _read(extractor: Any, key: Array, images: Array) -> tuple[Activations, Array | None]:
    if isinstance(extractor, Layers):
        return extractor._with_scores(images)
    if not why_closed(extractor):
        try:
            return Layers(extractor)._with_scores(images)
        except NoLayersError as cause:
            _warn_of_scores(cause)
    return {"scores": (scores := extractor(key, images).scores)}, scores


def layers_and_scores(extractor: Any, key: Array, images: Array) -> tuple[Activations, Any]:
    """The layers run from the input side to the last hidden one, or are the scores alone."""
    layers, scores = shared(_read, extractor, key, images)
    if scores is None and isinstance(model := model_of(extractor), Defense):
        scores = model(key, images).scores
    return layers, scores


def pool(activation: Array) -> Array:
    """The mean over positions, for each channel."""
    return jnp.reshape(activation, (len(activation), -1, activation.shape[-1])).mean(1)


def pooled_layers(extractor: Any, key: Array, images: Array) -> Activations:
    return {name: pool(x) for name, x in layers_and_scores(extractor, key, images)[0].items()}


def squared_distances(points: Array, others: ArrayLike) -> Array:
    """(points, others). Centring first keeps float32 from cancelling away small distances."""
    centre = jnp.mean(others, 0)
    points, others = points - centre, others - centre
    squares = (points**2).sum(-1)[:, None] - 2 * points @ others.T + (others**2).sum(-1)
    return jnp.maximum(squares, 0)
