"""A model that may choose only among some of its classes."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.adapters import as_defense
from jaxdef.adapters.access import gives_scores
from jaxdef.core.defense import ABSTAIN, Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import static


class Subset(Defense, saved_as="subset"):
    """Hides all outputs but `classes`, as figures on ImageNet-A or Imagenette do.

    Its class i is `classes[i]`, so labels are numbered anew:
    `classes, labels = np.unique(labels, return_inverse=True)`, then `Subset(model, classes)`.

    Args:
        defense: Any model that gives scores.
        classes: Two or more of its classes.

    Example:
        >>> shoes = jaxdef.defenses.Subset(model, [5, 7, 9])
        >>> jaxdef.predict(shoes, images).scores.shape
        (16, 3)
    """

    defense: Defense
    classes: tuple[int, ...] = static()

    def __post_init__(self) -> None:
        object.__setattr__(self, "defense", as_defense(self.defense))
        object.__setattr__(self, "classes", tuple(map(int, self.classes)))
        if len(set(self.classes)) < max(2, len(self.classes)) or min(self.classes) < 0:
            raise InputError("to hide the other classes, keep two or more, each once")
        if not gives_scores(self.defense):
            raise InputError("a model that gives only labels cannot have classes hidden")

    def __call__(self, key: Array, images: Array) -> Verdict:
        verdict, kept = self.defense(key, images), np.array(self.classes)
        count = verdict.scores.shape[-1]
        if kept.max() >= count:
            raise InputError(f"class {kept.max()} is to be kept, but the model has only {count}")
        scores, own = verdict.scores[:, kept], verdict.label[:, None] == kept
        # Keep the model's own label if it is visible, since a vote's need not have the top score.
        label = jnp.where(own.any(-1), own.argmax(-1), scores.argmax(-1)).astype(jnp.int32)
        return Verdict(jnp.where(verdict.label == ABSTAIN, ABSTAIN, label), scores, verdict.margins)
