"""What a study found, in sentences."""

from jaxdef.report.cells import counts, listed, rows_of
from jaxdef.report.folder import Run
from jaxdef.report.glossary import THREAT_MODELS
from jaxdef.report.results import Row


def _figure(row: Row, digits: int = 2) -> str:
    return "{:z.{d}f} (95% interval {:z.{d}f} to {:z.{d}f})".format(
        row.value, row.low, row.high, d=digits
    )


def own_attacks(run: Run) -> str:
    """Sentences on the attacks that are not the paper's, whose bounds may differ."""
    return "".join(f" {x} is {y}." for x, y in run.settings.get("own_attacks", {}).items())


def _defenses(run: Run) -> list[str]:
    rows = [row for row in rows_of(run, "delta", "all") if row.attack == "all"]
    rows = rows or [row for row in rows_of(run, "delta") if row.attack == "all"]
    if not rows:
        return []
    worst: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: row.value):
        worst[row.subject] = row
    best, vanilla = min(worst.values(), key=lambda row: row.value), worst.get("vanilla")
    found = [x for x in run.distinct("threat_model", metric="delta") if x != "all"]
    ranked = [x for x in found if x in ("pure", "mixed", "boundary")] or found
    preset, betas = run.settings.get("buzz", {}), rows_of(run, "defense_accuracy")
    radius = f", at an L∞ radius of {preset['radius']:.3g}" if "radius" in preset else ""
    if "fgsm_radius" in preset:
        radius += f" ({preset['fgsm_radius']:.3g} for fgsm; cw and ead seek the least change)"
    subjects = f"{len(worst)} defenses were" if len(worst) > 1 else f"{best.subject} was"
    sentences = [
        f"{subjects} attacked on {run.data}{radius}. Each attack got {counts(betas)} correctly "
        f"classified images.{own_attacks(run)}",
        f"δ is the accuracy lost to the defense and to the attack together. In the worst case over "
        f"{listed(ranked)} attacks, {best.subject} has the lowest: {_figure(best)}.",
    ]
    if vanilla and vanilla is not best:
        sentences[1] += f" The undefended network has {_figure(vanilla)}."
    if others := [x for x in found if x not in ranked]:
        sentences[1] += f" The tables also have {listed(others)} attacks, which this leaves out."
    return sentences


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
    radius = f" PGD's L∞ radius is {settings['radius']:.3g}." if "radius" in settings else ""
    where = (
        "as a mean over threat models" if best.threat_model == "all" else "on transferred examples"
    )
    count = len({row.subject for row in rows})
    text = (
        f"{count} detector{'s were' if count > 1 else ' was'} fitted to white-box examples from "
        f"{run.data}, and tested on other images.{radius} The highest AUC, {where}, is "
        f"{best.subject}'s: {_figure(best, 3)}. An AUC of 0.5 is guessing, and 1 is perfect."
    )
    chosen = run.results.details.get("chosen", {})
    areas = [chosen.get(x.subject, {}).get("mean_validation_auc") for x in rows]
    other = ""
    if all(areas) and (first := rows[areas.index(max(areas))]) is not best:
        other = f" Validation images chose {first.subject}, which has {_figure(first, 3)}."
    own = [x for x in rows_of(run, "auc") if (x.subject, x.attack) == (best.subject, "all")]
    if own := [x for x in own if x.threat_model != "all"]:
        low = min(own, key=lambda row: row.value)
        where = THREAT_MODELS.get(low.threat_model, "examples come from another model")
        text += f" Its worst case is {_figure(low, 3)}, where {where} ({low.threat_model})."
    return [text + other]


def study_findings(run: Run) -> list[str]:
    paragraphs = [*_defenses(run), *_detectors(run)]
    given = [f"The {x} is {run.settings[x]}." for x in ("victim", "extractor") if x in run.settings]
    paragraphs += [" ".join(given)] if given else []
    if str(run.settings.get("preset")).startswith("quick"):
        paragraphs.append("The quick preset shows that everything runs. Its figures mean little.")
    return paragraphs
