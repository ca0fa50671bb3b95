"""Adversarial training on PGD examples (Madry et al., 2018)."""

import jax
from jax import Array
from numpy.typing import ArrayLike

from jaxdef import attacks
from jaxdef.core.attack import GradientAttack
from jaxdef.core.errors import InputError
from jaxdef.core.precision import Precision
from jaxdef.core.pytree import static
from jaxdef.core.threats import Threat
from jaxdef.models.custom import Architecture
from jaxdef.models.layers import Variables
from jaxdef.models.network import Network
from jaxdef.search.compatibility import check_pairing
from jaxdef.search.perturb import perturb
from jaxdef.training.loop import fit
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import NetworkTrainer, Supervised, training_inputs


class PGD(attacks.PGD):
    """PGD that also accepts L1, where it is too weak to measure robustness but serves to train."""

    norms = (*attacks.PGD.norms, "l1")


class AgainstAttack(NetworkTrainer):
    """Trains on an attack's examples of each batch, made against the current weights."""

    threat: Threat
    attack: GradientAttack
    precision: Precision = static()

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Variables]:
        attack_key, loss_key = jax.random.split(key)
        network = self.blueprint.fold(jax.lax.stop_gradient(variables))
        points = perturb(
            self.attack, network, attack_key, inputs, labels, self.threat, precision=self.precision
        )
        return Supervised(self.blueprint).loss(variables, loss_key, points, labels)


def train_madry(
    images: ArrayLike,
    labels: ArrayLike,
    threat: Threat,
    arch: Architecture = "small-cnn",
    recipe: Recipe = Recipe(),
    *,
    steps: int = 10,
    num_classes: int | None = None,
    seed: int = 0,
) -> Network:
    """Train only on PGD examples: a random start, then `steps` steps of 2.5·ε/steps.

    Args:
        images: the training images, as (count, height, width, channels) floats in [0, 1] or uint8.
        labels: each image's class.
        threat: what the examples stay within.
        arch: a built-in architecture's name, or a Flax module, as `train` takes it.
        recipe: the optimiser's settings. The attack takes its precision too.
        steps: of PGD, for each batch.
        num_classes: by default, one more than the largest label.
        seed: of the first weights, the batches and the attack.

    Returns:
        A `Network`, or for a Flax module a `Classifier`, as `train` gives.

    Example:
        >>> threat, recipe = jaxdef.Linf(0.1), jaxdef.Recipe(epochs=1)
        >>> robust = jaxdef.defenses.train_madry(
        ...     train.pixels, train.labels, threat, recipe=recipe, steps=2
        ... )
        >>> jaxdef.predict(robust, images).label.shape
        (16,)

    Reference:
        Madry et al., Towards Deep Learning Models Resistant to Adversarial Attacks, 2018.
    """
    if steps < 1:
        raise InputError(f"adversarial training needs at least 1 step, not {steps}")
    check_pairing(PGD(), threat)
    attack = PGD(steps=steps, step_size=2.5 * float(threat.eps) / steps)  # type: ignore[arg-type]
    images, labels, blueprint = training_inputs(images, labels, arch, num_classes)
    trainer = AgainstAttack(blueprint, threat, attack, recipe.precision)
    return fit(trainer, images, labels, recipe, seed)
