"""The model that a search runs on. Verdicts never come from it."""

from typing import NamedTuple, Self

import numpy as np

from jaxdef.adapters.twins import ModulePath, compile_modules
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.images import to_float
from jaxdef.core.pytree import as_arrays
from jaxdef.engine.access import cost_of
from jaxdef.optimiser.cost import Cost

_CHECKED_IMAGES = 4


def _compiled(defense: Defense, images: np.ndarray) -> tuple[Defense, list[ModulePath]]:
    sample = to_float(images[:_CHECKED_IMAGES])
    twin, paths = compile_modules(defense, lambda model, key, x: model(key, x), sample)
    # On the device once, so that every attack finds the optimiser's weights ready.
    return as_arrays(twin), paths


class Searched(NamedTuple):
    defense: Defense
    rewrite: bool
    cost: Cost | None
    paths: tuple[ModulePath, ...] = ()

    @classmethod
    def optimised(cls, defense: Defense, images: np.ndarray) -> Self:
        twin, paths = _compiled(defense, images)
        return cls(twin, True, cost_of(twin, images.shape[1:]), tuple(paths))

    @classmethod
    def as_given(cls, defense: Defense, images: np.ndarray) -> Self:
        return cls(defense, False, cost_of(defense, images.shape[1:]))


def with_compiled_surrogate(attack: Attack, images: np.ndarray) -> Attack:
    if not isinstance(surrogate := getattr(attack, "surrogate", None), Defense):
        return attack
    return attack.replace(surrogate=_compiled(surrogate, images)[0])
