"""Whether an attack can work within a threat, and on a model."""

from collections.abc import Sequence

import numpy as np

from jaxdef.adapters.access import gives_scores
from jaxdef.attacks.cascade import is_attack, members
from jaxdef.attacks.wrapper import innermost
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.diagnostic import Diagnostic, RefusalError
from jaxdef.core.errors import InputError
from jaxdef.core.masked import unmasked
from jaxdef.core.pytree import is_built_in
from jaxdef.core.sparse_threats import is_sparse
from jaxdef.core.threats import OWN, Threat
from jaxdef.search.arguments import check_one_radius


def _supports(attack: Attack, threat: Threat) -> bool:
    """Whether the attack names the threat's class or one of its bases, or takes any threat."""
    threat_names = {getattr(kind, "name", "") for kind in type(threat).__mro__}
    if not is_built_in(type(innermost(attack))):  # It may have been written for the user's threat.
        threat_names |= {str(name).removeprefix(OWN) for name in threat_names}
    if threat_names & set(attack.norms):
        return True
    # An attack that works in both norms knows a threat only by its methods, so a user's will do.
    return {"linf", "l2"} <= set(attack.norms) and not threat._is_built_in


def check_pairing(attack: Attack, threat: Threat) -> None:
    """Refuse an attack, or any member of a cascade, that cannot work within the threat."""
    if not is_attack(attack):
        name = type(attack).__name__
        raise InputError(f"the attack is a {name}; pass an instance such as attacks.PGD()")
    check_one_radius(threat)
    threat = unmasked(threat)
    for member in members(attack):
        name = type(member).__name__
        if not _supports(member, threat):
            remedy = f"use {' or '.join(member.norms)}"
            if is_sparse(threat):
                remedy += f", or for {threat.name} the attack auto"
            elif not threat._is_built_in:
                remedy += ", or an attack such as PGD that takes any threat"
            raise InputError(f"{name} does not work in {threat.name}; {remedy}")
        if not member.minimal and np.isinf(threat.eps):
            raise InputError(f"{name} needs a finite radius; set eps")


def check_scores(attack: Attack, defense: Defense) -> None:
    """Refuse a score-based attack on a model that gives only labels."""
    for member in members(attack):
        if member.needs_scores and not gives_scores(defense):
            raise RefusalError(Diagnostic("no-scores", {}, {"attack": type(member).__name__}))


def check_geometry(attacks: Sequence[Attack], threat: Threat) -> list[Diagnostic]:
    """Warn if none of the attacks follows the shape of a user's threat.

    Some attacks move in a way of their own, and are only projected onto the threat afterwards.
    """
    geometries = [attack.traits().geometry for attack in attacks]
    if threat._is_built_in or None in geometries:
        return []
    name = type(innermost(attacks[0])).__name__
    facts = {"attack": name, "threat": threat.name, "geometry": str(geometries[0])}
    return [Diagnostic("own-geometry", {}, facts)]
