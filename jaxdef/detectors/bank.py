"""Many methods as one program, in which each network sees each image once."""

from typing import Any, Self

import jax
from jax import Array

from jaxdef.core.pytree import Pytree, static


class Bank(Pytree):
    """Weights that several methods share enter the program once.

    The methods' equal calls then have equal operands, and the compiler merges them.
    """

    leaves: list[Any]
    places: tuple[int, ...] = static()
    structure: Any = static()

    @classmethod
    def of(cls, methods: dict[str, Any]) -> Self:
        leaves, structure = jax.tree.flatten(methods)
        distinct = {id(leaf): leaf for leaf in leaves}
        place = {identity: number for number, identity in enumerate(distinct)}
        return cls([*distinct.values()], tuple(place[id(leaf)] for leaf in leaves), structure)

    def __call__(self, key: Array, images: Array) -> dict[str, Any]:
        methods = jax.tree.unflatten(self.structure, [self.leaves[x] for x in self.places])
        return {name: method(key, images) for name, method in methods.items()}
