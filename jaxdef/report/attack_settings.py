"""What a run must record about its attacks, so that its report can describe them truthfully.

Users choose their attacks' names, so a name says nothing about the attack: "ni-fgsm" need not be
FGSM. A run therefore records which built-in attack is behind each name, and its query budget.
"""

from collections.abc import Mapping
from typing import Any

from jaxdef.attacks.cascade import members, named_members
from jaxdef.core.attack import Attack
from jaxdef.core.pytree import is_built_in


def count_queries(attack: Attack) -> int:
    """The most queries that an attack may make for one image."""
    return sum(int(member.traits().queries) for member in members(attack))


def _kind(attack: Attack) -> str | None:
    """The attack's built-in name, or None if its class is the user's."""
    return attack._saved_name if is_built_in(type(attack)) else None


def attack_settings(attacks: Mapping[str, Attack]) -> dict[str, Any]:
    """The `attack_kinds` and `query_budgets` of an evaluation's settings, each by attack name.

    A cascade's members have a kind too, under the name `CASCADE/MEMBER`.
    """
    kinds = {name: _kind(attack) for name, attack in attacks.items()}
    for name, attack in attacks.items():
        for member_name, member in named_members(attack).items():
            kinds[f"{name}/{member_name}"] = _kind(member)
    budgets = {name: count_queries(attack) for name, attack in attacks.items()}
    return {"attack_kinds": kinds, "query_budgets": budgets}
