"""The sensitivity inconsistency detector (Tian et al., 2021)."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.core.defense import Defense
from jaxdef.core.pytree import static
from jaxdef.defenses.preprocess import Preprocess
from jaxdef.detectors.method import INCONSISTENT, Groups, Method
from jaxdef.detectors.wavelet import Wavelet
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import train


class SID(Method, saved_as="sid"):
    """The logits of the model and of a dual that classifies wavelet coefficients.

    The wavelet is a fixed sym17, as in the authors' code; their paper learns a weighted average.
    """

    _model: Defense
    _dual: Defense
    ranked: bool = static(default=False)
    """Order the classes by the model's logits, which learns faster; the paper does not."""

    @classmethod
    def of(
        cls,
        model: Model,
        images: ArrayLike,
        labels: ArrayLike,
        arch: str = "small-cnn",
        recipe: Recipe = Recipe(),
        *,
        ranked: bool = False,
        seed: int = 0,
    ) -> Self:
        """Train the dual, best with the model's own training images, `arch` and `recipe`."""
        dual = train(images, labels, arch, recipe, transform=Wavelet(), seed=seed)
        return cls(as_defense(model), Preprocess(Wavelet(), dual), ranked)

    def __call__(self, key: Array, images: Array) -> Groups:
        both = [model(key, images).scores for model in (self._model, self._dual)]
        if self.ranked:
            order = jnp.argsort(-both[0], -1)
            both = [jnp.take_along_axis(logits, order, -1) for logits in both]
        disagree = both[0].argmax(-1) != both[1].argmax(-1)
        return {"logits": jnp.concatenate(both, -1), INCONSISTENT: disagree[:, None]}
