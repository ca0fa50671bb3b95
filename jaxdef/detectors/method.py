"""What a detection method is: groups of features, and the kind of head that learns from them."""

import itertools
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxdef.core.errors import InputError
from jaxdef.core.pytree import Pytree, static

Groups = dict[str, Array]
"""A method's features by name, each of shape (images, width)."""
Choice = tuple[str, ...]
"""The names of the groups that one detector reads."""

# The name of the group that marks images whose label is unstable; see `Method.__call__`.
INCONSISTENT = "inconsistent"


class Method(Pytree):
    """A detection method: named groups of features, from which `fit` learns a detector.

    Subclass this and define `__call__(key, images)`, which returns a dict of arrays of shape
    (images, width). The class attribute `head` names what learns from them: `mlp` (the default),
    whose hidden layer is twice as wide as they are; `narrow-mlp`, with 256 units; `logistic`; or
    `any`, which flags any feature that is high for a normal image.

    Example:
        >>> class Roughness(jaxdef.detectors.Method):
        ...     head = "logistic"
        ...     def __call__(self, key, images):
        ...         return {"steps": jnp.abs(jnp.diff(images, axis=1)).mean((1, 2))}
        >>> speckled = np.random.default_rng(0).random(images.shape, np.float32)
        >>> detector = jaxdef.detectors.fit(Roughness(), images, speckled)
        >>> bool(detector.score(speckled).min() > detector.score(images).max())
        True
    """

    head: ClassVar[str] = "mlp"

    def __call__(self, key: Array, images: Array) -> Groups:
        """Named groups of features, each of shape (images, width).

        A boolean group named `inconsistent` is no feature: it gives an MLP a second normal class.
        """
        raise NotImplementedError

    def choices(self, names: Choice) -> list[Choice]:
        """The sets of groups that `fit` tries on validation images.

        Args:
            names: The names of all the groups, sorted.

        Returns:
            Tuples of names; by default, each group alone and then all together.
        """
        return list(dict.fromkeys([*itertools.combinations(names, 1), names]))


class Chosen(Pytree, saved_as="chosen-features"):
    """Some of a method's groups, side by side. The compiler drops the work for the others."""

    method: Method
    names: Choice = static()

    def __call__(self, key: Array, images: Array) -> Array:
        groups = self.method(key, images)
        if unknown := [name for name in self.names if name not in groups]:
            raise InputError(
                f"{type(self.method).__name__} has no group of features named {unknown[0]!r}; "
                f"it has {', '.join(groups)}"
            )
        return jnp.concatenate([groups[name] for name in self.names], -1)
