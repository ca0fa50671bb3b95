"""The anchor: a network that is trained on one-step examples of noisy images.

This is N-FGSM (de Jorge et al., "Make Some Noise", 2022) with Gaussian noise. The step starts from
the noisy image and is not projected back, which keeps one step from overfitting catastrophically.
"""

import jax
import numpy as np
from jax import Array

from jaxdef.attacks import FGSM
from jaxdef.core.precision import Precision, search_precision
from jaxdef.core.pytree import static
from jaxdef.core.threats import Linf
from jaxdef.defenses.preprocess import Preprocess
from jaxdef.defenses.rnd import RandomNoise
from jaxdef.models.custom import Architecture
from jaxdef.models.layers import Variables
from jaxdef.search.perturb import perturb
from jaxdef.training.loop import fit
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import NetworkTrainer, Supervised, training_inputs

# The step and the noise's deviation, as shares of the attacker's radius. A defense that may abstain
# has to hold for only about half of the radius, and a shorter step costs less clean accuracy.
_STEP, _NOISE = 0.4, 0.5


class _AgainstNoisyFGSM(NetworkTrainer):
    """Trains on FGSM examples of each noisy batch, made against the current weights."""

    noise: RandomNoise
    step: Linf
    precision: Precision = static()

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Variables]:
        noise_key, attack_key, loss_key = jax.random.split(key, 3)
        network = self.blueprint.fold(jax.lax.stop_gradient(variables))
        noisy = self.noise(noise_key, inputs)
        points = perturb(
            FGSM(), network, attack_key, noisy, labels, self.step, precision=self.precision
        )
        return Supervised(self.blueprint).loss(variables, loss_key, points, labels)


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
    noise, precision = RandomNoise(_NOISE * radius), search_precision(recipe.precision)
    trainer = _AgainstNoisyFGSM(blueprint, noise, Linf(_STEP * radius), precision)
    return Preprocess(noise, fit(trainer, images, labels, recipe, seed))
