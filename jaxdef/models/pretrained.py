"""A built-in architecture with trained weights to start from."""

import jax
import jax.numpy as jnp

from jaxdef.models.layers import Variables
from jaxdef.models.network import Blueprint, Network


class Pretrained(Blueprint, saved_as="pretrained"):
    """It holds BatchNorm's statistics, which a `Network` has folded away."""

    variables: Variables | None = None

    def init(self, seed: int) -> Variables:
        """Weights whose shape has changed with the images' size are drawn afresh.

        So is the last layer, so that networks which train together start apart.
        """
        fresh = super().init(seed)
        start = jax.tree.map(
            lambda new, old: old if jnp.shape(old) == jnp.shape(new) else new, fresh, self.variables
        )
        start["params"]["head"] = fresh["params"]["head"]
        return start

    def fold(self, variables: Variables) -> Network:
        return Blueprint(self.arch, self.image_shape, self.num_classes).fold(variables)
