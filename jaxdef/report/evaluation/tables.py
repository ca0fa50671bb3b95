"""An evaluation's tables: those of each cell, and a grid's summary across its cells."""

from typing import Any

from jaxdef.report.budgets import with_budget
from jaxdef.report.evaluation.cell_labels import LabelledCell, labelled_cells
from jaxdef.report.evaluation.columns import COLUMNS, weaker_attacker_budgets
from jaxdef.report.evaluation.evidence import (
    explanation_table,
    inconclusive_sentences,
    strength_sentences,
)
from jaxdef.report.layouts import pivot
from jaxdef.report.table import Table
from jaxdef.report.text import MISSING, figure_text, image_counts
from jaxdef.storage.runs.budgets import query_budgets
from jaxdef.storage.runs.cells import cells_of
from jaxdef.storage.runs.run import Run


def headline_tables(run: Run) -> list[Table]:
    """A grid's summary or a single run's tables, and then what was found in each defense."""
    tables = _summary_tables(run) if run.is_grid else _cell_tables(run)
    return tables + [x for x in map(explanation_table, labelled_cells(run)) if x is not None]


def detail_tables(run: Run) -> list[Table]:
    """The cells' tables, unless they are the headline."""
    return _cell_tables(run) if run.is_grid else []


def _conditions(settings: dict[str, Any]) -> list[str]:
    """Sentences on the settings that change what a figure means."""
    sentences = []
    if settings.get("targeted"):
        sentences.append("The attacks aimed at a random wrong class.")
    if settings.get("eight_bit"):
        sentences.append("Examples are 8-bit images.")
    return sentences


def _cell_tables(run: Run) -> list[Table]:
    tables = []
    for cell in labelled_cells(run):
        tables.append(_attacks_table(cell))
        if cell.run.details.get("passes"):
            tables.append(_cascade_table(cell))
    return tables


def _attacks_table(cell: LabelledCell) -> Table:
    """The main table, with a line for each attack and the columns in `COLUMNS`."""
    run, first_row = cell.run, cell.run.rows[0]
    attacks = run.distinct("attack")
    title = (
        cell.title or f"{first_row.subject} at {run.settings['norm']} radius {run.settings['eps']}"
    )
    table = Table(f"evaluation{cell.suffix}", title, "", [], [[] for _ in attacks])
    notes = [
        f"Shares of {first_row.n:,} images, with 95% intervals; the worst case is taken image by "
        "image."
    ]
    for column in COLUMNS:
        texts = [column.text(run, attack) for attack in attacks]
        if column.optional and all(text == MISSING for text in texts):
            continue
        table = table.with_column(column.heading, texts)
        if column.note:
            notes.append(column.note)

    notes += _conditions(run.settings) + inconclusive_sentences(run) + strength_sentences(run)
    for attack, queries in weaker_attacker_budgets(run).items():
        images = run.where(attack=attack)[0].n
        notes.append(
            f"{attack} ran on {images:,} of the images, with {queries:,} queries of its own."
        )
    for attack, counts in run.details.get("refused_queries", {}).items():
        refused, made = counts["refused"], counts["made"]
        notes.append(f"The model refused {refused:,} of {attack}'s {made:,} queries.")
    return table._replace(note=" ".join(notes))


def _cascade_table(cell: LabelledCell) -> Table:
    """How many images each attack of a cascade got, and how many it broke."""
    title = f"{cell.title}: the cascade" if cell.title else "The cascade"
    note = "Each attack gets the images that those above it left unbroken."
    rows = [
        [name, f"{given:,}", f"{broken:,}"] for name, given, broken in cell.run.details["passes"]
    ]
    table = Table(f"passes{cell.suffix}", title, note, ["attack", "images", "broken"], rows)
    if remedies := cell.run.details.get("remedies"):
        return table.with_column("method", [remedies.get(name, MISSING) for name, *_ in rows])
    return table


def _summary_tables(grid: Run) -> list[Table]:
    cells = cells_of(grid)
    tables = [_worst_cases_table(grid, cells)]
    attacks = {row.attack for row in grid.figures("correct_rate")} - {"all"}
    if len(attacks) > 1:
        tables.append(_each_attack_table(grid, cells))
    if cells[0].settings["targeted"]:
        tables.append(_targets_table(grid, cells))
    return tables


def _with_budget_column(table: Table, cells: list[Run]) -> Table:
    """Add each model's query budgets to a table with a line for each model, if there are any."""
    budgets: dict[str, dict[str, int]] = {row[0]: {} for row in table.rows}
    for cell in cells:
        budgets[cell.rows[0].subject] |= query_budgets(cell)
    if not any(budgets.values()):
        return table
    texts = [
        "; ".join(f"{attack} {queries:,}" for attack, queries in of_model.items()) or MISSING
        for of_model in budgets.values()
    ]
    return table.with_column("query budget", texts)


def _worst_cases_table(grid: Run, cells: list[Run]) -> Table:
    """Accuracy under all attacks together, with models down and threats across."""
    worst = grid.figures("correct_rate", attack="all")
    clean = {row.subject: row for row in grid.where(metric="clean_accuracy")}
    by_threat = pivot(worst, "subject", "threat", digits=3)
    header = ["model", "clean", *by_threat.header[1:]]
    rows = [
        [subject, figure_text(clean[subject], interval=True, digits=3), *figures]
        for subject, *figures in by_threat.rows
    ]
    notes = [
        f"Shares of {image_counts(worst)} images, with 95% intervals. An image counts as correct "
        "only if it stays so under every attack.",
        *_conditions(cells[0].settings),
    ]
    if any(MISSING in row for row in rows):
        notes.append("A dash marks a figure that was withheld; the warnings say why.")
    if any(row.is_inconclusive for row in worst):
        notes.append("An inconclusive figure is not robust accuracy; the warnings say why.")
    if len({tuple(cell.settings["attacks"]) for cell in cells}) > 1:
        notes.append("Not every attack ran in every cell, and fewer attacks flatter a model.")
    table = Table("grid", "Correct under attack", " ".join(notes), header, rows)
    return _with_budget_column(table, cells)


def _each_attack_table(grid: Run, cells: list[Run]) -> Table:
    """Accuracy under each attack alone, with cells down and attacks across."""
    rows = [row for row in grid.figures("correct_rate") if row.attack != "all"]
    by_attack = pivot(rows, ("subject", "threat"), "attack", digits=3)
    budgets = [query_budgets(cell) for cell in cells]
    header = ["model", "threat"]
    for attack in by_attack.header[2:]:
        header.append(with_budget(attack, *(of_cell.get(attack) for of_cell in budgets)))
    notes = [
        "With 95% intervals. A dash marks an attack that was left out.",
        *_conditions(cells[0].settings),
    ]
    return Table("attacks", "Correct under each attack", " ".join(notes), header, by_attack.rows)


def _targets_table(grid: Run, cells: list[Run]) -> Table:
    """How often targeted attacks reached their target, with models down and threats across."""
    by_threat = pivot(grid.figures("success_rate", attack="all"), "subject", "threat", digits=3)
    header = ["model", *by_threat.header[1:]]
    note = "By any attack, with 95% intervals."
    return _with_budget_column(
        Table("targets", "Target reached", note, header, by_threat.rows), cells
    )
