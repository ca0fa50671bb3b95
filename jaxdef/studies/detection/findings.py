"""The paragraphs that open a detection study's report: which detector did best, and where not."""

from jaxdef.report.glossary import THREAT_MODELS
from jaxdef.report.text import listed
from jaxdef.storage.runs.rows import Row
from jaxdef.storage.runs.run import Run
from jaxdef.studies.detection.terms import TERMS
from jaxdef.studies.findings import closing_paragraphs, is_users, tied_with, value_with_interval

_THREAT_MODELS = {**THREAT_MODELS, **TERMS.threat_models}


def findings(run: Run) -> list[str]:
    detectors = run.settings["detectors"]
    means = run.where(metric="auc", threat_model="all", attack="all")
    means = [row for row in means if row.subject in detectors]
    if not means:
        return closing_paragraphs(run)
    best = max(means, key=lambda row: row.value)
    paragraph = best_detector_paragraph(run, means, "as a mean over threat models")
    paragraph += _weakest_setting_note(run, best.subject) + _validation_note(run, means, best)
    return [paragraph, *closing_paragraphs(run)]


def radius_note(run: Run) -> str:
    """A sentence to append, on the bound of the study's own PGD, if that ran."""
    preset, attacks = run.settings.get("detection", {}), run.distinct("attack", metric="auc")
    ran_pgd = any(name in ("pgd", "pgd-linf") and not is_users(run, name) for name in attacks)
    return f" PGD's L∞ radius is {preset['radius']:.3g}." if "radius" in preset and ran_pgd else ""


def best_detector_paragraph(run: Run, aucs: list[Row], measured: str) -> str:
    """Which of these rows has the highest AUC. `measured` says what kind of AUC they are."""
    count = len({row.subject for row in aucs})
    detectors = f"{count} detectors were" if count > 1 else "1 detector was"
    text = f"{detectors} tested on examples from {run.data}.{radius_note(run)}"
    best = max(aucs, key=lambda row: row.value)
    leaders = listed(f"{subject}'s" for subject in tied_with(best, aucs))
    return (
        f"{text} The highest AUC, {measured}, is {leaders}: {value_with_interval(best, 3)}. "
        "An AUC of 0.5 is guessing, and 1 is perfect."
    )


def _weakest_setting_note(run: Run, detector: str) -> str:
    """A sentence to append, on the threat model in which a detector does worst."""
    rows = run.where(metric="auc", subject=detector, attack="all")
    rows = [row for row in rows if row.threat_model != "all"]
    if not rows:
        return ""
    lowest = min(rows, key=lambda row: row.value)
    name = lowest.threat_model
    if name in _THREAT_MODELS and not is_users(run, name):
        where = f"where {_THREAT_MODELS[name]} ({name})"
    else:
        where = f"under {name}"
    return f" The lowest AUC of {detector} is {value_with_interval(lowest, 3)}, {where}."


def _validation_note(run: Run, means: list[Row], best: Row) -> str:
    """A sentence to append if the validation images prefer another detector than the test's."""
    chosen = run.details.get("chosen", {})
    validation_aucs = [chosen.get(row.subject, {}).get("mean_validation_auc") for row in means]
    if not all(validation_aucs):
        return ""
    preferred = means[validation_aucs.index(max(validation_aucs))]
    if preferred is best:
        return ""
    figure = value_with_interval(preferred, 3)
    return f" Validation images chose {preferred.subject}, which has {figure}."
