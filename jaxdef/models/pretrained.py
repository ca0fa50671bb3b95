"""A built-in architecture with trained weights to start from."""

import jax
import jax.numpy as jnp

from jaxdef.models.layers import Variables
from jaxdef.models.network import Blueprint, Network


class Pretrained(Blueprint, saved_as="pretrained"):
    """A blueprint whose training starts from `variables`.

    Those are in their training form, with BatchNorm's statistics, which a `Network` no longer has.
    """

    variables: Variables | None = None

    def init(self, seed: int) -> Variables:
        """The trained variables, except for some that are drawn anew.

        Those are the ones whose shape differs for this size of image, and the last layer, so that
        the members of an ensemble do not all start alike.
        """
        fresh = super().init(seed)
        start = jax.tree.map(
            lambda new, old: old if jnp.shape(old) == jnp.shape(new) else new, fresh, self.variables
        )
        start["params"]["head"] = fresh["params"]["head"]
        return start

    def fold(self, variables: Variables) -> Network:
        return Blueprint(self.arch, self.image_shape, self.num_classes).fold(variables)
