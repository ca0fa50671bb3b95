"""`KeyedClassifier`: the defense that a library's model becomes."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxdef.adapters.jax_models.input_forms import InputForm, logits_of
from jaxdef.core.defense import Classifier, Verdict
from jaxdef.core.pytree import static


class KeyedClassifier(Classifier):
    """A classifier whose function is `apply(params, key, images)`.

    It gets the key so that a model which stays random in evaluation mode is attacked as a random
    one, and not as one frozen draw.
    """

    apply: Callable[[Any, Array, Array], Any] = static()  # type: ignore[assignment]
    forms: tuple[InputForm, ...] = static(default=())
    """The forms in which `apply` may take images. With none, it is known to take NHWC batches."""
    white: float = static(default=1)
    """The value that `apply` expects of a white pixel."""

    def __call__(self, key: Array, images: Array) -> Verdict:
        if self.white != 1:
            images = images * self.white
        if not self.forms:
            return Verdict.from_logits(self.apply(self.params, key, images))
        return Verdict.from_logits(logits_of(self.apply, (self.params, key), images, self.forms))
