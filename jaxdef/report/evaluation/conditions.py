"""What the attacker was allowed, in words. Findings, captions and comparisons all quote these."""

from typing import Any

from jaxdef.report.text import MASKED, listed, norm_text
from jaxdef.storage.runs.run import Run

# What the radius limits in each built-in threat.
_BOUNDS = {
    "linf": "Each pixel value in [0, 1] may change by at most {eps} (L∞).",
    "l0": "At most {eps} pixels may change, each by any amount (L0).",
    "patch": "One square of {eps}×{eps} pixels may change, anywhere and by any amount.",
}
_OTHER_BOUND = "On pixels in [0, 1], the change may measure at most {eps} ({norm})."
_NO_BOUND = "The change has no bound, so the distances ({norm}) are the main result."


def bound_sentence(settings: dict[str, Any]) -> str:
    """How far an image may move in one cell."""
    eps, norm = str(settings["eps"]), settings["norm"].removeprefix(MASKED)
    text = _NO_BOUND if eps.lower() == "inf" else _BOUNDS.get(norm, _OTHER_BOUND)
    text = text.format(eps=eps, norm=norm_text(norm))
    if mask := settings.get("threat_settings", {}).get("masked_to"):
        text += f" A mask confines the change to {mask['extent']}."
    return text


def condition_sentences(settings: dict[str, Any]) -> list[str]:
    """Sentences on a cell's other settings that change what a figure means."""
    sentences = []
    if settings.get("targeted"):
        sentences.append("The attacks aimed at a randomly drawn wrong class.")
    if survive := settings.get("survive"):
        quality = survive.removeprefix("jpeg:")
        sentences.append(
            f"Clean and attacked images were judged after JPEG at quality {quality}. "
            "The bound applies to the 8-bit image before compression."
        )
    elif settings.get("eight_bit"):
        sentences.append("Examples are 8-bit images.")
    if sources := settings.get("sources"):
        sentences.append(f"The attacker's own networks are {listed(sources)}.")
    if visible := settings.get("visible_classes"):
        sentences.append(f"The model chose only among the {visible} classes that the data have.")
    return sentences


def shared_conditions(run: Run) -> list[str]:
    """The sentences of `condition_sentences` that hold in all of an evaluation's cells."""
    first, *others = map(condition_sentences, run.settings.get("cells", [run.settings]))
    return [sentence for sentence in first if all(sentence in x for x in others)]


def selection_note(run: Run) -> str:
    """Sentences to append to the note of a table of rows that were selected from any run."""
    sentences = [f"The images are from {run.data}."] if run.data else []
    if any(row.threat for row in run.rows):
        sentences += shared_conditions(run)
    return "".join(f" {sentence}" for sentence in sentences)
