"""MulDef (Srisakaokul et al., 2018): each image goes to a member drawn at random."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters import as_defense
from jaxdef.attacks import FGSM
from jaxdef.core.defense import Verdict
from jaxdef.core.images import to_float
from jaxdef.core.threats import Threat
from jaxdef.defenses.committee import Committee
from jaxdef.defenses.early_exit import label_if
from jaxdef.engine.run import craft
from jaxdef.models.custom import Architecture
from jaxdef.models.network import Network
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import train, training_inputs

# The share of the training images that is attacked on each earlier member.
_SHARE_ATTACKED = 0.15


class RandomMember(Committee, saved_as="random-member"):
    """Answers with the verdict of one member, drawn afresh for each image.

    Args:
        members: Any models, with the same classes.

    Example:
        >>> either = jaxdef.defenses.RandomMember([model, jaxdef.defenses.Threshold(model, 0.9)])
        >>> jaxdef.predict(either, images, seed=1).label.shape
        (16,)

    Reference:
        Srisakaokul et al., "Multi-model-based Defense" (MulDef), 2018.
    """

    def _draw(self, key: Array, images: int) -> tuple[Array, Array]:
        """The key for the members' own draws, and the member that answers for each image."""
        poll_key, draw_key = jax.random.split(key)
        return poll_key, jax.random.randint(draw_key, (images,), 0, len(self.members))

    def _label_of(self, key: Array, image: Array) -> Array:
        """The label alone, for which only the drawn member need run."""
        if len(self.members) < 3 or not self._may_skip_members():
            return super()._label_of(key, image)
        poll_key, (drawn,) = self._draw(key, 1)
        keys = jax.random.split(poll_key, len(self.members))
        labels = [
            label_if(drawn == number, as_defense(member), keys[number], image)
            for number, member in enumerate(self.members)
        ]
        return jnp.stack(labels)[drawn]

    def __call__(self, key: Array, images: Array) -> Verdict:
        poll_key, drawn = self._draw(key, len(images))
        verdicts = self._poll(poll_key, images)
        return jax.tree.map(lambda leaf: leaf[drawn, jnp.arange(len(images))], verdicts)


def train_next_member(
    images: np.ndarray,
    labels: np.ndarray,
    earlier: Sequence[Network],
    threat: Threat,
    arch: Architecture,
    recipe: Recipe,
    num_classes: int,
    seed: int,
) -> Network:
    """Train on the clean images, and on FGSM examples against each earlier member."""
    all_images, all_labels = [to_float(images)], [labels]
    for number, member in enumerate(earlier):
        order = np.random.default_rng([seed, number]).permutation(len(images))
        chosen = order[: max(1, round(_SHARE_ATTACKED * len(images)))]
        examples = craft(
            FGSM(), member, images[chosen], labels[chosen], threat, precision="float32"
        )
        all_images.append(examples)
        all_labels.append(labels[chosen])
    images, labels = np.concatenate(all_images), np.concatenate(all_labels)
    return train(images, labels, arch, recipe, num_classes=num_classes, seed=seed + len(earlier))


def train_muldef(
    images: ArrayLike,
    labels: ArrayLike,
    threat: Threat,
    members: int = 4,
    arch: Architecture = "small-cnn",
    recipe: Recipe = Recipe(),
    *,
    num_classes: int | None = None,
    seed: int = 0,
) -> RandomMember:
    """Train members in turn, each also on FGSM examples (15% of the set) from every earlier one.

    Args:
        images: Training images, NHWC, as uint8 or as floats in [0, 1].
        labels: Their classes.
        threat: The reach of the FGSM examples.
        members: How many networks.
        arch: Each member's architecture, as in `jaxdef.train`.
        recipe: As in `jaxdef.train`.
        num_classes: As in `jaxdef.train`.
        seed: For the first weights, the order of the images and which are attacked.

    Returns:
        A `RandomMember` of the networks.

    Example:
        >>> inputs = train.pixels, train.labels, jaxdef.Linf(0.1)
        >>> muldef = jaxdef.defenses.train_muldef(*inputs, members=2, recipe=jaxdef.Recipe(1))
        >>> len(muldef.members)
        2

    Reference:
        Srisakaokul et al., "Multi-model-based Defense" (MulDef), 2018.
    """
    images, labels, blueprint = training_inputs(images, labels, arch, num_classes)
    trained: list[Network] = []
    for _ in range(members):
        settings = threat, arch, recipe, blueprint.num_classes, seed
        trained.append(train_next_member(images, labels, trained, *settings))
    return RandomMember(trained)
