"""Updating the names in an older run as it is read. Its files are not changed.

| What | Old name | Read as |
|---|---|---|
| The threat model of Square, CG-Attack, and `auto` where it ran Square | boundary | score-based |
| The BUZZ study's attacker who trains a BUZZ of their own | adaptive | own-buzz |
| Its δ and lead over all black-box attackers | worst_delta, worst_lead | delta, lead |
| Its δ over the paper's three threat models | delta | paper_delta |
| The detection study's analysis of other inputs | readings | published-inputs |
| A grid's model, in its cell's settings | as the user wrote it | as its rows have it |
"""

from collections.abc import Collection

from jaxdef.storage.runs.rows import subject_name
from jaxdef.storage.runs.run import Run


def _rename_threat_model(run: Run, old: str, new: str, attacks: Collection[str]) -> None:
    run.rows = [
        row._replace(threat_model=new) if row.threat_model == old and row.attack in attacks else row
        for row in run.rows
    ]


def _rename_in_setting(run: Run, setting: str, old: str, new: str) -> None:
    if old in run.settings.get(setting, ()):
        run.settings[setting] = [new if name == old else name for name in run.settings[setting]]


def _score_based_attacks(run: Run) -> set[str]:
    """The attacks of an old evaluation that used scores.

    They are recognised by their fields, since a user may have renamed them: `initial_area` is
    Square's, `flow` is CG-Attack's, and `sweep_images` is `auto`'s.
    """
    ran_square = any("square" in name for name, *_ in run.details.get("passes", ()))
    return {
        name
        for name, fields in run.settings["attacks"].items()
        if "initial_area" in fields or "flow" in fields or ("sweep_images" in fields and ran_square)
    }


def _migrate_evaluation(run: Run) -> None:
    subjects = run.distinct("subject")
    for cell in run.settings.get("cells", ()):
        if cell["model"] not in subjects:
            cell["model"] = subject_name(cell["model"])
    # These settings were added together with the name "score-based".
    if "threat" in run.settings or "cells" in run.settings:
        return
    if attacks := _score_based_attacks(run):
        _rename_threat_model(run, "boundary", "score-based", {*attacks, "all"})


def _widen_overall_figures(run: Run) -> None:
    """Make the BUZZ study's threat model `all` cover every black-box attacker, and not three."""
    black_box = set(run.distinct("threat_model", metric="delta")) - {"all", "white-box", "adaptive"}
    # A run with added attacks has its `paper_delta` already.
    is_papers = not (run.settings.get("own_attacks") or run.where(metric="paper_delta"))
    replaced = {"worst_delta", "lead"} if run.where(metric="worst_lead") else {"worst_delta"}
    rows = []
    for row in run.rows:
        if row.threat_model != "all":
            rows.append(row)
        elif row.metric in ("delta", "defense_accuracy", "worst_case_accuracy"):
            parts = run.where(subject=row.subject, attack="all", metric=row.metric)
            parts = [row, *(x for x in parts if x.threat_model in black_box)]
            worst = (max if row.metric == "delta" else min)(parts, key=lambda x: x.value)
            rows.append(worst._replace(threat_model="all", paper=None))
            if row.metric == "delta" and is_papers and len(black_box) > 3:
                rows.append(row._replace(metric="paper_delta"))
        elif row.metric not in replaced:
            rows.append(row._replace(metric="lead") if row.metric == "worst_lead" else row)
    run.rows = rows


def migrate(run: Run) -> None:
    """Replace old names by today's, in place. A run that has none is left as it is."""
    if run.command == "evaluate":
        _migrate_evaluation(run)
        return
    if run.command == "detection":
        _rename_threat_model(run, "boundary", "score-based", ("cg", "cg-untrained"))
        _rename_in_setting(run, "analyses", "readings", "published-inputs")
    if "adaptive" in run.settings.get("threat_models", ()):
        _rename_threat_model(run, "adaptive", "own-buzz", run.distinct("attack"))
        _rename_in_setting(run, "threat_models", "adaptive", "own-buzz")
    # That setting was added when `all` was widened.
    if run.command == "buzz" and "own_draws" not in run.settings.get("buzz", ()):
        _widen_overall_figures(run)
