"""What a report may say about the attacks, defenses and models that a run names.

A name is the user's to choose, so it proves nothing: "ni-fgsm" is no FGSM, and "pgd" may be a
model. A run therefore records which of its entries are jaxdef's own, and their budgets.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from jaxdef.attacks.cascade import Cascade, members
from jaxdef.core.attack import Attack, GradientAttack
from jaxdef.core.pytree import is_built_in
from jaxdef.storage.runs.folder import Run

_QUERYING = "boundary", "score-based"
# The studies' own query attacks, which all have the preset's budget.
_STUDY_QUERY_ATTACKS = "hsja", "rays", "cg", "cg-untrained", "square", "adba"


def count_queries(attack: Attack) -> int:
    """The most queries that an attack may make for one image."""
    asking = (x for x in members(attack) if not isinstance(x, GradientAttack))
    return sum(int(getattr(x, "queries", 0)) for x in asking)


def check_attacks(attacks: Mapping[str, Attack]) -> dict[str, Any]:
    """An evaluation's settings for `run.json`: each attack's budget, and its kind.

    The kind is the built-in attack behind the name, or None for a user's class. A cascade's
    members have one too, as CASCADE/MEMBER.
    """
    named = dict(attacks)
    for name, attack in attacks.items():
        if isinstance(attack, Cascade) and attack.attacks:
            named |= {f"{name}/{x.name}": x.attack for x in attack._passes()}
    kinds = {name: x._saved_name if is_built_in(type(x)) else None for name, x in named.items()}
    budgets = {name: count_queries(x) for name, x in attacks.items()}
    return {"attack_kinds": kinds, "query_budgets": budgets}


def _queries_in_fields(fields: dict[str, Any]) -> int:
    if isinstance(inner := fields.get("attacks"), list):
        return sum(_queries_in_fields(x) for x in inner if isinstance(x, dict))
    return queries if isinstance(queries := fields.get("queries"), int) else 0


def _recorded_budgets(settings: dict[str, Any]) -> dict[str, int]:
    """Older evaluations have them among the attacks' fields, and older studies in sentences."""
    if "query_budgets" in settings:
        return settings["query_budgets"]
    if isinstance(attacks := settings.get("attacks"), dict):
        return {name: _queries_in_fields(fields) for name, fields in attacks.items()}
    sentences = settings.get("own_attacks", {}).items()
    found = ((name, re.search(r" and (\d[\d,]*) queries$", text)) for name, text in sentences)
    return {name: int(match[1].replace(",", "")) for name, match in found if match}


def query_budgets(run: Run) -> dict[str, int]:
    """For each attack behind the run's rows that queries the model, its most for one image."""
    settings, ran, found = run.settings, run.distinct("attack"), dict[str, int]()
    for cell in settings.get("cells", [settings]):
        found |= _recorded_budgets(cell)
    if preset := settings.get("buzz") or settings.get("detection"):
        ours = [x for x in _STUDY_QUERY_ATTACKS if x not in settings.get("own_attacks", {})]
        found = dict.fromkeys(ours, preset.get("queries", 0)) | found
    elif "all" in ran:  # An evaluation's worst case stands for all of its attacks.
        ran += found
    return {name: queries for name, queries in found.items() if queries and name in ran}


def _queries_text(budgets: Iterable[int]) -> str:
    low, high = min(budgets := list(budgets)), max(budgets)
    return f"{low:,} queries" if low == high else f"{low:,} to {high:,} queries"


def with_budget(label: str, *budgets: int | None) -> str:
    """`square (5,000 queries)`, or the label alone if no attack behind it has a budget."""
    known = [x for x in budgets if x]
    return f"{label} ({_queries_text(known)})" if known else label


def with_budgets_of(run: Run, threat_model: str, label: str) -> str:
    """The label of a figure over all of a study's attacks in one threat model."""
    budgets = query_budgets(run) if threat_model in _QUERYING else {}
    return with_budget(label, *map(budgets.get, run.distinct("attack", threat_model=threat_model)))


def budget_note(run: Run) -> str:
    """A sentence for a table whose labels cannot hold the budgets, with a space before it."""
    each = [f"{name} {queries:,}" for name, queries in query_budgets(run).items()]
    return f" The most queries for one image: {'; '.join(each)}." if each else ""


def is_users(run: Run, name: str) -> bool:
    """Whether a study's defense, detector, attack or threat model is known to be the user's."""
    return name in (*run.settings.get("own_names", ()), *run.settings.get("own_attacks", ()))
