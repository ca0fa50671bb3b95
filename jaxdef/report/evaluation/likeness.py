"""Which of an evaluation's settings must agree before two of its figures can be compared.

A gate refuses a baseline that differs in them, and a comparison ranks only runs that do not.
"""

import json
from typing import Any

from jaxdef.diagnostics.corrections import NAIVE_SEARCHES

# The settings that need not agree, or that describe the images, the threat or the attacks and are
# compared as those. Any other must agree, so a new setting is compared unless it is listed here.
_FREE_SETTINGS = {
    *("model", "normalise", "own_preprocessing", "classes", "example_files"),
    *("images", "image_shape", "resize", "crop", "interpolation", "labels"),
    *("threat", "norm", "eps", "threat_settings"),
    *("attacks", "attack_kinds", "query_budgets", "allow"),
    *("batch_size", "precision", "all_steps"),
}
# The settings of `Auto`'s side work, which has no part in the worst case.
_SIDE_WORK = "side_work", "sweep_images", "apart_images"


def conditions_of(settings: dict[str, Any], seed: int) -> dict[str, Any]:
    """A cell's settings, other than the threat and the attacks, that change what a figure means."""
    conditions = {name: x for name, x in settings.items() if name not in _FREE_SETTINGS}
    conditions["allow"] = sorted(NAIVE_SEARCHES.intersection(settings.get("allow", ())))
    if settings.get("targeted"):
        conditions["the targets' seed"] = seed
    return conditions


def attacks_of(settings: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Each attack's kind and settings, whatever name and place the user gave it."""
    kinds = settings.get("attack_kinds", {})
    attacks = [
        (kinds.get(name) or name, {x: own[x] for x in own if x not in _SIDE_WORK})
        for name, own in settings["attacks"].items()
    ]
    return sorted(attacks, key=lambda attack: json.dumps(attack, sort_keys=True))
