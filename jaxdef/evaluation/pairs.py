"""Which of an evaluation's attacks run within which of its threats."""

import dataclasses
from collections.abc import Mapping

from jaxdef.attacks import Auto, CGAttack, PriorGuided
from jaxdef.auto.query_plan import attacks_with_sources
from jaxdef.core.attack import Attack
from jaxdef.core.errors import InputError
from jaxdef.core.threats import Threat
from jaxdef.search.compatibility import check_pairing


@dataclasses.dataclass(frozen=True)
class Pair:
    """An attack within a threat. Their names identify it."""

    name: str
    threat_name: str
    attack: Attack = dataclasses.field(compare=False)
    threat: Threat = dataclasses.field(compare=False)


def needs_flow(attack: Attack) -> bool:
    return isinstance(attack, CGAttack) and attack.flow is None


def needs_surrogate(attack: Attack) -> bool:
    return isinstance(attack, PriorGuided) and attack.surrogate is None


def with_sources(pairs: list[Pair], image_shape: tuple[int, ...], scores: bool) -> list[Pair]:
    """After each `Auto`, the attacks that it adds when the attacker has other models."""
    found = []
    for pair in pairs:
        found.append(pair)
        if isinstance(auto := pair.attack, Auto):
            settings = scores and auto.access != "labels", auto.queries, auto.effort
            for kind, attack in attacks_with_sources(image_shape, *settings).items():
                added = dataclasses.replace(pair, name=f"{pair.name}-{kind}", attack=attack)
                if added in pairs:
                    raise InputError(f"auto needs the name {added.name} itself; rename that attack")
                found.append(added)
    return found


def pair_up(
    attacks: Mapping[str, Attack], threats: Mapping[str, Threat]
) -> tuple[list[Pair], list[str]]:
    """The pairs that fit, and a warning for each other. Every attack and threat must be in one."""
    pairs, faults = [], {}
    for pair in (Pair(x, y, attacks[x], threats[y]) for y in threats for x in attacks):
        try:
            check_pairing(pair.attack, pair.threat)
            pairs.append(pair)
        except InputError as error:
            faults[pair] = error
    for pair, fault in faults.items():
        if not any(x.name == pair.name for x in pairs):
            raise fault
        if not any(x.threat_name == pair.threat_name for x in pairs):
            raise InputError(f"no attack fits {pair.threat_name}: {fault}")
    return pairs, [f"{x.name} was left out at {x.threat_name}: {y}." for x, y in faults.items()]
