"""MagNet (Meng and Chen, 2017), whose autoencoders and scales come from normal images alone."""

from typing import Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.core.defense import Defense, Transform
from jaxdef.core.images import check_images
from jaxdef.core.pytree import static
from jaxdef.core.threats import clip_pixels
from jaxdef.detectors.method import Groups, Method
from jaxdef.models.denoiser import Denoiser
from jaxdef.models.layers import Variables, initialise
from jaxdef.training.loop import Trainer, fit
from jaxdef.training.recipe import Recipe

# The deviation of the noise that the autoencoders learn to remove.
_NOISE = 0.1
# The softmax temperatures of the paper's two divergence tests.
_TEMPERATURES = (10, 40)


class _Denoising(Transform, saved_as="denoising"):
    """One of MagNet's two autoencoders. The `pooled` one has a bottleneck at half the size."""

    params: Variables
    pooled: bool = static()

    def __call__(self, key: Array, images: Array) -> Array:
        return Denoiser(self.pooled).apply({"params": self.params}, images)  # type: ignore[return-value]


class _DenoiserTrainer(Trainer):
    """Trains an autoencoder to recover images from noisy copies."""

    image_shape: tuple[int, ...] = static()
    pooled: bool = static()

    def init(self, seed: int) -> Variables:
        return initialise(Denoiser(self.pooled), seed, jnp.zeros((1, *self.image_shape)))

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Variables]:
        noisy = clip_pixels(inputs + _NOISE * jax.random.normal(key, inputs.shape))
        return jnp.mean((self.finish(variables)(key, noisy) - inputs) ** 2), {}

    def finish(self, variables: Variables) -> _Denoising:
        return _Denoising(variables["params"], self.pooled)


def jensen_shannon(first: Array, second: Array) -> Array:
    """The Jensen–Shannon divergence between the softmaxes of two sets of logits."""
    logs = jax.nn.log_softmax(jnp.stack([first, second]))
    middle = jax.nn.logsumexp(logs, 0) - jnp.log(2)
    return (jnp.exp(logs) * (logs - middle)).sum(-1).mean(0)


class MagNet(Method, saved_as="magnet"):
    """Two denoising autoencoders' errors, and how far the model's softened output moves.

    Build it with `MagNet.of`. The paper has a threshold for each of its four tests; here they
    become one score, the highest once each is scaled to its own 95th percentile on normal images.
    `fit` chooses the errors, the divergences, or both.

    Args:
        reformer: The unpooled autoencoder. The paper classifies accepted images after it; for
            that, guard `Preprocess(method.reformer, model)`.

    Example:
        >>> recipe = jaxdef.Recipe(1, 64, "adam", 0.03)
        >>> method = jaxdef.detectors.MagNet.of(model, train.pixels[:64], recipe)
        >>> sorted(jax.jit(method)(jax.random.key(0), images))
        ['divergences', 'errors']

    Reference:
        Meng and Chen, "MagNet: a Two-Pronged Defense against Adversarial Examples", 2017.
    """

    head = "any"

    _model: Defense
    _pooled: Transform
    reformer: Transform

    @classmethod
    def of(
        cls,
        model: Model,
        clean_images: ArrayLike,
        recipe: Recipe = Recipe(10, 64, "adam", 0.03),
        *,
        seed: int = 0,
    ) -> Self:
        """Train the two autoencoders.

        Args:
            model: The classifier. Only its scores are used.
            clean_images: Training images.
            recipe: How to train each autoencoder.
            seed: For the first weights, the order of the images and the noise.

        Returns:
            The method, for `fit`.
        """
        images = check_images(clean_images)
        trainers = (_DenoiserTrainer(images.shape[1:], pooled) for pooled in (True, False))
        pooled, plain = (
            fit(x, images, np.zeros(len(images), np.int32), recipe, seed) for x in trainers
        )
        return cls(as_defense(model), pooled, plain)

    def __call__(self, key: Array, images: Array) -> Groups:
        reformed = self.reformer(key, images)
        before, after = (self._model(key, x).scores for x in (images, reformed))
        denoised = self._pooled(key, images)
        chex.assert_equal_shape([images, denoised, reformed])
        errors = (denoised - images) ** 2, jnp.abs(reformed - images)
        return {
            "errors": jnp.stack([error.mean((1, 2, 3)) for error in errors], -1),
            "divergences": jnp.stack(
                [jensen_shannon(before / t, after / t) for t in _TEMPERATURES], -1
            ),
        }
