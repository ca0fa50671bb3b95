"""Adaptive diversity promotion (Pang et al., 2019): members that err in different ways."""

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.core.errors import InputError
from jaxdef.core.pytree import static
from jaxdef.defenses.ensemble import Ensemble
from jaxdef.models.custom import Architecture, ignores_seed
from jaxdef.models.layers import Variables
from jaxdef.models.network import Blueprint
from jaxdef.training.loop import Trainer, fit
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import cross_entropy, training_inputs


def adp_loss(logits: Array, labels: Array, alpha: float, beta: float) -> Array:
    """ADP's loss, Σᵢ CE(pᵢ, y) − α·H(p̄) − β·log det(MMᵀ).

    `logits` has shape (members, images, classes). p̄ is the members' mean prediction, and row i of
    M is member i's probabilities of the wrong classes, scaled to length 1.
    """
    log_mean = jax.nn.logsumexp(jax.nn.log_softmax(logits), 0) - jnp.log(len(logits))
    entropy = -(jnp.exp(log_mean) * log_mean).sum(-1)
    # Rows of M are scaled to length 1, so a softmax over the wrong classes serves, and is stable.
    wrong = jax.nn.softmax(logits, where=jnp.arange(logits.shape[-1]) != labels[:, None])
    rows = wrong / jnp.linalg.norm(wrong, axis=-1, keepdims=True)
    gram = jnp.einsum("ink,jnk->nij", rows, rows, precision="highest") + 1e-6 * jnp.eye(len(logits))
    fit_loss = sum(cross_entropy(member, labels) for member in logits)
    return fit_loss - alpha * entropy.mean() - beta * jnp.linalg.slogdet(gram)[1].mean()


class _AdpTrainer(Trainer):
    """Trains all members together. Each part of its variables is a list with one entry a member."""

    blueprint: Blueprint
    members: int = static()
    alpha: float
    beta: float

    def init(self, seed: int) -> Variables:
        members = [self.blueprint.init(seed * self.members + i) for i in range(self.members)]
        return {part: [member[part] for member in members] for part in members[0]}

    def _members(self, variables: Variables) -> list[Variables]:
        return [{part: variables[part][i] for part in variables} for i in range(self.members)]

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, list[Variables]]:
        outputs = [
            self.blueprint.train_logits(member, jax.random.fold_in(key, i), inputs)
            for i, member in enumerate(self._members(variables))
        ]
        logits = jnp.stack([logits for logits, _ in outputs])
        return adp_loss(logits, labels, self.alpha, self.beta), [stats for _, stats in outputs]

    def finish(self, variables: Variables) -> Ensemble:
        networks = [self.blueprint.fold(member) for member in self._members(variables)]
        return Ensemble(networks, mean_probabilities=True)


def train_adp(
    images: ArrayLike,
    labels: ArrayLike,
    members: int = 3,
    arch: Architecture = "small-cnn",
    recipe: Recipe = Recipe(),
    *,
    alpha: float = 2.0,
    beta: float = 0.5,
    num_classes: int | None = None,
    seed: int = 0,
) -> Ensemble:
    """Train an ensemble whose members are rewarded for erring in different ways.

    Args:
        images: Training images, NHWC, as uint8 or as floats in [0, 1].
        labels: Their classes.
        members: How many networks, fewer than there are classes. They train together.
        arch: Each member's architecture, as in `jaxdef.train`. For NNX, pass a function.
        recipe: As in `jaxdef.train`.
        alpha: The reward for the entropy of the mean prediction.
        beta: The reward for diversity among the members' wrong classes.
        num_classes: As in `jaxdef.train`.
        seed: For the first weights and the order of the images.

    Returns:
        An `Ensemble` that averages the members' probabilities.

    Example:
        >>> recipe = jaxdef.Recipe(1, optimizer="adam")
        >>> adp = jaxdef.defenses.train_adp(train.pixels, train.labels, 2, recipe=recipe)
        >>> len(adp.members)
        2

    Reference:
        Pang et al., "Improving Adversarial Robustness via Promoting Ensemble Diversity", 2019.
    """
    images, labels, blueprint = training_inputs(images, labels, arch, num_classes)
    if not 1 <= members < blueprint.num_classes:
        raise InputError(
            f"ADP with {blueprint.num_classes} classes can have 1 to {blueprint.num_classes - 1} "
            f"members, not {members}"
        )
    if members > 1 and ignores_seed(blueprint):
        raise InputError(
            "ADP's members must start from different weights, and an NNX module has one set; pass "
            "a function that makes the module, such as lambda rngs: MyModule(rngs=rngs)"
        )
    return fit(_AdpTrainer(blueprint, members, alpha, beta), images, labels, recipe, seed)
