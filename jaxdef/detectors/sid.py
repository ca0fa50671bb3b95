"""The sensitivity inconsistency detector (Tian et al., 2021)."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import static
from jaxdef.defenses.preprocess import Preprocess
from jaxdef.detectors.bank import shared
from jaxdef.detectors.method import INCONSISTENT, Groups, Method
from jaxdef.detectors.wavelet import Wavelet
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import train


class SID(Method, saved_as="sid"):
    """Sensitivity inconsistency: the logits of the model, and of a dual that classifies wavelets.

    Build it with `SID.of`. The wavelet is a fixed sym17, as in the authors' code; their paper
    learns a weighted average of wavelets.

    Args:
        ranked: Order the classes by the model's logits, which learns faster. The paper does not.

    Example:
        >>> few, recipe = train[:64], jaxdef.Recipe(1, 64, "adam")
        >>> method = jaxdef.detectors.SID.of(model, few.pixels, few.labels, recipe=recipe)
        >>> jax.jit(method)(jax.random.key(0), images)["logits"].shape
        (16, 20)

    Reference:
        Tian, Zhou, Li and Duan, "Detecting Adversarial Examples from Sensitivity Inconsistency of
        Spatial-Transform Domain", 2021.
    """

    _model: Defense
    _dual: Defense
    ranked: bool = static(default=False)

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
        """Train the dual classifier.

        Args:
            model: The classifier. Only its scores are used.
            images: Training images; best, the model's own.
            labels: Their classes, numbered as the model's outputs are.
            arch: The dual's architecture, as in `jaxdef.train`; best, the model's own.
            recipe: How to train the dual.
            ranked: As in `SID`.
            seed: For the dual's training.

        Returns:
            The method, for `fit`.
        """
        dual = train(images, labels, arch, recipe, transform=Wavelet(), seed=seed)
        return cls(as_defense(model), Preprocess(Wavelet(), dual), ranked)

    def __call__(self, key: Array, images: Array) -> Groups:
        both = [shared(type(x).__call__, x, key, images).scores for x in (self._model, self._dual)]
        if self.ranked:
            if both[0].shape != both[1].shape:
                raise InputError(
                    f"the model has {both[0].shape[-1]} classes and SID's dual has "
                    f"{both[1].shape[-1]}; to rank them, train it on all the model's classes"
                )
            order = jnp.argsort(-both[0], -1)
            both = [jnp.take_along_axis(logits, order, -1) for logits in both]
        disagree = both[0].argmax(-1) != both[1].argmax(-1)
        return {"logits": jnp.concatenate(both, -1), INCONSISTENT: disagree[:, None]}
