"""What both studies' reports say in the same way, about figures, presets and users' entries."""

from collections.abc import Iterable

from jaxdef.report.glossary import UserName
from jaxdef.report.metrics import is_share
from jaxdef.report.text import percent_with_interval
from jaxdef.storage.runs.rows import Row
from jaxdef.storage.runs.run import Run

_PRESET_CAVEATS = {
    "quick": "The quick preset shows that everything runs. Its figures mean little.",
    "quick with changes": "The settings that were not changed are the quick preset's, which are "
    "too small for figures that mean much.",
}


def is_users(run: Run, name: str) -> bool:
    """Whether the run records that a defense, detector, attack or threat model is the user's.

    Such a name may be that of a built-in entry, so the report must not describe it as one.
    """
    return name in run.settings.get("own_names", ()) or name in run.settings.get("own_attacks", ())


def user_names(run: Run) -> list[UserName]:
    """The names in a study's rows that the glossary must not define."""
    names = {
        name
        for row in run.rows
        for name in (row.subject, row.threat_model, row.attack)
        if is_users(run, name)
    }
    names |= {f"{name}-targeted" for name in names}
    if "own_names" not in run.settings:
        # In an older run, only a figure from the paper proves that a subject is built in.
        built_in = {row.subject for row in run.rows if row.paper is not None}
        names |= {row.subject for row in run.rows} - built_in
    return [UserName(name) for name in names]


def user_attacks_note(run: Run) -> str:
    """Sentences to append to a note, on the user's attacks, whose bounds may not be the paper's."""
    descriptions = run.settings.get("own_attacks", {})
    return "".join(f" {name} is {description}." for name, description in descriptions.items())


def value_with_interval(row: Row, digits: int = 2) -> str:
    if is_share(row.metric):
        return percent_with_interval(row)
    value, low, high = (f"{x:z.{digits}f}" for x in (row.value, row.low, row.high))
    return f"{value} (95% interval {low} to {high})"


def tied_with(best: Row, rows: Iterable[Row]) -> list[str]:
    """The subjects whose figure equals the best one."""
    return list(dict.fromkeys(row.subject for row in rows if row.value == best.value))


def closing_paragraphs(run: Run) -> list[str]:
    """Which models the user supplied, and a caveat if the preset is too small to mean much."""
    settings = run.settings
    paragraphs = []
    models = [f"The {x} is {settings[x]}." for x in ("victim", "extractor") if x in settings]
    if models:
        paragraphs.append(" ".join(models))
    if settings.get("preset") in _PRESET_CAVEATS:
        paragraphs.append(_PRESET_CAVEATS[settings["preset"]])
    return paragraphs
