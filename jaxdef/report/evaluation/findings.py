"""The paragraphs that open an evaluation's report: what was found, and under which conditions."""

from collections.abc import Iterable

from jaxdef.report.budgets import with_budget
from jaxdef.report.evaluation.cell_labels import labelled_cells
from jaxdef.report.evaluation.columns import weaker_attacker_budgets
from jaxdef.report.evaluation.conditions import bound_sentence, shared_conditions
from jaxdef.report.evaluation.evidence import (
    explanation,
    inconclusive_sentences,
    side_work_sentences,
    strength_sentences,
)
from jaxdef.report.glossary import THREAT_MODELS
from jaxdef.report.shown import shown
from jaxdef.report.text import listed, percent, percent_with_interval, threat_of
from jaxdef.storage.runs.budgets import query_budgets
from jaxdef.storage.runs.cells import cells_of
from jaxdef.storage.runs.rows import Row
from jaxdef.storage.runs.run import Run

_CAVEAT = "A stronger attack may leave fewer images correct."


def findings(run: Run) -> list[str]:
    """A grid gets a paragraph for each model, and a single run a fuller one for its only cell."""
    paragraphs = _grid_findings(run) if run.is_grid else _single_findings(run)
    for cell, title, _ in labelled_cells(run):
        strength = inconclusive_sentences(cell) + strength_sentences(cell, with_skipped=True)
        strength += side_work_sentences(cell)
        for sentences in filter(None, [explanation(cell), strength]):
            paragraphs.append(" ".join([f"{title}.", *sentences] if title else sentences))
    return paragraphs


def _clean_sentence(run: Run, model: str, clean: Row) -> str:
    share = percent_with_interval(clean)
    text = f"{model} classifies {share} of {clean.n:,} images from {run.data} correctly"
    if before := run.where(subject=clean.subject, metric="uncompressed_accuracy"):
        text += f" after compression, and {percent(before[0].value)} before it"
    return f"{text}."


def _attack_list(run: Run, attacks: Iterable[str]) -> str:
    budgets = query_budgets(run)
    return listed(with_budget(name, budgets.get(name)) for name in attacks)


def _threat_model_sentence(threat_models: Iterable[str]) -> str:
    """Name and explain the threat models. One that a user's attack declared is only named."""
    names = dict.fromkeys(part for name in threat_models for part in name.split("+"))
    meanings = [f"{x}: {THREAT_MODELS[x]}" if x in THREAT_MODELS else x for x in names]
    opening = "The threat models are" if len(names) > 1 else "The threat model is"
    return f"{opening} {'; '.join(meanings)}."


def _conditions(run: Run, bound: str) -> str:
    """Sentences on the attacker's goal and limits."""
    is_targeted = cells_of(run)[0].settings.get("targeted")
    goal = [] if is_targeted else ["The attacker aims at any wrong class."]
    return " ".join([*goal, bound, *shared_conditions(run)])


def _worst_case_sentences(run: Run) -> str:
    def worst(metric: str) -> Row:
        return run.figures(metric, attack="all")[0]

    if worst("correct_rate").is_inconclusive:
        return "Its accuracy under attack is not known, because the evaluation is inconclusive."
    several_attacks = len(run.settings["attacks"]) > 1
    opening = "In the worst case for each image" if several_attacks else "Under attack"
    text = (
        f"{opening}, {percent_with_interval(worst('correct_rate'))} stay correct; "
        f"{percent(worst('wrong_rate').value)} are wrong"
    )
    if abstained := worst("abstained_rate").value:
        text += f", and it abstains on {percent(abstained)}"
    text += "."
    if run.settings.get("targeted"):
        text += f" The target was reached on {percent_with_interval(worst('success_rate'))}."
    return text


def _weaker_attacker_sentence(run: Run, attack: str, queries: int) -> str:
    row = run.where(attack=attack, metric="correct_rate")[0]
    text = (
        f"If {THREAT_MODELS[row.threat_model]}, {percent_with_interval(row)} of {row.n:,} sampled "
        f"images stay correct after {queries:,} queries"
    )
    if attack.endswith("score-based"):
        text += " for scores. Unless the model is random, those come after the queries for labels"
    return text + "."


def _single_findings(run: Run) -> list[str]:
    settings = run.settings
    clean = run.where(metric="clean_accuracy")[0]
    threat_model = run.figures("correct_rate", attack="all")[0].threat_model
    paragraphs = [
        f"{_clean_sentence(run, settings['model'], clean)} {_worst_case_sentences(run)}",
        f"It was attacked with {_attack_list(run, settings['attacks'])}. "
        f"{_threat_model_sentence([threat_model])} "
        f"{_conditions(run, bound_sentence(settings))} {_CAVEAT}",
    ]
    if weaker := weaker_attacker_budgets(run):
        sentences = (
            _weaker_attacker_sentence(run, name, queries) for name, queries in weaker.items()
        )
        paragraphs.append(" ".join(sentences))
    return paragraphs


def _share_at_threat(row: Row) -> str:
    share = "inconclusive" if row.is_inconclusive else percent(row.value)
    return f"{share} at {shown(threat_of(row))}"


def _grid_findings(run: Run) -> list[str]:
    worst = run.figures("correct_rate", attack="all")
    clean_rows = {row.subject: row for row in run.where(metric="clean_accuracy")}
    paragraphs = []
    for model, clean in clean_rows.items():
        shares = listed(_share_at_threat(x) for x in worst if x.subject == model)
        paragraphs.append(
            f"{_clean_sentence(run, model, clean)} In the worst case for each image, what stays "
            f"correct is {shares}."
        )
    cells = run.settings["cells"]
    attacks = _attack_list(run, dict.fromkeys(name for cell in cells for name in cell["attacks"]))
    if len({tuple(cell["attacks"]) for cell in cells}) > 1:
        attacks += ", though not all of them on each model and threat"
    threat_models = _threat_model_sentence(row.threat_model for row in worst)
    conditions = _conditions(run, "Radii are on pixels in [0, 1].")
    return [*paragraphs, f"The attacker used {attacks}. {threat_models} {conditions} {_CAVEAT}"]
