"""Which attacks can work within which threats."""

from collections.abc import Sequence

import numpy as np

from jaxdef.attacks.cascade import Cascade, members
from jaxdef.core.attack import Attack, GradientAttack, QueryAttack
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.errors import InputError
from jaxdef.core.threats import Threat
from jaxdef.search.arguments import check_one_radius


def _supports(attack: Attack, threat: Threat) -> bool:
    if {getattr(kind, "name", None) for kind in type(threat).__mro__} & {*attack.norms}:
        return True
    # An attack that works in both norms can know the threat only by its methods.
    return {"linf", "l2"} <= {*attack.norms} and not threat._is_norm_ball


def check_pairing(attack: Attack, threat: Threat) -> None:
    if not isinstance(attack, GradientAttack | QueryAttack | Cascade):
        name = type(attack).__name__
        raise InputError(f"the attack is a {name}; pass an instance such as attacks.PGD()")
    check_one_radius(threat)
    for member in members(attack):
        name = type(member).__name__
        if not _supports(member, threat):
            other = (
                "" if threat._is_norm_ball else ", or an attack such as PGD that takes any threat"
            )
            raise InputError(
                f"{name} does not work in {threat.name}; use {' or '.join(member.norms)}{other}"
            )
        if not member.minimal and np.isinf(threat.eps):
            raise InputError(f"{name} needs a finite radius; set eps")


def check_geometry(attacks: Sequence[Attack], threat: Threat) -> list[Diagnostic]:
    """Some attacks move in a way of their own. One that follows the threat makes up for them."""
    bases = [getattr(attack, "base", attack) for attack in attacks]
    if threat._is_norm_ball or not all(hasattr(base, "_geometry") for base in bases):
        return []
    facts = {"attack": type(bases[0]).__name__, "threat": threat.name}
    return [Diagnostic("own-geometry", {}, facts | {"geometry": bases[0]._geometry})]  # type: ignore[union-attr]
