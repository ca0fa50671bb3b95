"""The attacker's side of a BUZZ study: the same images and preset, but networks of their own."""

import copy
from collections.abc import Callable
from typing import Any, Self, TypeVar

from jaxdef.core.defense import Defense
from jaxdef.storage.fingerprints.objects import Identity
from jaxdef.studies.entries import is_ready
from jaxdef.studies.study import Study

T = TypeVar("T")

# Added to the seed for the attacker, whose secrets and weights must differ from the defender's.
_ATTACKER_SEED = 1_000_003


class TwoSidedStudy(Study):
    """A study that can also train for the attacker. Their stages have `own` in their names."""

    # Set only on the attacker's side.
    _defender: Study | None = None

    @property
    def _is_attacker(self) -> bool:
        return self._defender is not None

    def _attacker(self) -> Self:
        """The attacker's study, which has another seed and shares this one's cache."""
        if self._is_attacker:
            return self
        theirs = copy.copy(self)
        theirs._defender, theirs.seed, theirs._built = self, self.seed + _ATTACKER_SEED, {}
        if is_ready(self._victim):  # A user's trained victim gives way to one of the preset's.
            theirs._victim = None
        return theirs

    def _are_same(self, theirs: Defense, ours: Defense) -> bool:
        """Whether the attacker's model is the defender's, as when its trainer ignores the seed.

        It is never so in a dry run, whose placeholders are all alike.
        """
        return not self._plan and Identity().of(theirs) == Identity().of(ours)

    @property
    def victim(self) -> Defense:
        """The undefended classifier."""
        is_trainer = self._victim is not None and not is_ready(self._victim)
        if self._defender and is_trainer and "victim" not in self._built:
            theirs, ours = super().victim, self._defender.victim
            if self._are_same(theirs, ours):
                self._victim, self._built = None, {}  # The attacker trains the preset's instead.
        return super().victim

    def cached(
        self, name: str, function: Callable[..., T], /, *arguments: Any, **options: Any
    ) -> T:
        if self._is_attacker:
            rest = name.removeprefix("train-")
            name = f"own-{name}" if rest == name else f"train-own-{rest}"
        return super().cached(name, function, *arguments, **options)
