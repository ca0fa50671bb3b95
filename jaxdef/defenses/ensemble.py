"""Several models as one, which never abstains."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.core.defense import Verdict
from jaxdef.core.pytree import static
from jaxdef.defenses.committee import Committee


class Ensemble(Committee, saved_as="ensemble"):
    """The members' mean logits, as a transfer attack on several source models uses them."""

    mean_probabilities: bool = static(default=False)
    """Average probabilities instead, as ADP does."""

    def __call__(self, key: Array, images: Array) -> Verdict:
        scores = self._poll(key, images).scores
        if self.mean_probabilities:
            total = jax.nn.logsumexp(jax.nn.log_softmax(scores), 0)
            return Verdict.from_logits(total - jnp.log(len(scores)))
        return Verdict.from_logits(scores.mean(0))
