"""What is remembered about a module between runs, for as long as the module lives."""

import dataclasses
import weakref
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdef.adapters.hosted import Host
from jaxdef.adapters.pytorch.graph import Graph

Shape = tuple[int, ...]


class Checked(NamedTuple):
    """A trace that has been compared with the module."""

    graph: Graph
    weights: tuple[Array, ...]
    answers: np.ndarray
    """The module's own outputs for fixed noise, which show what a trace cannot see."""
    fault: str | None


@dataclasses.dataclass
class Notes:
    forms: dict[Shape, Any] = dataclasses.field(default_factory=dict)
    """By the shape of one input, what the bridge's trial found. So are the next two."""
    is_random: dict[Shape, bool] = dataclasses.field(default_factory=dict)
    backward_faults: dict[Shape, str | None] = dataclasses.field(default_factory=dict)
    twins: dict[Shape, Checked] = dataclasses.field(default_factory=dict)
    host: Host = dataclasses.field(default_factory=Host)


# By id, since a module may define equality, or be unhashable.
_NOTES: dict[int, Notes] = {}


def notes_on(module: object) -> Notes:
    if id(module) not in _NOTES:
        _NOTES[id(module)] = Notes()
        weakref.finalize(module, _NOTES.pop, id(module), None)
    return _NOTES[id(module)]
