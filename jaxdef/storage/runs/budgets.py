"""Reading each attack's query budget from a run's settings, wherever its version kept them."""

import re
from typing import Any

from jaxdef.storage.runs.run import Run

# A study records one budget, in its preset, for all of its built-in query attacks.
_PRESET_KEYS = "buzz", "detection"
_ATTACKS_WITH_PRESET_BUDGET = "hsja", "rays", "cg", "cg-untrained", "square", "adba"


def _budget_from_fields(fields: dict[str, Any]) -> int:
    """An attack's `queries` field, or the sum of its members' for a cascade."""
    members = fields.get("attacks")
    if isinstance(members, list):
        return sum(_budget_from_fields(x) for x in members if isinstance(x, dict))
    queries = fields.get("queries")
    return queries if isinstance(queries, int) else 0


def _recorded_budgets(settings: dict[str, Any]) -> dict[str, int]:
    if "query_budgets" in settings:
        return settings["query_budgets"]
    attacks = settings.get("attacks")
    if isinstance(attacks, dict):  # Older evaluations recorded only each attack's fields.
        return {name: _budget_from_fields(fields) for name, fields in attacks.items()}
    # Older studies recorded only a sentence about each of the user's attacks.
    budgets = {}
    for name, sentence in settings.get("own_attacks", {}).items():
        if match := re.search(r" and (\d[\d,]*) queries$", sentence):
            budgets[name] = int(match[1].replace(",", ""))
    return budgets


def query_budgets(run: Run) -> dict[str, int]:
    """The most queries for one image, for each query attack that contributed to the run's rows."""
    settings = run.settings
    budgets: dict[str, int] = {}
    for cell in settings.get("cells", [settings]):
        budgets |= _recorded_budgets(cell)

    attacks = run.distinct("attack")
    preset = next((settings[key] for key in _PRESET_KEYS if settings.get(key)), None)
    if preset:
        users = settings.get("own_attacks", {})
        built_in = [name for name in _ATTACKS_WITH_PRESET_BUDGET if name not in users]
        budgets = dict.fromkeys(built_in, preset.get("queries", 0)) | budgets
    elif "all" in attacks:  # Every attack of an evaluation contributes to its worst case.
        attacks += budgets
    return {name: queries for name, queries in budgets.items() if queries and name in attacks}
