"""Which of an evaluation's attacks run within which of its threats."""

import dataclasses
from collections.abc import Mapping

from jaxdef.auto.plan import attacks_with_sources
from jaxdef.core.attack import Attack
from jaxdef.core.errors import InputError
from jaxdef.core.threats import Threat
from jaxdef.evaluation.unique_names import file_names
from jaxdef.search.compatibility import check_pairing


@dataclasses.dataclass(frozen=True)
class Pair:
    """An attack within a threat. Pairs are equal if their two names are."""

    name: str
    threat_name: str
    attack: Attack = dataclasses.field(compare=False)
    threat: Threat = dataclasses.field(compare=False)
    file_name: str = dataclasses.field(compare=False)
    """The attack's name in files and stages."""


def pair_up(
    attacks: Mapping[str, Attack], threats: Mapping[str, Threat]
) -> tuple[list[Pair], list[str]]:
    """The pairs whose attack can run within their threat, and a warning for each other pair.

    It is an error if some attack fits no threat, or some threat has no attack.
    """
    pairs, faults, on_disk = [], {}, file_names(attacks)
    for threat_name, threat in threats.items():
        for name, attack in attacks.items():
            pair = Pair(name, threat_name, attack, threat, on_disk[name])
            try:
                check_pairing(attack, threat)
                pairs.append(pair)
            except InputError as error:
                faults[pair] = error
    warnings = []
    for pair, fault in faults.items():
        if not any(x.name == pair.name for x in pairs):
            raise fault
        if not any(x.threat_name == pair.threat_name for x in pairs):
            raise InputError(f"no attack fits {pair.threat_name}: {fault}")
        warnings.append(f"{pair.name} was left out at {pair.threat_name}: {fault}.")
    return pairs, warnings


def add_attacks_with_sources(
    pairs: list[Pair], image_shape: tuple[int, ...], has_scores: bool
) -> list[Pair]:
    """After each `Auto`, insert the attacks that it adds when the attacker has source models."""
    extended = []
    for pair in pairs:
        extended.append(pair)
        others = attacks_with_sources(pair.attack, pair.threat, image_shape, has_scores)
        for kind, attack in others.items():
            name, file_name = f"{pair.name}-{kind}", f"{pair.file_name}-{kind}"
            added = dataclasses.replace(pair, name=name, file_name=file_name, attack=attack)
            if added in pairs or any(x.file_name == file_name for x in pairs):
                raise InputError(f"auto needs the name {added.name} itself; rename that attack")
            extended.append(added)
    return extended
