"""The tables and plots that set several runs side by side, for `jaxdef report A B ...`."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxdef.report.best import with_best
from jaxdef.report.budgets import with_budget
from jaxdef.report.evaluation.conditions import condition_sentences
from jaxdef.report.evaluation.figures import sweep_of
from jaxdef.report.evaluation.likeness import attacks_of, conditions_of
from jaxdef.report.kinds import all_kinds
from jaxdef.report.plot import Plot, as_plot, new_panels, show_shares
from jaxdef.report.shown import headings, shown
from jaxdef.report.spelling import spelled_table
from jaxdef.report.table import Table
from jaxdef.report.text import (
    cell_title,
    figure_text,
    image_counts,
    listed,
    radius_label,
    threat_of,
)
from jaxdef.storage.runs.budgets import query_budgets
from jaxdef.storage.runs.cells import PAIRED, cells_of
from jaxdef.storage.runs.rows import PLAIN, Row
from jaxdef.storage.runs.run import Run

_BOLD_NOTE = "The best is in bold, among runs with the same data, threat and attacks."


def labelled(folders: Sequence[Path], runs: Sequence[Run]) -> dict[str, Run]:
    """Label each run by the part of its path that differs, and split grids into their cells."""
    paths = [folder.resolve() for folder in folders]
    root = os.path.commonpath([path.parent for path in paths])
    found = {}
    for path, run in zip(paths, runs, strict=True):
        label = path.relative_to(root).as_posix()
        for cell in cells_of(run):
            found[f"{label}: {cell_title(cell.rows[0])}" if run.is_grid else label] = cell
    return found


def _main_settings(run: Run) -> str:
    settings = run.settings
    if run.command != "evaluate":
        return settings.get("preset") or settings.get("arch", "")
    budgets = query_budgets(run)
    attacks = [with_budget(name, budgets.get(name)) for name in settings["attacks"]]
    flags = [name.replace("_", "-") for name in ("targeted", "eight_bit") if settings.get(name)]
    if settings.get("survive"):
        flags.append(f"survive {settings['survive']}")
    return ", ".join([shown(threat_of(run.rows[0])), *attacks, *flags])


def _overview(runs: dict[str, Run]) -> Table:
    header = headings("run", "command", "data", "settings", "seed", "device")
    rows = [
        [label, run.command, run.data, _main_settings(run), str(run.seed), run.hardware["device"]]
        for label, run in runs.items()
    ]
    note = "Figures compare only where the data, the radius, the attacks and their budgets agree."
    return Table("runs", "Runs", note, header, rows)


def _measurement(run: Run) -> str:
    """Text that is equal for two runs whose figures can be ranked."""
    settings = run.settings
    if run.command != "evaluate":
        return str([run.command, run.data, *map(settings.get, ("buzz", "detection", "attacks"))])
    threat = settings.get("threat_settings")
    # Published models each crop the same photos in their own way, so their pixels may differ.
    pixels = None if "own_preprocessing" in settings else run.arrays_in(PAIRED).get("pixels")
    images = run.data if pixels is None else hash(pixels.tobytes())
    return str([images, threat, attacks_of(settings), conditions_of(settings, run.seed)])


def _as_rival(row: Row, run: Run) -> Row:
    """The row, with all that must agree in its `threat`, so that `with_best` can see it."""
    return row._replace(threat=str([row.norm, row.eps, _measurement(run)]))


def _threats_note(runs: Sequence[Run]) -> list[str]:
    """Sentences on the data and the threats of these runs."""
    sentences = [f"The images are from {listed(dict.fromkeys(run.data for run in runs))}."]
    threats = [shown(threat_of(run.rows[0])) for run in runs if run.rows[0].threat]
    if threats:
        sentences.append(f"Attacks are at {listed(dict.fromkeys(threats))}, on pixels in [0, 1].")
    return sentences


def _evaluations_table(runs: dict[str, Run]) -> Table:
    """A line for each evaluation, named by its model, or by its label if that is not enough."""
    uses = Counter(cell_title(run.rows[0]) for run in runs.values())
    rows, figures = [], []
    notes: dict[str, list[str]] = {}
    for label, run in runs.items():
        (clean,), budgets = run.where(metric="clean_accuracy"), query_budgets(run)
        (worst,) = run.figures("correct_rate", attack="all")
        name = worst.subject if uses[cell_title(worst)] == 1 else label
        attacks = ", ".join(with_budget(x, budgets.get(x)) for x in run.settings["attacks"])
        pair = _as_rival(clean, run), _as_rival(worst, run)
        texts = [figure_text(row, interval=True, digits=3) for row in pair]
        rows.append([name, threat_of(worst), *texts, attacks, worst.threat_model])
        figures.append(worst)
        for sentence in condition_sentences(run.settings):
            notes.setdefault(sentence, []).append(name)
    note = [
        f"On {image_counts(figures)} images, with 95% intervals.",
        *_threats_note([*runs.values()]),
    ]
    note += [
        x if len(names) == len(runs) else f"{listed(names)}: {x}" for x, names in notes.items()
    ]
    header = headings("model", "threat", "clean", "robust", "attacks", "threat model")
    table = Table("robust-accuracy", "Robust accuracy", " ".join(note), header, rows, 2)
    return with_best(table._replace(bold_note=_BOLD_NOTE))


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
        lines[subject, ", ".join(conditions)] = _as_rival(row, run)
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
    note = [f"With 95% intervals, over {image_counts(rows)} images."]
    note += _threats_note([runs[label] for label in columns]) if columns else []
    header = [
        *headings("subject", "threat model"),
        *(_heading(x, runs[x], metric) for x in columns),
    ]
    table = with_best(Table(metric, title, " ".join(note), header, body, 2, bold_note=_BOLD_NOTE))
    for label in columns:
        table = spelled_table(runs[label], table)
    return table


def comparison_tables(runs: dict[str, Run]) -> list[Table]:
    """An overview of the runs, and then their figures.

    Evaluations share one table, and get another of wrong answers if a model abstains. With other
    runs among them, each compared metric gets a table.
    """
    if all(run.command == "evaluate" for run in runs.values()):
        tables = [_overview(runs), _evaluations_table(runs)]
        if any(row.value for run in runs.values() for row in run.figures("abstained_rate")):
            tables.append(_metric_table(runs, "wrong_rate", "Wrong under attack"))
        return tables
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
        axes.set_xlabel(radius_label(norm))
        show_shares(axes, "Accuracy")
        axes.legend(lines, list(by_norm[norm]), frameon=False)
    caption = (
        "The share of each run's first images that stays correct, against the radius. Only a run's "
        "own radius got the whole cascade, so the others overstate the model's accuracy more."
    )
    return [as_plot("radii", caption, figure)]
