"""The sensitivity inconsistency detector (Tian et al., 2021)."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.core.defense import Defense, Model, as_defense
from jaxdef.defenses.preprocess import Preprocess
from jaxdef.detectors.method import INCONSISTENT, Choice, Groups, Method
from jaxdef.detectors.wavelet import Wavelet
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import train


class SID(Method, saved_as="sid"):
    """The logits of the model and of a dual that classifies wavelet coefficients.

    The wavelet is a fixed sym17, as in the authors' code; their paper learns a weighted average.
    Fitting also tries both sets of logits with their classes in the order of the model's ranking,
    which needs fewer examples when there are many classes.
    """

    _model: Defense
    _dual: Defense

    @classmethod
    def of(
        cls,
        model: Model,
        images: ArrayLike,
        labels: ArrayLike,
        arch: str = "small-cnn",
        recipe: Recipe = Recipe(),
        *,
        seed: int = 0,
    ) -> Self:
        """Train the dual, best with the model's own training images, `arch` and `recipe`."""
        dual = train(images, labels, arch, recipe, transform=Wavelet(), seed=seed)
        return cls(as_defense(model), Preprocess(Wavelet(), dual))

    def __call__(self, key: Array, images: Array) -> Groups:
        own, dual = self._model(key, images).scores, self._dual(key, images).scores
        order = jnp.argsort(-own, -1)
        return {
            "logits": jnp.concatenate([own, dual], -1),
            "ranked": jnp.concatenate([jnp.take_along_axis(z, order, -1) for z in (own, dual)], -1),
            INCONSISTENT: (own.argmax(-1) != dual.argmax(-1))[:, None],
        }

    def choices(self, names: Choice) -> list[Choice]:
        return [(name,) for name in names]
