"""The control for PRD and FRD: the same network and MLP, and no reconstruction."""

from typing import Any

from jax import Array

from jaxdef.detectors.layers import checked_extractor, pooled_layers
from jaxdef.detectors.method import Groups, Method


class Activations(Method, saved_as="activations"):
    """M(x) at each layer of `extractor`, averaged over positions."""

    extractor: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "extractor", checked_extractor(self.extractor))

    def __call__(self, key: Array, images: Array) -> Groups:
        return pooled_layers(self.extractor, key, images)
