"""The model that a search runs on. Verdicts never come from it."""

from typing import NamedTuple, Self

import numpy as np

from jaxdef.adapters.twins import ModulePath, compile_modules
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.images import to_float
from jaxdef.core.pytree import as_arrays

_CHECKED_IMAGES = 4


def _compiled(defense: Defense, images: np.ndarray) -> tuple[Defense, list[ModulePath]]:
    sample = to_float(images[:_CHECKED_IMAGES])
    twin, paths = compile_modules(defense, lambda model, key, x: model(key, x), sample)
    # On the device once, so that every attack finds the optimiser's weights ready.
    return as_arrays(twin), paths


class Searched(NamedTuple):
    defense: Defense
    rewrite: bool
    paths: tuple[ModulePath, ...] = ()

    @classmethod
    def optimised(cls, defense: Defense, images: np.ndarray) -> Self:
        twin, paths = _compiled(defense, images)
        return cls(twin, True, tuple(paths))

    def describe(self) -> tuple[str, ...]:
        """A sentence for each PyTorch module."""
        return tuple(
            f"{x.name} was compiled to JAX for the search, and judged in PyTorch."
            if x.compiled
            else f"{x.name} ran in PyTorch, which is slower and gives hard steps no surrogate "
            f"gradient. It was not compiled because {x.reason.rstrip('.')}."
            for x in self.paths
        )


def with_compiled_surrogate(attack: Attack, images: np.ndarray) -> Attack:
    if not isinstance(surrogate := getattr(attack, "surrogate", None), Defense):
        return attack
    return attack.replace(surrogate=_compiled(surrogate, images)[0])
