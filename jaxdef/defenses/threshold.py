"""Abstaining on low confidence: the BUZZ paper's VanillaT."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters import as_defense
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.pytree import require_range


class Threshold(Defense, saved_as="threshold"):
    """VanillaT: abstains when the top probability is below `confidence`.

    Args:
        defense: A model whose scores are logits.
        confidence: From 0 to 1. The paper tries 0.7, 0.95 and 0.99.

    Example:
        >>> verdict = jaxdef.predict(jaxdef.defenses.Threshold(model, 0.95), images)
        >>> unsure = jax.nn.softmax(verdict.scores).max(-1) < 0.95
        >>> np.array_equal(verdict.label == jaxdef.ABSTAIN, unsure)
        True

    Reference:
        Mahmood et al., "Buffer Zone based Defense against Adversarial Examples in Image
        Classification", supplement.
    """

    _gates_on_softmax = True

    defense: Defense
    confidence: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "defense", as_defense(self.defense))
        require_range(self, "confidence", low=0, high=1)

    def __call__(self, key: Array, images: Array) -> Verdict:
        verdict = self.defense(key, images)
        return verdict.gate(jax.nn.log_softmax(verdict.scores).max(-1) - jnp.log(self.confidence))
