"""The reconstruction of CD-VAE (Yang et al., 2021), which leaves an image's class out."""

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.detectors.reconstruction.autoencoder import Reconstruction, VaeTrainer, coding_for
from jaxdef.models.layers import Variables
from jaxdef.models.network import Blueprint
from jaxdef.training.loop import Trainer, finish, fit_variables
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import cross_entropy, training_inputs

# The weight r of the reconstruction error in each of the three phases of training.
_ERROR_WEIGHTS = (10.0, 5.0, 1.0)
_CLASS_WEIGHT = _KL_WEIGHT = 0.2


def _part(variables: Variables, name: str) -> Variables:
    """The variables of `vae` or of `classifier` alone."""
    return {kind: parts[name] for kind, parts in variables.items()}


class _CdVaeTrainer(Trainer):
    """Trains a VAE together with a classifier of what the VAE leaves out."""

    vae: VaeTrainer
    classifier: Blueprint
    error_weight: float

    def init(self, seed: int) -> Variables:
        vae, classifier = self.vae.init(seed), self.classifier.init(seed + 1)
        return {kind: {"vae": vae[kind], "classifier": classifier[kind]} for kind in vae}

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Variables]:
        mix_key, latent_key, dropout_key = jax.random.split(key, 3)
        # Mixup: blend each image with the one opposite it in the batch.
        share = jax.random.uniform(mix_key)
        mixed = share * inputs + (1 - share) * inputs[::-1]
        rebuilt, penalty, vae_stats = self.vae.rebuild(_part(variables, "vae"), latent_key, mixed)
        residual = mixed - rebuilt
        logits, stats = self.classifier.train_logits(
            _part(variables, "classifier"), dropout_key, residual
        )
        first, second = cross_entropy(logits, labels), cross_entropy(logits, labels[::-1])
        entropy = share * first + (1 - share) * second
        loss = self.error_weight * jnp.mean(residual**2) + _CLASS_WEIGHT * entropy + penalty
        return loss, {"vae": vae_stats, "classifier": stats}

    def finish(self, variables: Variables) -> Reconstruction:
        return self.vae.finish(_part(variables, "vae"))


def train_cd_vae(
    images: ArrayLike,
    labels: ArrayLike,
    arch: str = "small-cnn",
    recipe: Recipe = Recipe(1, 64, "adam", 0.001),
    *,
    latent: int = 512,
    shortcut: bool = True,
    seed: int = 0,
) -> Reconstruction:
    """Train CD-VAE's reconstruction: a pixel VAE, together with a classifier of x − x̂.

    The loss is r·MSE + 0.2·CE + 0.2·KL/(3·latent), under mixup. The paper has 2,048 latents, no
    shortcut and AdamW, and detects with Mahalanobis on x − x̂; only the VAE is built here.

    Args:
        images: Clean training images.
        labels: Their classes.
        arch: The classifier's architecture, as in `jaxdef.train`.
        recipe: It runs once for each r of 10, 5 and 1.
        latent: As in `train_vae`.
        shortcut: As in `train_vae`.
        seed: For the first weights, the order of the images and the mixing.

    Returns:
        A `Transform` that rebuilds images, for `PRD`.

    Example:
        >>> vae = jaxdef.detectors.train_cd_vae(train.pixels[:64], train.labels[:64], latent=16)
        >>> jax.jit(vae)(jax.random.key(0), images).shape
        (16, 28, 28, 1)

    Reference:
        Yang, Zhou, Zhang, Tian and Tao, "Class-Disentanglement and Applications in Adversarial
        Detection and Defense", 2021.
    """
    images, labels, classifier = training_inputs(images, labels, arch, None)
    vae = VaeTrainer(coding_for(images, "pixel", latent, shortcut, seed), _KL_WEIGHT)
    trainer = _CdVaeTrainer(vae, classifier.replace(mean=0.0), _ERROR_WEIGHTS[0])
    variables = trainer.init(seed)
    for phase, weight in enumerate(_ERROR_WEIGHTS):
        trainer = trainer.replace(error_weight=weight)
        variables = fit_variables(trainer, variables, images, labels, recipe, seed + phase)
    return finish(trainer, variables)
