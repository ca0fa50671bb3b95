"""MulDef (Srisakaokul et al., 2018): each image goes to a member drawn at random."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.attacks import FGSM
from jaxdef.core.defense import Verdict
from jaxdef.core.images import to_float
from jaxdef.core.threats import Threat
from jaxdef.defenses.committee import Committee
from jaxdef.engine.run import craft
from jaxdef.models.network import Network
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import train, training_inputs

_SHARE_ATTACKED = 0.15


class RandomMember(Committee, saved_as="random-member"):
    """Answers with the verdict of one member, drawn afresh for each image."""

    def __call__(self, key: Array, images: Array) -> Verdict:
        poll_key, draw_key = jax.random.split(key)
        drawn = jax.random.randint(draw_key, (len(images),), 0, len(self.members))
        verdicts = self._poll(poll_key, images)
        return jax.tree.map(lambda leaf: leaf[drawn, jnp.arange(len(images))], verdicts)


def train_next_member(
    images: np.ndarray,
    labels: np.ndarray,
    earlier: Sequence[Network],
    threat: Threat,
    arch: str,
    recipe: Recipe,
    num_classes: int,
    seed: int,
) -> Network:
    """Train on the clean images, and on FGSM examples against each earlier member."""
    all_images, all_labels = [to_float(images)], [labels]
    for number, member in enumerate(earlier):
        order = np.random.default_rng([seed, number]).permutation(len(images))
        chosen = order[: max(1, round(_SHARE_ATTACKED * len(images)))]
        all_images.append(craft(FGSM(), member, images[chosen], labels[chosen], threat))
        all_labels.append(labels[chosen])
    images, labels = np.concatenate(all_images), np.concatenate(all_labels)
    return train(images, labels, arch, recipe, num_classes=num_classes, seed=seed + len(earlier))


def train_muldef(
    images: ArrayLike,
    labels: ArrayLike,
    threat: Threat,
    members: int = 4,
    arch: str = "small-cnn",
    recipe: Recipe = Recipe(),
    *,
    num_classes: int | None = None,
    seed: int = 0,
) -> RandomMember:
    """Train members in turn, each also on FGSM examples (15% of the set) from every earlier one."""
    images, labels, blueprint = training_inputs(images, labels, arch, num_classes)
    trained: list[Network] = []
    for _ in range(members):
        settings = threat, arch, recipe, blueprint.num_classes, seed
        trained.append(train_next_member(images, labels, trained, *settings))
    return RandomMember(trained)
