"""The base class of attacks that run another attack, and declare what that one declares."""

from collections.abc import Callable
from typing import Self

from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.traits import Traits


class Wrapper(Attack):
    """Forwards every declaration to `base`. A subclass overrides those that it changes."""

    base: Attack

    @property
    def norms(self) -> tuple[str, ...]:  # type: ignore[override]
        """The norms that the base supports."""
        return self.base.norms

    @property
    def minimal(self) -> bool:  # type: ignore[override]
        """Whether the base seeks the closest example."""
        return self.base.minimal

    @property
    def num_starts(self) -> int:  # type: ignore[override]
        """How many start images the base takes."""
        return self.base.num_starts

    @property
    def needs_scores(self) -> bool:  # type: ignore[override]
        """Whether the base reads scores."""
        return self.base.needs_scores

    @property
    def threat_model(self) -> str:
        return self.base.threat_model

    def traits(self) -> Traits:
        return self.base.traits()

    def estimate_steps(self) -> int:
        return self.base.estimate_steps()

    def map_surrogate(self, change: Callable[[Defense], Defense]) -> Self:
        base = self.base.map_surrogate(change)
        return self if base is self.base else self.replace(base=base)


def innermost(attack: Attack) -> Attack:
    """The attack inside any wrappers, which is the one that a message should name."""
    while isinstance(attack, Wrapper):
        attack = attack.base
    return attack
