"""What PRD and FRD look at: how a network's activations move under reconstruction."""

import jax.numpy as jnp
from jax import Array

from jaxdef.core.defense import Transform
from jaxdef.core.pytree import Pytree, static
from jaxdef.models.network import Network


class ActivationDifference(Pytree, saved_as="activation-difference"):
    """|M(x̂) − M(x)| at one layer of `extractor`, averaged over positions."""

    extractor: Network
    reconstruction: Transform
    layer: str = static()

    def __call__(self, key: Array, images: Array) -> Array:
        before = self.extractor.activations(images)[self.layer]
        after = self.extractor.activations(self.reconstruction(key, images))[self.layer]
        return jnp.abs(after - before).reshape(len(images), -1, before.shape[-1]).mean(1)
