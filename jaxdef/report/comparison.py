"""Several runs side by side."""

import os
from collections.abc import Sequence
from pathlib import Path

from jaxdef.report.canvas import Plot, as_plot, new_panels
from jaxdef.report.cells import Table, cell, counts
from jaxdef.report.entries import query_budgets, with_budget
from jaxdef.report.figures import sweep_of
from jaxdef.report.findings import findings
from jaxdef.report.grids import cell_name, cells_of
from jaxdef.report.results import PLAIN
from jaxdef.storage.runs.folder import Run

_TITLES = {
    "clean_accuracy": "Clean accuracy",
    "correct_rate": "Correct under attack",
    "wrong_rate": "Wrong under attack",
    "delta": "δ (lower is better)",
    "auc": "AUC",
}


def labelled(folders: Sequence[Path], runs: Sequence[Run]) -> dict[str, Run]:
    """Each run, or each cell of a grid, by as little of its path as tells it from the others."""
    paths = [folder.resolve() for folder in folders]
    root = os.path.commonpath([path.parent for path in paths])
    return {
        path.relative_to(root).as_posix() + (f": {cell_name(x.settings)}" if run.is_grid else ""): x
        for path, run in zip(paths, runs, strict=True)
        for x in cells_of(run)
    }


def _conditions(run: Run) -> str:
    settings = run.settings
    if run.command == "evaluate":
        flags = [name.replace("_", "-") for name in ("targeted", "eight_bit") if settings.get(name)]
        attacks = [with_budget(x, query_budgets(run).get(x)) for x in settings["attacks"]]
        return ", ".join([f"{settings['norm']} {settings['eps']}", *attacks, *flags])
    return settings.get("preset") or settings.get("arch", "")


def comparison_findings(runs: dict[str, Run]) -> dict[str, str]:
    return {name: " ".join(findings(run)) for name, run in runs.items()}


def _overview(runs: dict[str, Run]) -> Table:
    rows = [
        [name, run.command, run.data, _conditions(run), str(run.seed), run.hardware["device"]]
        for name, run in runs.items()
    ]
    note = "Figures compare only where the data, the radius, the attacks and their budgets agree."
    return Table(
        "runs", "Runs", note, ["run", "command", "data", "settings", "seed", "device"], rows
    )


def _metric(runs: dict[str, Run], metric: str) -> Table | None:
    """A column a run. An evaluation has one subject, which its column already names."""
    found, budgets = {}, {}
    for name, run in runs.items():
        rows = [row for row in run.results.rows if row.metric == metric]
        rows = [row for row in rows if row.attack == "all"] or rows  # The worst case, if any.
        for row in rows:
            subject = "the model" if run.command in ("evaluate", "train") else row.subject
            attack = "" if row.attack in ("all", "none") else f", {row.attack}"
            threat = f", {row.threat}" if run.command == PLAIN and row.threat else ""
            found[subject, row.threat_model + attack + threat, name] = row
        # A study has one worst case for each threat model, and its own tables give their budgets.
        if run.command == "evaluate" and metric != "clean_accuracy":
            budgets[name] = sum(query_budgets(run).values())
    if not found:
        return None
    names = list(dict.fromkeys(key[2] for key in found))
    body = [
        [*key, *(cell(found.get((*key, name)), interval=True, digits=3) for name in names)]
        for key in dict.fromkeys(key[:2] for key in found)
    ]
    note = f"With 95% intervals, over {counts(list(found.values()))} images."
    header = ["subject", "threat model", *(with_budget(x, budgets.get(x)) for x in names)]
    return Table(metric, _TITLES[metric], note, header, body)


def comparison_tables(runs: dict[str, Run]) -> list[Table]:
    return [_overview(runs), *(table for x in _TITLES if (table := _metric(runs, x)))]


def comparison_plots(runs: dict[str, Run]) -> list[Plot]:
    swept = {name: x for name, run in runs.items() if (x := sweep_of(run)) is not None}
    if not (norms := sorted({runs[name].settings["norm"] for name in swept})):
        return []
    figure, panels = new_panels(len(norms), 5.5, 3.4)
    for axes, norm in zip(panels, norms, strict=True):
        names = [name for name in swept if runs[name].settings["norm"] == norm]
        lines = [axes.plot(*swept[x].T[:2], "o-")[0] for x in names]
        axes.set(xlabel=f"{norm} radius", ylabel="correct", ylim=(-0.02, 1.02))
        axes.legend(lines, names, frameon=False)
    caption = (
        "The share of each run's first images that stays correct, against the radius. Only a run's "
        "own radius got the whole cascade, so the others flatter the model more."
    )
    return [as_plot("radii", caption, figure)]
