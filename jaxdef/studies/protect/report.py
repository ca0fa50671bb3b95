"""The report of `jaxdef protect`: what each attacker leaves of the model and of the defense."""

from jaxdef.report.run_kind import RunKind
from jaxdef.report.table import Table
from jaxdef.report.text import (
    MISSING,
    figure_text,
    image_counts,
    percent,
    percent_with_interval,
    radius_text,
)
from jaxdef.storage.runs.rows import Row
from jaxdef.storage.runs.run import Run
from jaxdef.studies.buzz import tables, terms
from jaxdef.studies.buzz.scoring import NOT_BLACK_BOX
from jaxdef.studies.captions import for_a_paper
from jaxdef.studies.findings import closing_paragraphs, user_names

PROTECTED = "protected"
# What the attacker of each threat model has.
_ATTACKERS = {
    "pure": "your training data",
    "mixed": "the data, and its answers to them",
    "boundary": "a copy, and {queries:,} answers an image",
    "own-copy": "the data, your model and the design",
    "adaptive": "the checkpoint (white-box)",
}
_NOT_MEASURED = (
    "Nothing here measures larger changes, other norms, more queries, an example that is sent many "
    "times, or an attacker who sees scores, so show your users only labels. A rejection counts as "
    "a defense, and any attacker can cause one."
)


def _clean(run: Run, subject: str) -> Row | None:
    return run.row(subject, "clean", "none", "clean_accuracy")


def _left(run: Run, subject: str, threat_model: str) -> Row | None:
    """The accuracy that a threat model's strongest attack leaves, which is p − δ."""
    plain, delta = _clean(run, "vanilla"), run.row(subject, threat_model, "all", "delta")
    if not (plain and delta):
        return None
    value, low, high = (max(plain.value - x, 0) for x in (delta.value, delta.high, delta.low))
    return delta._replace(metric="accuracy", value=value, low=low, high=high)


def _strongest(run: Run, threat_model: str) -> str:
    betas = run.where(subject=PROTECTED, threat_model=threat_model, metric="defense_accuracy")
    lowest = min((x for x in betas if x.attack != "all"), key=lambda x: x.value, default=None)
    return lowest.attack if lowest else MISSING


def _verdict(run: Run) -> str:
    """What the defense costs, what it stops, and what it does not."""
    plain, clean = _clean(run, "vanilla"), _clean(run, PROTECTED)
    assert plain and clean
    text = (
        f"The defense classifies {percent(clean.value)} of clean images correctly, and the model "
        f"alone {percent(plain.value)}."
    )
    alone, kept = (_left(run, subject, "all") for subject in ("vanilla", PROTECTED))
    if alone and kept:
        text += (
            f" Under the strongest attack that lacks its weights, it keeps "
            f"{percent_with_interval(kept)}, and the model alone {percent(alone.value)}."
        )
        if kept.low <= alone.value:
            text += " So this run does not show that the defense helps."
    else:
        text += " Some attackers could not run, so there is no figure for the strongest."
    white_box = [x for name in NOT_BLACK_BOX if (x := _left(run, PROTECTED, name))]
    if white_box:
        least = percent(min(row.value for row in white_box))
        text += f" An attacker who holds its weights leaves at most {least}."
    return f"{text} The defense rests on those weights, so keep the run's folder private."


def findings(run: Run) -> list[str]:
    return [_verdict(run), _NOT_MEASURED, *closing_paragraphs(run)]


def headline_tables(run: Run) -> list[Table]:
    preset, subjects = run.settings["buzz"], ("vanilla", PROTECTED)
    rows = [["none", MISSING, *(figure_text(_clean(run, x)) for x in subjects), MISSING]]
    for name, has in _ATTACKERS.items():
        figures = (figure_text(_left(run, x, name), interval=x == PROTECTED) for x in subjects)
        rows.append([name, has.format(**preset), *figures, _strongest(run, name)])
    note = (
        "Each figure is the share of test images that are classified correctly, and on which that "
        f"attacker's strongest attack fails within L∞ {radius_text(preset['radius'])}. "
        "Only past-gates-retried submits several examples of an image. Each attack got "
        f"{image_counts(run.where(metric='defense_accuracy'))} images, and square brackets hold "
        f"95% intervals. {' '.join(findings(run))}"
    )
    header = ["attacker", "who has", "model alone", "protected", "strongest attack"]
    return [Table("protection", "Accuracy under attack", note, header, rows)]


KIND = RunKind(
    findings=findings,
    headline_tables=headline_tables,
    detail_tables=for_a_paper(lambda run: tables.headline_tables(run) + tables.detail_tables(run)),
    user_names=user_names,
    terms=terms.TERMS,
    compared_metrics={"delta": "δ (lower is better)"},
)
