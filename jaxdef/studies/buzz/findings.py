"""The paragraphs that open a BUZZ study's report: what was attacked, and which defense did best."""

from jaxdef.report.text import image_counts, listed, percent
from jaxdef.storage.runs.rows import Row
from jaxdef.storage.runs.run import Run
from jaxdef.studies.buzz.scoring import NOT_BLACK_BOX, PAPERS_THREAT_MODELS
from jaxdef.studies.buzz.tables import strongest_attack, with_budgets_of
from jaxdef.studies.findings import (
    closing_paragraphs,
    is_users,
    tied_with,
    user_attacks_note,
    value_with_interval,
)

_UNBOUNDED_ATTACKS = "cw", "ead"


def findings(run: Run) -> list[str]:
    deltas = [x for x in run.where(metric="delta", attack="all") if x.threat_model != "all"]
    paragraphs = [_setup_paragraph(run, deltas), _ranking_paragraph(run, deltas)] if deltas else []
    return [text for text in paragraphs if text] + closing_paragraphs(run)


def radii_note(run: Run) -> str:
    """Sentences to append, on the bounds of the study's own attacks that ran."""
    preset = run.settings.get("buzz", {})
    attacks = [name for name in run.settings.get("attacks", ()) if not is_users(run, name)]
    iterative = [name for name in attacks if name not in ("fgsm", *_UNBOUNDED_ATTACKS)]
    unbounded = [name for name in attacks if name in _UNBOUNDED_ATTACKS]
    radii = []
    if "radius" in preset and iterative:
        radii.append(f"{preset['radius']:.3g} for {listed(iterative)}")
    if "fgsm_radius" in preset and "fgsm" in attacks:
        radii.append(f"{preset['fgsm_radius']:.3g} for fgsm")
    text = f" The L∞ radius is {', and '.join(radii)}." if radii else ""
    if unbounded:
        text += f" There is no bound on {listed(unbounded)}, whose aim is the least change."
    return text


def _setup_paragraph(run: Run, deltas: list[Row]) -> str:
    count = len({row.subject for row in deltas})
    subjects = f"{count} defenses were" if count > 1 else f"{deltas[0].subject} was"
    images = image_counts(run.where(metric="defense_accuracy"))
    return (
        f"{subjects} attacked on {run.data}.{radii_note(run)} Each attack got {images} correctly "
        f"classified images.{user_attacks_note(run)}"
    )


def _ranking_paragraph(run: Run, deltas: list[Row]) -> str | None:
    """Which defense has the lowest δ in its worst threat model, among the black-box ones."""
    threat_models = list(dict.fromkeys(row.threat_model for row in deltas))
    ranked = [name for name in threat_models if name not in NOT_BLACK_BOX] or threat_models
    required = {name for name in ranked if name in PAPERS_THREAT_MODELS} or {*ranked}

    # Rank only the defenses that met each of the required ones, since others would look too good.
    worst: dict[str, Row] = {}
    incomplete = []
    for subject in dict.fromkeys(row.subject for row in deltas):
        rows = [row for row in deltas if row.subject == subject and row.threat_model in ranked]
        if required <= {row.threat_model for row in rows}:
            worst[subject] = max(rows, key=lambda row: row.value)
        else:
            incomplete.append(subject)
    if not worst:
        return None

    best = min(worst.values(), key=lambda row: row.value)
    leaders = tied_with(best, worst.values())
    attackers = listed(with_budgets_of(run, name, name) for name in ranked)
    text = (
        "δ is the accuracy lost to the defense and to the attack together. In the worst case over "
        f"{attackers} attacks, {listed(leaders)} {'share' if len(leaders) > 1 else 'has'} the "
        f"lowest: {value_with_interval(best)}."
    )
    if len(leaders) == 1 and run.row(best.subject, "all", "all", "defense_accuracy"):
        text += f" The strongest attack on it is {strongest_attack(run, best.subject)}."
    papers = run.where(threat_model="all", metric="paper_delta")
    if (first := min(papers, key=lambda row: row.value, default=None)) and first.value < best.value:
        text += (
            f" The paper's attacks alone would give {first.subject} the lowest, at "
            f"{percent(first.value)}."
        )
    if "vanilla" in worst and "vanilla" not in leaders and not is_users(run, "vanilla"):
        text += f" The undefended network has {value_with_interval(worst['vanilla'])}."
    if incomplete:
        text += f" Not all of those figures exist for {listed(incomplete)}, which this leaves out."
    if others := [name for name in threat_models if name not in ranked]:
        text += f" The tables also have {listed(others)} attacks, which this leaves out."
    return text
