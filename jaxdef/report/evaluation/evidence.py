"""Why a defense fell, or how far its figure can be trusted, as sentences and as a table.

Each function takes a single evaluation. Older run folders hold none of this, and get nothing.
"""

from typing import Any

from jaxdef.report.evaluation.cell_labels import LabelledCell
from jaxdef.report.shown import Shown, headings
from jaxdef.report.table import Table
from jaxdef.report.text import listed, percent
from jaxdef.storage.runs.rows import Row
from jaxdef.storage.runs.run import Run

_REASONS = {
    "weak-attack": "it missed breaks that were planted in the model",
    "late-breaks": "its queries ran out too soon",
    "labels-only": "it had only labels, which say too little in this threat",
}


def _count(row: Row) -> str:
    return f"{round(row.value * row.n):,} of {row.n:,} images ({percent(row.value)})"


def inconclusive_sentences(run: Run) -> list[str]:
    """For each inconclusive attack, what it left and why that is not robust accuracy."""
    sentences = []
    for attack, kinds in run.details.get("inconclusive", {}).items():
        (row,) = run.figures("correct_rate", attack=attack)
        reasons = listed(_REASONS.get(kind, kind) for kind in kinds)
        sentences.append(
            f"{attack} is inconclusive: it left {_count(row)} correct, but {reasons}, so that is "
            "not robust accuracy."
        )
    return sentences


def _test_sentence(attack: str, test: dict[str, Any]) -> str:
    if test["result"] == "skipped":
        return f"{attack} was not tested on planted breaks, because {test['skipped']}."
    verbs = {"passed": "passed", "failed": "failed", "undecided": "neither passed nor failed"}
    return (
        f"{attack} {verbs[test['result']]} the attack test: it found {test['found']:,} of "
        f"{test['planted']:,} breaks that were planted in the model."
    )


def strength_sentences(run: Run, *, with_skipped: bool = False) -> list[str]:
    """Which standard suite ran, if any, and the evidence on whether each attack was strong."""
    sentences = list(run.details.get("protocols", {}).values())
    sentences += [
        _test_sentence(attack, test)
        for attack, test in run.details.get("attack_tests", {}).items()
        if with_skipped or test["result"] != "skipped"
    ]
    for attack, counts in run.details.get("late_breaks", {}).items():
        sentences.append(
            f"{attack} broke {counts['late']:,} images in the last three quarters of its "
            f"{counts['budget']:,} queries, so its figure holds only for that budget."
        )
    return sentences


def side_work_sentences(run: Run) -> list[str]:
    """What `auto` left out, and how to ask for it. That is for the user, and not for a caption."""
    return list(run.details.get("side_work", {}).values())


def _comparisons(run: Run) -> list[tuple[str, str]]:
    """The naive figure beside the adaptive one, and that for repeated submissions."""
    lines = []
    for naive in run.figures("naive_correct_rate"):
        (adaptive,) = run.figures("correct_rate", attack=naive.attack)
        doubt = ", which is inconclusive" if adaptive.is_inconclusive else ""
        lines.append(("a naive gradient attack", f"leaves {_count(naive)} correct"))
        lines.append((naive.attack, f"leaves {_count(adaptive)} correct{doubt}"))
    for row in run.figures("resubmitted_success_rate"):
        attacker = f"{row.attack}, submitting each example {run.details['submissions']} times"
        lines.append((attacker, f"succeeds on {_count(row)}"))
    return lines


def explanation(run: Run) -> list[str]:
    """Sentences on what was found in the model, what was done about it, and what that gained."""
    sentences = []
    if found := run.details.get("findings"):
        sentences.append(f"In the model, {'; '.join(found)}.")
    remedies = run.details.get("remedies", {})
    for name, given, broken in run.details.get("passes", ()):
        if name in remedies and broken:
            sentences.append(f"{name} broke {broken:,} of {given:,} images: {remedies[name]}.")
    if comparisons := _comparisons(run):
        sentences.append(f"In all, {'; '.join(' '.join(line) for line in comparisons)}.")
    return sentences


def explanation_table(cell: LabelledCell) -> Table | None:
    """What was found and what the attacks left, if there is anything to say."""
    lines = [("found", finding) for finding in cell.run.details.get("findings", ())]
    lines += _comparisons(cell.run)
    if not lines:
        return None
    title = f"{cell.title}: the defense" if cell.title else "The defense"
    note = "A naive attack follows the model's gradient as it is, from one random draw."
    if not cell.run.figures("naive_correct_rate"):
        note = ""
    header: list[str] = [Shown("what", "Step"), *headings("result")]
    return Table(f"defense{cell.suffix}", title, note, header, list(map(list, lines)))
