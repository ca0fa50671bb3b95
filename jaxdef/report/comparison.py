"""The tables and plots that set several runs side by side, for `jaxdef report A B ...`."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxdef.report.budgets import with_budget
from jaxdef.report.evaluation.figures import sweep_of
from jaxdef.report.kinds import all_kinds
from jaxdef.report.plot import SHARE_LIMITS, Plot, as_plot, new_panels
from jaxdef.report.table import Table
from jaxdef.report.text import figure_text, image_counts
from jaxdef.storage.runs.budgets import query_budgets
from jaxdef.storage.runs.cells import cell_name, cells_of
from jaxdef.storage.runs.rows import PLAIN, Row
from jaxdef.storage.runs.run import Run


def labelled(folders: Sequence[Path], runs: Sequence[Run]) -> dict[str, Run]:
    """Label each run by the part of its path that differs, and split grids into their cells."""
    paths = [folder.resolve() for folder in folders]
    root = os.path.commonpath([path.parent for path in paths])
    found = {}
    for path, run in zip(paths, runs, strict=True):
        label = path.relative_to(root).as_posix()
        for cell in cells_of(run):
            found[f"{label}: {cell_name(cell.settings)}" if run.is_grid else label] = cell
    return found


def _main_settings(run: Run) -> str:
    settings = run.settings
    if run.command != "evaluate":
        return settings.get("preset") or settings.get("arch", "")
    budgets = query_budgets(run)
    attacks = [with_budget(name, budgets.get(name)) for name in settings["attacks"]]
    flags = [name.replace("_", "-") for name in ("targeted", "eight_bit") if settings.get(name)]
    return ", ".join([f"{settings['norm']} {settings['eps']}", *attacks, *flags])


def _overview(runs: dict[str, Run]) -> Table:
    header = ["run", "command", "data", "settings", "seed", "device"]
    rows = [
        [label, run.command, run.data, _main_settings(run), str(run.seed), run.hardware["device"]]
        for label, run in runs.items()
    ]
    note = "Figures compare only where the data, the radius, the attacks and their budgets agree."
    return Table("runs", "Runs", note, header, rows)


def _lines(run: Run, metric: str) -> dict[tuple[str, str], Row]:
    """A run's rows for one metric, keyed by the two labels of their line in the table.

    If there are worst cases over all attacks, only those are kept.
    """
    lines = {}
    for row in run.figures(metric, attack="all") or run.figures(metric):
        # These runs have one subject each, and should share a line whatever its name.
        subject = "the model" if run.command in ("evaluate", "train") else row.subject
        conditions = [row.threat_model]
        if row.attack not in ("all", "none"):
            conditions.append(row.attack)
        if run.command == PLAIN and row.threat:
            conditions.append(row.threat)
        lines[subject, ", ".join(conditions)] = row
    return lines


def _heading(label: str, run: Run, metric: str) -> str:
    """A run's label, with an evaluation's total query budget.

    A study has a budget for each threat model, which its own tables give.
    """
    if run.command != "evaluate" or metric == "clean_accuracy":
        return label
    return with_budget(label, sum(query_budgets(run).values()))


def _metric_table(runs: dict[str, Run], metric: str, title: str) -> Table:
    """One metric, with a column for each run that has it."""
    columns = {label: _lines(run, metric) for label, run in runs.items()}
    columns = {label: lines for label, lines in columns.items() if lines}
    body = [
        [*line, *(figure_text(x.get(line), interval=True, digits=3) for x in columns.values())]
        for line in dict.fromkeys(line for lines in columns.values() for line in lines)
    ]
    rows = [row for lines in columns.values() for row in lines.values()]
    note = f"With 95% intervals, over {image_counts(rows)} images."
    header = ["subject", "threat model", *(_heading(x, runs[x], metric) for x in columns)]
    return Table(metric, title, note, header, body)


def comparison_tables(runs: dict[str, Run]) -> list[Table]:
    """An overview of the runs, and a table for each compared metric that any of them has."""
    titles: dict[str, str] = {}
    for kind in all_kinds().values():
        titles.update(kind.compared_metrics)
    tables = [_metric_table(runs, metric, title) for metric, title in titles.items()]
    return [_overview(runs), *(table for table in tables if table.rows)]


def comparison_plots(runs: dict[str, Run]) -> list[Plot]:
    """Accuracy against radius, for the runs that have a sweep, with a panel for each norm."""
    by_norm: dict[str, dict[str, np.ndarray]] = {}
    for label, run in runs.items():
        sweep = sweep_of(run)
        if sweep is not None:
            by_norm.setdefault(run.settings["norm"], {})[label] = sweep
    if not by_norm:
        return []
    figure, panels = new_panels(len(by_norm), 5.5, 3.4)
    for axes, norm in zip(panels, sorted(by_norm), strict=True):
        lines = []
        for sweep in by_norm[norm].values():
            radii, correct = sweep.T[:2]
            lines += axes.plot(radii, correct, "o-")
        axes.set(xlabel=f"{norm} radius", ylabel="correct", ylim=SHARE_LIMITS)
        axes.legend(lines, list(by_norm[norm]), frameon=False)
    caption = (
        "The share of each run's first images that stays correct, against the radius. Only a run's "
        "own radius got the whole cascade, so the others overstate the model's accuracy more."
    )
    return [as_plot("radii", caption, figure)]
