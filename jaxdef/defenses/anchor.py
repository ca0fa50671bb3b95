"""The anchor: a network that is trained on one-step examples of noisy images.

This is N-FGSM (de Jorge et al., "Make Some Noise", 2022) with Gaussian noise. The step starts from
the noisy image and is not projected back, which keeps one step from overfitting catastrophically.
"""

import jax
import numpy as np
from jax import Array

from jaxdef.attacks import FGSM
from jaxdef.core.threats import Linf
from jaxdef.defenses.madry import AgainstAttack
from jaxdef.defenses.preprocess import Preprocess
from jaxdef.defenses.rnd import RandomNoise
from jaxdef.models.custom import Architecture
from jaxdef.models.layers import Variables
from jaxdef.training.loop import fit
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import training_inputs

# The step and the noise's deviation, as shares of the attacker's radius. A defense that may abstain
# has to hold for only about half of the radius, and a shorter step costs less clean accuracy.
_STEP, _NOISE = 0.4, 0.5


class _OnNoisyImages(AgainstAttack):
    """Adds noise to each batch before the attack."""

    noise: RandomNoise

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Variables]:
        noise_key, key = jax.random.split(key)
        return super().loss(variables, key, self.noise(noise_key, inputs), labels)


def train_anchor(
    images: np.ndarray,
    labels: np.ndarray,
    radius: float,
    arch: Architecture,
    recipe: Recipe,
    num_classes: int | None,
    seed: int,
) -> Preprocess:
    """Train an anchor against an attacker of this L∞ radius, and return it behind its noise."""
    images, labels, blueprint = training_inputs(images, labels, arch, num_classes)
    noise = RandomNoise(_NOISE * radius)
    trainer = _OnNoisyImages(blueprint, Linf(_STEP * radius), FGSM(), recipe.precision, noise)
    return Preprocess(noise, fit(trainer, images, labels, recipe, seed))
