"""What a detection method is: groups of features, and the kind of head that learns from them."""

import itertools
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxdef.core.pytree import Pytree, static

Groups = dict[str, Array]
Choice = tuple[str, ...]

INCONSISTENT = "inconsistent"


class Method(Pytree):
    """Subclass this and define `__call__`; `jaxdef.detectors.fit` makes a detector of it."""

    head: ClassVar[str] = "mlp"
    """`mlp`, `logistic`, or `any`, which flags any feature that is high for a normal image."""

    def __call__(self, key: Array, images: Array) -> Groups:
        """Named groups of features, each of shape (images, width).

        A boolean group named `inconsistent` is no feature: it gives an MLP a second normal class.
        """
        raise NotImplementedError

    def choices(self, names: Choice) -> list[Choice]:
        """The sets of groups to try on validation images; by default, each alone and then all."""
        return list(dict.fromkeys([*itertools.combinations(names, 1), names]))


class Chosen(Pytree, saved_as="chosen-features"):
    """Some of a method's groups, side by side. The compiler drops the work for the others."""

    method: Method
    names: Choice = static()

    def __call__(self, key: Array, images: Array) -> Array:
        groups = self.method(key, images)
        return jnp.concatenate([groups[name] for name in self.names], -1)
