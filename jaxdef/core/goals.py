"""What the attacker wants for one image. An abstention never achieves a goal."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.defense import ABSTAIN
from jaxdef.core.pytree import Pytree


def _split(scores: Array, chosen: Array) -> tuple[Array, Array]:
    """The chosen class's score, and all the scores with that one set to −∞."""
    return scores[chosen], jnp.where(jnp.arange(len(scores)) == chosen, -jnp.inf, scores)


class Goal(Pytree):
    """The base of `Untargeted` and `Targeted`. `label` is the image's true class."""

    label: Array

    def achieved(self, prediction: Array | np.ndarray) -> Array:
        """Whether an answer meets the goal.

        Args:
            prediction: the defense's label, which may be `ABSTAIN`.

        Returns:
            A boolean.
        """
        raise NotImplementedError

    def loss(self, scores: Array) -> Array:
        """The log-odds of success, to be raised.

        Cross-entropy is a monotone function of it, so both gradients point the same way; but
        cross-entropy's rounds to zero on a confident model, which would look like robustness.

        Args:
            scores: one image's logits.

        Returns:
            One number.
        """
        raise NotImplementedError

    def margin(self, scores: Array) -> Array:
        """The gap in scores that is left to close.

        Args:
            scores: one image's logits.

        Returns:
            One number, which is negative once the goal's class leads.
        """
        raise NotImplementedError


class Untargeted(Goal):
    """The goal of any wrong class. An attack finds it as `task.goal`.

    Args:
        label: the image's true class.

    Example:
        >>> goal = jaxdef.Untargeted(jnp.array(0))
        >>> goal.achieved(jnp.array([0, 2, jaxdef.ABSTAIN])).tolist()
        [False, True, False]
        >>> float(goal.margin(jnp.array([3.0, 1.0, 2.0])))
        1.0
    """

    def achieved(self, prediction: Array | np.ndarray) -> Array:
        return (self.label != prediction) & (prediction != ABSTAIN)

    def loss(self, scores: Array) -> Array:
        own, others = _split(scores, self.label)
        return jax.nn.logsumexp(others) - own

    def margin(self, scores: Array) -> Array:
        own, others = _split(scores, self.label)
        return own - others.max()


class Targeted(Goal):
    """The goal of one chosen class. An attack finds it as `task.goal` if `targets` are given.

    Args:
        label: the image's true class.
        target: the class to reach.

    Example:
        >>> goal = jaxdef.Targeted(jnp.array(0), jnp.array(1))
        >>> goal.achieved(jnp.array([0, 1, 2])).tolist()
        [False, True, False]
        >>> float(goal.margin(jnp.array([3.0, 1.0, 2.0])))
        2.0
    """

    target: Array

    def achieved(self, prediction: Array | np.ndarray) -> Array:
        return self.target == prediction

    def loss(self, scores: Array) -> Array:
        own, others = _split(scores, self.target)
        return own - jax.nn.logsumexp(others)

    def margin(self, scores: Array) -> Array:
        own, others = _split(scores, self.target)
        return others.max() - own
