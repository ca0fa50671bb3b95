"""Ensemble adversarial training (Tramèr et al., 2018)."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxdef import attacks
from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.access import count_classes
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.precision import Precision
from jaxdef.core.pytree import static
from jaxdef.core.threats import Threat
from jaxdef.models.custom import Architecture
from jaxdef.models.layers import Variables
from jaxdef.models.network import Network
from jaxdef.search.compatibility import check_pairing
from jaxdef.search.perturb import perturb, with_search_copies
from jaxdef.training.loop import fit
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import NetworkTrainer, Supervised, training_inputs


class FGSM(attacks.FGSM):
    """FGSM that also accepts L1, where it is too weak to measure robustness but serves to train."""

    norms = (*attacks.FGSM.norms, "l1")


class _AgainstSources(NetworkTrainer):
    """Trains on each batch and on its FGSM examples from one model, drawn at random."""

    threat: Threat
    sources: tuple[Defense, ...]
    precision: Precision = static()

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Variables]:
        choice_key, attack_key, loss_key = jax.random.split(key, 3)
        sources = (*self.sources, self.blueprint.fold(jax.lax.stop_gradient(variables)))
        from_each = [partial(perturb, FGSM(), x, precision=self.precision) for x in sources]
        chosen = jax.random.randint(choice_key, (), 0, len(sources))
        examples = jax.lax.switch(chosen, from_each, attack_key, inputs, labels, self.threat)
        both = jnp.concatenate([inputs, examples]), jnp.tile(labels, 2)
        return Supervised(self.blueprint).loss(variables, loss_key, *both)


def train_tramer(
    images: ArrayLike,
    labels: ArrayLike,
    threat: Threat,
    sources: Sequence[Model],
    arch: Architecture = "small-cnn",
    recipe: Recipe = Recipe(),
    *,
    num_classes: int | None = None,
    seed: int = 0,
) -> Network:
    """Train half on clean images and half on FGSM examples.

    Each batch's examples come from one of the frozen `sources` or from the network itself.

    Args:
        images: the training images, as (count, height, width, channels) floats in [0, 1] or uint8.
        labels: each image's class.
        threat: what the examples stay within.
        sources: trained models with gradients, which know the same classes.
        arch: a built-in architecture's name, or a Flax module, as `train` takes it.
        recipe: the optimiser's settings. The attack takes its precision too.
        num_classes: by default, one more than the largest label.
        seed: of the first weights, the batches and the choice of source.

    Returns:
        A `Network`, or for a Flax module a `Classifier`, as `train` gives.

    Example:
        >>> threat, recipe = jaxdef.Linf(0.1), jaxdef.Recipe(epochs=1)
        >>> robust = jaxdef.defenses.train_tramer(
        ...     train.pixels, train.labels, threat, [model], recipe=recipe
        ... )
        >>> jaxdef.predict(robust, images).label.shape
        (16,)

    Reference:
        Tramèr et al., Ensemble Adversarial Training: Attacks and Defenses, 2018.
    """
    check_pairing(FGSM(), threat)
    images, labels, blueprint = training_inputs(images, labels, arch, num_classes)
    frozen, shape = [*map(as_defense, sources)], images.shape[1:]
    for number, source in enumerate(frozen):
        classes = count_classes(source, shape)
        if classes <= labels.max():
            raise InputError(
                f"source {number} has {classes} classes, and the labels reach {labels.max()}; "
                "use sources that were trained on the same classes"
            )
    # Make the search copies now. Made inside the step, their weights would be compiled into it.
    copies = tuple(with_search_copies(x, shape) for x in frozen)
    trainer = _AgainstSources(blueprint, threat, copies, recipe.precision)
    return fit(trainer, images, labels, recipe, seed)
