"""A built-in architecture with trained weights to start from."""

import jax
import jax.numpy as jnp

from jaxdef.models.layers import Variables
from jaxdef.models.network import Blueprint, Network


class Pretrained(Blueprint, saved_as="pretrained"):
    """A blueprint whose training starts from `variables`.

    They must be as training left them, with BatchNorm's statistics. A finished `Network`'s will not
    do, since `fold` has merged those statistics into its weights.
    """

    variables: Variables | None = None

    def init(self, seed: int) -> Variables:
        """The trained variables, with a new last layer so that an ensemble's members differ.

        Any variable whose shape does not suit this size of image is drawn anew too.
        """
        fresh = super().init(seed)
        start = jax.tree.map(
            lambda new, old: old if jnp.shape(old) == jnp.shape(new) else new, fresh, self.variables
        )
        start["params"]["head"] = fresh["params"]["head"]
        return start

    def fold(self, variables: Variables) -> Network:
        return Blueprint(self.arch, self.image_shape, self.num_classes).fold(variables)
