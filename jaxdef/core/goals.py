"""What the attacker wants for one image. An abstention never achieves a goal."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.defense import ABSTAIN
from jaxdef.core.pytree import Pytree


def _split(scores: Array, chosen: Array) -> tuple[Array, Array]:
    return scores[chosen], jnp.where(jnp.arange(len(scores)) == chosen, -jnp.inf, scores)


class Goal(Pytree):
    label: Array
    """The image's true class."""

    def achieved(self, prediction: Array | np.ndarray) -> Array:
        raise NotImplementedError

    def loss(self, scores: Array) -> Array:
        """The log-odds of success, to be raised.

        Cross-entropy is a monotone function of it, so both gradients point the same way; but
        cross-entropy's rounds to zero on a confident model, which would look like robustness.
        """
        raise NotImplementedError

    def margin(self, scores: Array) -> Array:
        """The gap in scores that is left to close; negative once the goal's class leads."""
        raise NotImplementedError


class Untargeted(Goal):
    """Any wrong class."""

    def achieved(self, prediction: Array | np.ndarray) -> Array:
        return (self.label != prediction) & (prediction != ABSTAIN)

    def loss(self, scores: Array) -> Array:
        own, others = _split(scores, self.label)
        return jax.nn.logsumexp(others) - own

    def margin(self, scores: Array) -> Array:
        own, others = _split(scores, self.label)
        return own - others.max()


class Targeted(Goal):
    """One chosen class."""

    target: Array

    def achieved(self, prediction: Array | np.ndarray) -> Array:
        return self.target == prediction

    def loss(self, scores: Array) -> Array:
        own, others = _split(scores, self.target)
        return own - jax.nn.logsumexp(others)

    def margin(self, scores: Array) -> Array:
        own, others = _split(scores, self.target)
        return others.max() - own
