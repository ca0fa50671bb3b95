"""The model of the `own-copy` attacker, who knows a row's design but has none of its weights.

The attacker has a study of their own, with another seed, and builds the row there. Training every
row twice would double the study's time, so rows of one family share a copy.
"""

import re
from typing import Any

from jaxdef.adapters.access import why_no_gradient
from jaxdef.attacks.cascade import map_members
from jaxdef.attacks.gradient.adaptive import Adaptive, WithBPDA
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.defenses import Blacklight, Ensemble, RandomMember, Vote
from jaxdef.studies.buzz.study import ADDITIONS, BuzzStudy
from jaxdef.studies.entries import is_ready

# ADP is copied by Liu's two plain networks. Odds are Odd is copied without its test, whose gradient
# would need every one of its noisy passes.
_COPIED_AS = {"adp": "liu", "odds": "vanilla"}


def is_plain_buzz(name: str) -> bool:
    """Whether a built-in row is a BUZZ with no anchor. All of those have the same copy."""
    return bool(re.fullmatch(r"buzz-(random|\d(-needs-\d)?)", name))


def _row_to_copy(name: str, own_members: int) -> str:
    """The built-in row that the attacker builds as their copy of the built-in row `name`."""
    if is_plain_buzz(name):
        return f"buzz-{own_members}"
    if found := re.fullmatch(r"muldef-(\d+)", name):
        return f"muldef-{min(int(found[1]), own_members)}"
    return _COPIED_AS.get(name, name)


def _for_gradients(copy: Defense) -> Defense:
    """The copy with no memory, and with all its members at once in place of a random few."""
    if isinstance(copy, Blacklight):
        return _for_gradients(copy.defense)
    if isinstance(copy, RandomMember):
        return Ensemble(copy.members)
    if isinstance(copy, Vote) and copy.voters is not None:
        return copy.replace(voters=None, threshold=None)
    return copy


def copy_of_built_in(study: BuzzStudy, name: str) -> Defense:
    """The attacker's copy of one of the study's own rows."""
    row = _row_to_copy(name, study.preset.own_members)
    return _for_gradients(study._attacker().defense(row, row))


def copy_of_users(study: BuzzStudy, name: str, entry: Any, original: Defense) -> Defense | None:
    """A user's entry, built or trained again by the attacker. None if that gives no true copy.

    A trained model cannot be trained again. An entry that ignores the study's seed gives the very
    same weights, which would make the attack white-box.
    """
    if is_ready(entry) and not isinstance(entry, ADDITIONS):
        return None
    copy = study._attacker().defense(entry, name)
    if study._are_same(copy, original) or why_no_gradient(WithBPDA(copy), study.data.image_shape):
        return None
    return _for_gradients(copy)


def stand_in(study: BuzzStudy) -> Defense:
    """For a design that cannot be copied: a plain and a robust network, both to be fooled."""
    return Vote([copy_of_built_in(study, name) for name in ("vanilla", "madry")])


def adapted(attack: Attack, draws: int, hard_steps: bool) -> Attack:
    """The attack aimed past a copy's gates, with each gradient averaged over `draws` draws.

    With `hard_steps`, rounding and the like get surrogate gradients.
    """

    def wrapped(base: Any) -> Attack:
        return Adaptive(base=base, draws=draws, bpda=hard_steps)

    return map_members(attack, wrapped)
