"""What a study found, in sentences."""

from collections.abc import Collection

from jaxdef.report.cells import counts, listed, rows_of
from jaxdef.report.entries import is_users, with_budgets_of
from jaxdef.report.glossary import THREAT_MODELS
from jaxdef.report.results import Row
from jaxdef.storage.runs.folder import Run


def _figure(row: Row, digits: int = 2) -> str:
    return "{:z.{d}f} (95% interval {:z.{d}f} to {:z.{d}f})".format(
        row.value, row.low, row.high, d=digits
    )


def own_attacks(run: Run) -> str:
    """Sentences on the attacks that are not the paper's, whose bounds may differ."""
    return "".join(f" {x} is {y}." for x, y in run.settings.get("own_attacks", {}).items())


def _leaders(rows: Collection[Row], value: float) -> list[str]:
    return [*dict.fromkeys(row.subject for row in rows if row.value == value)]


def _paper_radii(run: Run) -> str:
    """A sentence on the bounds of those of the paper's attacks that ran."""
    preset = run.settings.get("buzz", {})
    ran = [x for x in run.settings.get("attacks", ()) if not is_users(run, x)]
    parts = []
    if "radius" in preset and (bounded := [x for x in ran if x not in ("fgsm", "cw", "ead")]):
        parts.append(f"{preset['radius']:.3g} for {listed(bounded)}")
    if "fgsm_radius" in preset and "fgsm" in ran:
        parts.append(f"{preset['fgsm_radius']:.3g} for fgsm")
    text = f" The L∞ radius is {', and '.join(parts)}." if parts else ""
    if unbounded := [x for x in ran if x in ("cw", "ead")]:
        text += f" There is no bound on {listed(unbounded)}, whose aim is the least change."
    return text


def _defenses(run: Run) -> list[str]:
    deltas = [x for x in rows_of(run, "delta") if x.attack == "all" and x.threat_model != "all"]
    if not deltas:
        return []
    found = [*dict.fromkeys(row.threat_model for row in deltas)]
    ranked = [x for x in found if x in ("pure", "mixed", "boundary")] or found
    by_subject: dict[str, list[Row]] = {row.subject: [] for row in deltas}
    for row in deltas:
        if row.threat_model in ranked:
            by_subject[row.subject].append(row)
    subjects = (
        f"{len(by_subject)} defenses were" if len(by_subject) > 1 else f"{deltas[0].subject} was"
    )
    opening = (
        f"{subjects} attacked on {run.data}.{_paper_radii(run)} Each attack got "
        f"{counts(rows_of(run, 'defense_accuracy'))} correctly classified images.{own_attacks(run)}"
    )

    # A defense that escaped one of the threat models would look better than the others.
    worst = {
        subject: max(rows, key=lambda row: row.value)
        for subject, rows in by_subject.items()
        if len(rows) == len(ranked)
    }
    if not worst:
        return [opening]
    best = min(worst.values(), key=lambda row: row.value)
    leaders = _leaders(worst.values(), best.value)
    attackers = listed(with_budgets_of(run, x, x) for x in ranked)
    text = (
        f"δ is the accuracy lost to the defense and to the attack together. In the worst case over "
        f"{attackers} attacks, {listed(leaders)} {'share' if len(leaders) > 1 else 'has'} the "
        f"lowest: {_figure(best)}."
    )
    if "vanilla" in worst and "vanilla" not in leaders and not is_users(run, "vanilla"):
        text += f" The undefended network has {_figure(worst['vanilla'])}."
    if unranked := [x for x in by_subject if x not in worst]:
        text += f" Not all of those figures exist for {listed(unranked)}, which this leaves out."
    if others := [x for x in found if x not in ranked]:
        text += f" The tables also have {listed(others)} attacks, which this leaves out."
    return [opening, text]


def _detectors(run: Run) -> list[str]:
    rows = [row for row in rows_of(run, "auc") if row.threat_model in ("all", *THREAT_MODELS)]
    if run.command == "detection":
        chosen = run.settings["detectors"]
        rows = [x for x in rows if x[1:3] == ("all", "all") and x.subject in chosen]
    else:
        rows = [x for x in rows if x.threat_model != "white-box"] or rows
    if not rows:
        return []
    best, settings = max(rows, key=lambda row: row.value), run.settings.get("detection", {})
    radius, ran = "", run.distinct("attack", metric="auc")
    if "radius" in settings and any(x in ("pgd", "pgd-linf") and not is_users(run, x) for x in ran):
        radius = f" PGD's L∞ radius is {settings['radius']:.3g}."
    where = (
        "as a mean over threat models" if best.threat_model == "all" else "on transferred examples"
    )
    count = len({row.subject for row in rows})
    leaders = listed(f"{x}'s" for x in _leaders(rows, best.value))
    text = (
        f"{count} detector{'s were' if count > 1 else ' was'} tested on examples from {run.data}."
        f"{radius} The highest AUC, {where}, is {leaders}: {_figure(best, 3)}. "
        "An AUC of 0.5 is guessing, and 1 is perfect."
    )
    chosen = run.results.details.get("chosen", {})
    areas = [chosen.get(x.subject, {}).get("mean_validation_auc") for x in rows]
    other = ""
    if all(areas) and (first := rows[areas.index(max(areas))]) is not best:
        other = f" Validation images chose {first.subject}, which has {_figure(first, 3)}."
    own = [x for x in rows_of(run, "auc") if (x.subject, x.attack) == (best.subject, "all")]
    if own := [x for x in own if x.threat_model != "all"]:
        low = min(own, key=lambda row: row.value)
        where = f"under {low.threat_model}"
        if low.threat_model in THREAT_MODELS and not is_users(run, low.threat_model):
            where = f"where {THREAT_MODELS[low.threat_model]} ({low.threat_model})"
        text += f" The lowest AUC of {best.subject} is {_figure(low, 3)}, {where}."
    return [text + other]


def study_findings(run: Run) -> list[str]:
    paragraphs = [*_defenses(run), *_detectors(run)]
    given = [f"The {x} is {run.settings[x]}." for x in ("victim", "extractor") if x in run.settings]
    paragraphs += [" ".join(given)] if given else []
    if run.settings.get("preset") == "quick":
        paragraphs.append("The quick preset shows that everything runs. Its figures mean little.")
    elif run.settings.get("preset") == "quick with changes":
        paragraphs.append(
            "The settings that were not changed are the quick preset's, which are too small for "
            "figures that mean much."
        )
    return paragraphs
