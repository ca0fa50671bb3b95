"""A detector that learns to tell normal from adversarial images by some features of them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxdef.core.defense import Detector
from jaxdef.core.pytree import static
from jaxdef.engine.predict import map_images
from jaxdef.models.layers import Variables, initialise
from jaxdef.models.mlp import MLP
from jaxdef.training.loop import Learner, fit
from jaxdef.training.recipe import Recipe

Features = Callable[[Array, Array], Array]


class LearnedDetector(Detector, saved_as="learned-detector"):
    """The log-odds, by an MLP on standardised features, that an image is adversarial."""

    features: Features
    mean: np.ndarray
    deviation: np.ndarray
    params: Variables

    def __call__(self, key: Array, images: Array) -> Array:
        standardised = (self.features(key, images) - self.mean) / self.deviation
        return MLP().apply({"params": self.params}, standardised)  # type: ignore[return-value]


class _Separating(Learner):
    width: int = static()

    def init(self, seed: int) -> Variables:
        return initialise(MLP(), seed, jnp.zeros((1, self.width)))

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Variables]:
        logits = MLP().apply({"params": variables["params"]}, inputs)
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean(), {}

    def finish(self, variables: Variables) -> Variables:
        return variables["params"]


def fit_detector(
    features: Features, normal: np.ndarray, adversarial: np.ndarray, recipe: Recipe, seed: int = 0
) -> LearnedDetector:
    key = jax.random.key(seed)
    inputs = np.concatenate([map_images(features, x, key) for x in (normal, adversarial)])
    labels = np.repeat(np.array([0, 1], np.float32), [len(normal), len(adversarial)])
    mean, deviation = inputs.mean(0), inputs.std(0) + np.float32(1e-3)
    params = fit(_Separating(inputs.shape[1]), (inputs - mean) / deviation, labels, recipe, seed)
    return LearnedDetector(features, mean, deviation, params)
