"""How a protocol declares a stage: what it computes, what that costs, and the form of its result.

A protocol hands each `Stage` to `Study._perform`. A real run computes it, or reads it from the
cache. A dry run (`planning`) executes the same protocol, but notes each stage's cost and carries on
with its placeholder. So the two cannot list different stages.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from jaxdef.attacks.cascade import members
from jaxdef.core.attack import Attack

T = TypeVar("T")

# What a gradient and a training step cost for one image, counted in forward passes.
GRADIENT, TRAINING_STEP = 2.5, 4.0


class Passes(NamedTuple):
    """A part of a stage's cost: a forward pass of so many `images` through `model`."""

    model: Any
    """A defense, a transform, a detection method, or the name of an architecture."""
    images: float


@dataclasses.dataclass(frozen=True)
class Stage(Generic[T]):
    """One cached step of a study.

    Args:
        name: Its name in progress messages, in `run.json` and in a dry run's list.
        compute: The call that does the work. Its function and arguments make the cache key.
        cost: The forward passes that the work takes if no attack stops early.
        placeholder: Makes something with the form of the result, for a dry run to carry on with.
        key: What the result depends on, to be hashed in place of `compute`'s arguments. It is for
            arguments that are too large to hash, or that hold a cache of their own.
        seconds: Any further time, for work that is not counted in forward passes.
    """

    name: str
    compute: partial[T]
    cost: Sequence[Passes]
    placeholder: Callable[[], Any]
    key: Any = None
    seconds: float = 0.0


def passes_of(attack: Attack) -> float:
    """The forward passes that an attack spends on one image, if it does not stop early."""
    return sum(
        x.traits().queries or x.estimate_steps() * x.traits().images_per_lane * GRADIENT
        for x in members(attack)
    )
