"""Training a classifier on cross-entropy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters.refresh import refresh_model
from jaxdef.core.defense import Transform, require_kind
from jaxdef.core.images import check_images, check_labels
from jaxdef.models.custom import Architecture, blueprint_of
from jaxdef.models.layers import Variables
from jaxdef.models.network import Blueprint, Network
from jaxdef.training.loop import Trainer, fit
from jaxdef.training.recipe import Recipe


def cross_entropy(logits: Array, labels: Array) -> Array:
    """The mean over the batch, for integer labels."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class NetworkTrainer(Trainer):
    """Trains one network of a blueprint. A subclass defines `loss`."""

    blueprint: Blueprint

    def init(self, seed: int) -> Variables:
        return self.blueprint.init(seed)

    def finish(self, variables: Variables) -> Network:
        return self.blueprint.fold(variables)


class Supervised(NetworkTrainer, saved_as="supervised"):
    """Trains the blueprint's network on cross-entropy, behind the transform if there is one."""

    transform: Transform | None = None

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Variables]:
        transform_key, dropout_key = jax.random.split(key)
        if self.transform is not None:
            inputs = self.transform(transform_key, inputs)
        logits, batch_stats = self.blueprint.train_logits(variables, dropout_key, inputs)
        return cross_entropy(logits, labels), batch_stats


def training_inputs(
    images: ArrayLike,
    labels: ArrayLike,
    arch: Architecture,
    num_classes: int | None,
    transform: Transform | None = None,
) -> tuple[np.ndarray, np.ndarray, Blueprint]:
    """Check a user's training set, and size a network to it."""
    images = check_images(images)
    classes, shape = num_classes or max(2, int(np.max(labels)) + 1), images.shape[1:]
    labels = check_labels(labels, len(images), classes)
    if transform is not None:
        require_kind(transform, Transform)
        refresh_model(transform, shape, gradient=False)
        example = jax.ShapeDtypeStruct((1, *shape), jnp.float32)
        shape = jax.eval_shape(lambda x: transform(jax.random.key(0), x), example).shape[1:]
    return images, labels, blueprint_of(arch, shape, classes, exact=bool(num_classes))


def train(
    images: ArrayLike,
    labels: ArrayLike,
    arch: Architecture = "small-cnn",
    recipe: Recipe = Recipe(),
    *,
    transform: Transform | None = None,
    num_classes: int | None = None,
    seed: int = 0,
) -> Network:
    """Train a classifier on cross-entropy: a built-in architecture, or your own Flax module.

    A Flax module learns its mode from an argument of `__call__`, or a linen field, that is named
    `train`, `training`, `is_training`, `deterministic` or `use_running_average`. An NNX module's
    `train()` and `eval()` are called too. Each stream of random numbers gets a new key at each
    step. Flax's BatchNorm has momentum 0.99 by default, so its statistics take about 500 steps to
    settle; for a shorter run, set `momentum=0.9`. A PyTorch module cannot be trained here.

    Args:
        images: Training images, NHWC, as uint8 or as floats in [0, 1].
        labels: Their classes.
        arch: A built-in's name, such as `resnet20`; a linen module; an NNX module, which is
            copied and starts from the weights that it has; or a function from an `nnx.Rngs` to
            an NNX module. A module maps NHWC pixels in [0, 1] to logits.
        recipe: The optimiser, the schedule and the number of epochs.
        transform: The network then learns from transformed images, and expects them afterwards:
            wrap it in `Preprocess(transform, network)`.
        num_classes: By default, one more than the largest label, or a module's own number.
        seed: For the first weights, the order of the images and dropout.

    Returns:
        A `Network`. For a Flax module, a `Classifier` whose `params` are the module's variables,
        and whose `module` is the module with those in it.

    Raises:
        InputError: The loss stopped being finite, or exploded and did not recover.

    Example:
        >>> network = jaxdef.train(train.pixels, train.labels, recipe=jaxdef.Recipe(epochs=1))
        >>> jaxdef.predict(network, images).scores.shape
        (16, 10)
    """
    images, labels, blueprint = training_inputs(images, labels, arch, num_classes, transform)
    return fit(Supervised(blueprint, transform), images, labels, recipe, seed)
