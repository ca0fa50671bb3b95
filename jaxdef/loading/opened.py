"""What opening a model by its path gives."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxdef.adapters.named.card import Card
from jaxdef.core.defense import Defense


class Opened(NamedTuple):
    """A defense, with what its files say about its classes and its images."""

    defense: Defense
    class_names: Sequence[str] = ()
    card: Card | None = None
    """How photos are brought to its size. Without one they must have that size already."""
