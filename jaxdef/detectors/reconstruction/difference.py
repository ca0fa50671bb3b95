"""PRD and FRD: how a network's activations move under reconstruction."""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from jaxdef.core.defense import Defense, Transform, require_kind
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import RETIRED_CLASSES, static
from jaxdef.detectors.layers import checked_extractor, hidden_layers, model_of, pool
from jaxdef.detectors.method import INCONSISTENT, Chosen, Groups, Method

_COMPARISONS = {
    "absolute": lambda before, after: [jnp.abs(after - before)],
    "signed": lambda before, after: [jnp.abs(after - before), after - before],
    "concatenated": lambda before, after: [before, after],
}


class ActivationChange(Method, saved_as="activation-change"):
    """|M(x̂) − M(x)| at each layer of `extractor`, averaged over positions.

    It is PRD if x̂ comes from a pixel VAE, and FRD if from a frequency VAE; "base" if the
    extractor is the guarded classifier, and "online" if it is any other model.
    """

    extractor: Any
    reconstruction: Transform
    compare: Literal["absolute", "signed", "concatenated"] = static(default="absolute")
    """`absolute` is the paper's Algorithm 1. `signed` adds the mean of M(x̂) − M(x), which the
    paper lacks. `concatenated` gives M(x) and M(x̂) side by side, as the authors' code does."""
    three_way: bool = static(default=False)
    """As in their code, make a class of the normal images whose label reconstruction changes."""

    def __post_init__(self) -> None:
        require_kind(self.reconstruction, Transform)
        object.__setattr__(self, "extractor", checked_extractor(self.extractor))
        if self.compare not in _COMPARISONS:
            raise InputError(f"compare is {self.compare!r}; use {', '.join(_COMPARISONS)}")
        if self.three_way and not isinstance(model_of(self.extractor), Defense):
            raise InputError("three_way needs labels; use a classifier as the extractor")

    def _compare(self, before: Array, after: Array) -> Array:
        parts = _COMPARISONS[self.compare](before, after)
        return jnp.concatenate([pool(part) for part in parts], -1)

    def __call__(self, key: Array, images: Array) -> Groups:
        both = images, self.reconstruction(key, images)
        before, after = (hidden_layers(self.extractor, key, x) for x in both)
        groups = {name: self._compare(before[name], after[name]) for name in before}
        if self.three_way:
            old, new = (model_of(self.extractor)(key, x).label for x in both)
            groups[INCONSISTENT] = (old != new)[:, None]
        return groups


RETIRED_CLASSES["activation-difference"] = lambda extractor, reconstruction, layer: Chosen(
    ActivationChange(extractor, reconstruction), (layer,)
)
