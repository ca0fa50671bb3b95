"""Training a feature extractor without labels, by SimCLR (Chen et al., 2020)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.core.images import check_images
from jaxdef.core.threats import clip_pixels
from jaxdef.models.custom import Architecture, blueprint_of
from jaxdef.models.layers import Variables
from jaxdef.models.network import Blueprint, Encoder, Network
from jaxdef.training.loop import Trainer, augment, fit
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import cross_entropy

# The widths of the projection head's two layers.
_HIDDEN, _PROJECTED = 256, 128
_TEMPERATURE = 0.5


def _crop(key: Array, image: Array) -> Array:
    """A random crop of 8% to 100% of the area and an aspect of 3:4 to 4:3, resized to the full."""
    area, aspect, *corner = jax.random.uniform(key, (4,))
    stretch = (4 / 3) ** (jnp.array([1, -1]) * (aspect - 0.5))
    zoom = 1 / jnp.minimum(jnp.sqrt(0.08 + 0.92 * area) * stretch, 1)
    shift = -jnp.array(corner) * (zoom - 1) * jnp.array(image.shape[:2])
    return jax.image.scale_and_translate(image, image.shape, (0, 1), zoom, shift, "linear")


def _recolour(key: Array, image: Array) -> Array:
    """Jitter the colours at the paper's strength for CIFAR, and sometimes turn the image gray."""
    jitter_key, choice_key = jax.random.split(key)
    brightness, contrast, saturation, hue = jax.random.uniform(jitter_key, (4,), minval=-1)
    x = image * (1 + 0.4 * brightness)
    x = x.mean() + (x - x.mean()) * (1 + 0.4 * contrast)
    gray = x.mean(-1, keepdims=True)
    # The hue changes by a rotation about the gray axis.
    across, angle = (jnp.roll(x, 1, -1) - jnp.roll(x, -1, -1)) / 3**0.5, 0.2 * jnp.pi * hue
    x = gray + (1 + 0.4 * saturation) * ((x - gray) * jnp.cos(angle) + across * jnp.sin(angle))
    jittered, grayed = jax.random.bernoulli(choice_key, jnp.array([0.8, 0.2]))
    x = jnp.where(jittered, clip_pixels(x), image)
    return jnp.where(grayed, x.mean(-1, keepdims=True), x)


def contrastive_loss(projections: Array) -> Array:
    """The NT-Xent loss. The second half of the rows are other views of the first half's images."""
    count = len(projections)
    unit = projections * jax.lax.rsqrt((projections**2).sum(-1, keepdims=True) + 1e-12)
    similarities = jnp.where(jnp.eye(count, dtype=bool), -1e9, unit @ unit.T / _TEMPERATURE)
    return cross_entropy(similarities, jnp.roll(jnp.arange(count), count // 2))


class _SimCLR(Trainer):
    """Trains a network, with a projection head on top, to match two views of each image."""

    blueprint: Blueprint
    """Its last layer is the first of the projection head."""

    def init(self, seed: int) -> Variables:
        variables = self.blueprint.init(seed)
        width = self.blueprint.num_classes
        kernel = np.random.default_rng(seed).normal(0, width**-0.5, (width, _PROJECTED))
        params = {"network": variables["params"], "projection": kernel.astype(np.float32)}
        return variables | {"params": params}

    def _network(self, variables: Variables) -> Variables:
        """The variables without the projection's."""
        return variables | {"params": variables["params"]["network"]}

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Variables]:
        flip_key, view_key, dropout_key = jax.random.split(key, 3)
        views = augment(flip_key, jnp.concatenate([inputs, inputs]), 0, flip=True)
        crop_keys, colour_keys = jax.random.split(view_key, (2, len(views)))
        views = jax.vmap(_recolour)(colour_keys, jax.vmap(_crop)(crop_keys, views))
        hidden, stats = self.blueprint.train_logits(self._network(variables), dropout_key, views)
        return contrastive_loss(jax.nn.relu(hidden) @ variables["params"]["projection"]), stats

    def finish(self, variables: Variables) -> Any:
        network = self.blueprint.fold(self._network(variables))
        return Encoder(network) if isinstance(network, Network) else network


def train_simclr(
    images: ArrayLike,
    arch: Architecture = "small-vgg",
    recipe: Recipe = Recipe(10, 128),
    *,
    seed: int = 0,
) -> Encoder:
    """Train an extractor without labels, by matching two random views of each image.

    Unlike the paper, it uses the recipe's optimiser and not LARS.

    Args:
        images: Training images, NHWC, as uint8 or as floats in [0, 1].
        arch: As in `jaxdef.train`. Its last layer is the first of the projection head, so a Flax
            module may have any number of outputs.
        recipe: As in `jaxdef.train`. The other images in a batch are the negatives.
        seed: For the first weights, the order of the images and the views.

    Returns:
        An extractor for a detector. Its outputs are no class scores.

    Example:
        >>> recipe = jaxdef.Recipe(1, 16, "adam")
        >>> encoder = jaxdef.detectors.train_simclr(images, "small-cnn", recipe)
        >>> "features" in encoder.activations(images)
        True

    Reference:
        Chen et al., "A Simple Framework for Contrastive Learning of Visual Representations", 2020.
    """
    images = check_images(images)
    width = _HIDDEN if isinstance(arch, str) else 2
    trainer = _SimCLR(blueprint_of(arch, images.shape[1:], width, exact=False))
    return fit(trainer, images, np.zeros(len(images), np.int32), recipe, seed)
