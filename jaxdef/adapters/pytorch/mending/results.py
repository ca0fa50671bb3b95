"""What watching a module gives to the rest of jaxdef."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from jaxdef.core.defense import Defense

Kind = Literal[
    "detached",
    "left-pytorch",
    "rebuilt",
    "hard-step",
    "decision",
    "quantised",
    "custom-backward",
    "inner-gradient",
    "random",
    "purifier",
    "ensemble",
]
COSTLY = 30
"""From this `Surrogate.cost` on, a module is too costly for every attack that might help."""


class Finding(NamedTuple):
    """Something in a module that a plain gradient attack does not allow for."""

    kind: Kind
    sentence: str
    """For the report, in lower case and with no full stop."""

    @property
    def cuts_gradient(self) -> bool:
        """Whether it makes the module's own gradient missing, zero or wrong."""
        return self.kind not in ("inner-gradient", "random", "purifier", "ensemble")


class Surrogate(NamedTuple):
    """A differentiable stand-in for a defense, on which a search can run in its place.

    Its scores are smooth logits. Its labels only approximate the defense's.
    """

    name: str
    sentence: str
    """What was done, for the report, in lower case and with no full stop."""
    cost: float
    """Roughly, of one gradient, where one gradient of the inner network alone costs 1."""
    is_random: bool
    """Whether its scores depend on the key."""
    build: Callable[[], Defense | None]
    """Makes the stand-in on its first call. Returns None if it proves to offer nothing new, and
    raises an error if the module does not allow it."""


class Inspection(NamedTuple):
    """What was found in a defense's PyTorch modules, and stand-ins for it, cheapest first."""

    findings: tuple[Finding, ...] = ()
    surrogates: tuple[Surrogate, ...] = ()
    forward_cost: float = 1.0
    """Of one call of the modules as given, in the unit of `Surrogate.cost`."""
    unit_flops: float = 0.0
    """Roughly, the operations in that unit for one image, or 0 if they are not known."""
    failure: str = ""
    """If a module could not be watched, the error. Its gradient may then have an unseen cut."""
