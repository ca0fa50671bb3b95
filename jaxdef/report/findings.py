"""What a run found, in sentences."""

import re
from collections.abc import Iterable
from typing import Any

from jaxdef.report.cells import listed, rows_of
from jaxdef.report.entries import query_budgets, with_budget
from jaxdef.report.glossary import THREAT_MODELS
from jaxdef.report.results import PLAIN, Row
from jaxdef.report.study_findings import study_findings
from jaxdef.storage.runs.folder import Run

_MOST_DIGITS = 5
_CAVEAT = "A stronger attack may leave fewer images correct."
_BY_SCORES = " for scores. Unless the model is random, those follow the queries for labels."


def _percent(share: float) -> str:
    """With as many digits as it takes not to call a few images none, or most of them all."""
    digits = 1
    while 0 < share < 1 and round(100 * share, digits) in (0, 100) and digits < _MOST_DIGITS:
        digits += 1
    return f"{share:.{digits}%}"


def _share(row: Row) -> str:
    return f"{_percent(row.value)} (95% interval {row.low:.1%} to {row.high:.1%})"


def _attacks(run: Run, names: Iterable[str]) -> str:
    budgets = query_budgets(run)
    return listed(with_budget(name, budgets.get(name)) for name in names)


def _bound(settings: dict[str, Any]) -> str:
    if str(settings["eps"]).lower() == "inf":
        return "the change has no bound, so the distances are the finding"
    symbol = re.sub(r"^l(inf|\d+)$", r"L\1", settings["norm"]).replace("Linf", "L∞")
    return f"an example's distance from its image may be at most {settings['eps']} ({symbol})"


def _attacker(threat_models: Iterable[str]) -> str:
    """A user's attack may declare a threat model of its own, which we cannot explain."""
    names = dict.fromkeys(part for name in threat_models for part in name.split("+"))
    meanings = [x + (f": {THREAT_MODELS[x]}" if x in THREAT_MODELS else "") for x in names]
    return f"The threat {'models are' if len(names) > 1 else 'model is'} {'; '.join(meanings)}."


def _conditions(settings: dict[str, Any], bound: str) -> str:
    goal = "a randomly drawn wrong class" if settings.get("targeted") else "any wrong class"
    text = f"The attacker aims at {goal}. On pixels in [0, 1], {bound}."
    if settings.get("eight_bit"):
        text += " Examples are 8-bit images."
    if sources := settings.get("sources"):
        text += f" The other networks are {listed(sources)}."
    if visible := settings.get("visible_classes"):
        text += f" The model chose only among the {visible} classes that the data have."
    return text


def _weaker_attackers(run: Run) -> list[str]:
    rows = {row.attack: row for row in rows_of(run, "correct_rate")}
    sentences = [
        f"If {THREAT_MODELS[rows[name].threat_model]}, {_share(rows[name])} of {rows[name].n:,} "
        f"sampled images stay correct after {queries:,} queries"
        + (_BY_SCORES if name.endswith("score-based") else ".")
        for name, queries in run.results.details.get("apart_queries", {}).items()
    ]
    return [" ".join(sentences)] if sentences else []


def _evaluation(run: Run) -> list[str]:
    clean = rows_of(run, "clean_accuracy")[0]
    correct, wrong, abstained = (
        next(row for row in rows_of(run, metric) if row.attack == "all")
        for metric in ("correct_rate", "wrong_rate", "abstained_rate")
    )
    attacks, threat_model = run.settings["attacks"], correct.threat_model
    refusals = f", and it abstains on {_percent(abstained.value)}" if abstained.value else ""
    worst = "In the worst case for each image" if len(attacks) > 1 else "Under attack"
    found = f"{worst}, {_share(correct)} stay correct; {_percent(wrong.value)} are wrong{refusals}."
    if run.settings.get("targeted"):
        reached = next(row for row in rows_of(run, "success_rate") if row.attack == "all")
        found += f" The target was reached on {_share(reached)}."
    return [
        f"{run.settings['model']} classifies {_share(clean)} of {clean.n:,} images from {run.data} "
        f"correctly. {found}",
        f"It was attacked with {_attacks(run, attacks)}. {_attacker([threat_model])} "
        f"{_conditions(run.settings, _bound(run.settings))} {_CAVEAT}",
        *_weaker_attackers(run),
    ]


def _grid(run: Run) -> list[str]:
    worst = [x for x in rows_of(run, "correct_rate") if x.attack == "all"]
    paragraphs = []
    for subject, clean in {x.subject: x for x in rows_of(run, "clean_accuracy")}.items():
        shares = listed(f"{_percent(x.value)} at {x.threat}" for x in worst if x.subject == subject)
        paragraphs.append(
            f"{subject} classifies {_share(clean)} of {clean.n:,} images from {run.data} "
            f"correctly. In the worst case for each image, what stays correct is {shares}."
        )
    cells = run.settings["cells"]
    attacks = _attacks(run, dict.fromkeys(name for x in cells for name in x["attacks"]))
    if len({tuple(x["attacks"]) for x in cells}) > 1:
        attacks += ", though not all of them on each model and threat"
    conditions = _conditions(cells[0], "each threat bounds the change by its radius")
    attacker = _attacker(x.threat_model for x in worst)
    return [*paragraphs, f"The attacker used {attacks}. {attacker} {conditions} {_CAVEAT}"]


def findings(run: Run) -> list[str]:
    """A paragraph each."""
    if run.command == "evaluate":
        return _grid(run) if run.is_grid else _evaluation(run)
    if run.command == "train":
        row = run.results.rows[0]
        return [
            f"A {row.subject} was trained on {run.data}. It classifies {_share(row)} of {row.n:,} "
            "test images correctly. It was not attacked."
        ]
    return [] if run.command == PLAIN else study_findings(run)
