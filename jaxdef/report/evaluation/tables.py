"""An evaluation's tables: those of each cell, and a grid's summary across its cells."""

from collections.abc import Hashable

from jaxdef.report.best import same_attacker, with_best
from jaxdef.report.budgets import with_budget
from jaxdef.report.evaluation.cell_labels import LabelledCell, labelled_cells
from jaxdef.report.evaluation.columns import COLUMNS, weaker_attacker_budgets
from jaxdef.report.evaluation.conditions import (
    bound_sentence,
    condition_sentences,
    shared_conditions,
)
from jaxdef.report.evaluation.evidence import (
    explanation_table,
    inconclusive_sentences,
    strength_sentences,
)
from jaxdef.report.layouts import pivot
from jaxdef.report.shown import Shown, headings, shown
from jaxdef.report.table import Table
from jaxdef.report.text import (
    MISSING,
    cell_title,
    figure_text,
    image_counts,
    listed,
    percent,
    threat_of,
)
from jaxdef.storage.runs.budgets import query_budgets
from jaxdef.storage.runs.cells import cells_of
from jaxdef.storage.runs.rows import Row
from jaxdef.storage.runs.run import Run

_USUAL_NORMS = "linf", "l2", "l1"


def headline_tables(run: Run) -> list[Table]:
    """A grid's summary or a single run's tables, and then what was found in each defense."""
    tables = _summary_tables(run) if run.is_grid else _cell_tables(run)
    return tables + [x for x in map(explanation_table, labelled_cells(run)) if x is not None]


def detail_tables(run: Run) -> list[Table]:
    """The cells' tables, unless they are the headline."""
    return _cell_tables(run) if run.is_grid else []


def _cell_tables(run: Run) -> list[Table]:
    tables = []
    for cell in labelled_cells(run):
        tables.append(_attacks_table(cell))
        if cell.run.details.get("passes"):
            tables.append(_cascade_table(cell))
    return tables


def _before_compression(run: Run) -> list[str]:
    """With `survive`, a sentence on what the clean accuracy would be without it."""
    rows = run.where(metric="uncompressed_accuracy")
    shares = dict.fromkeys(f"{percent(row.value)} for {row.subject}" for row in rows)
    return [f"Before compression, the clean accuracy is {listed(shares)}."] if rows else []


def _attacks_table(cell: LabelledCell) -> Table:
    """The main table, with a line for each attack and the columns in `COLUMNS`."""
    run, first_row = cell.run, cell.run.rows[0]
    attacks = run.distinct("attack")
    table = Table(f"evaluation{cell.suffix}", cell_title(first_row), "", [], [[] for _ in attacks])
    notes = [
        f"On {first_row.n:,} images from {run.data}, with 95% intervals; the worst case is taken "
        "image by image.",
        bound_sentence(run.settings),
        *condition_sentences(run.settings),
        *_before_compression(run),
    ]
    for column in COLUMNS:
        texts = [column.text(run, attack) for attack in attacks]
        if column.optional and all(text == MISSING for text in texts):
            continue
        (heading,) = headings(column.heading)
        table = table.with_column(heading, texts)
        if not column.informs(run):
            table = table._replace(csv_only=(*table.csv_only, heading))
        elif column.note:
            notes.append(column.note)

    notes += inconclusive_sentences(run) + strength_sentences(run)
    for attack, queries in weaker_attacker_budgets(run).items():
        images = run.where(attack=attack)[0].n
        notes.append(
            f"{attack} ran on {images:,} of the images, with {queries:,} queries of its own."
        )
    for attack, counts in run.details.get("refused_queries", {}).items():
        refused, made = counts["refused"], counts["made"]
        notes.append(f"The model refused {refused:,} of {attack}'s {made:,} queries.")
    table = table._replace(note=" ".join(notes), bold_note="The strongest attack is in bold.")

    def contest(row: Row) -> str | None:
        is_rival = row.attack in run.settings["attacks"] and row.metric == "correct_rate"
        return row.metric if is_rival else None

    return with_best(table, contest, merit=lambda row: -row.value)


def _cascade_table(cell: LabelledCell) -> Table:
    """How many images each attack of a cascade got, and how many it broke."""
    title = f"{cell.title}: the cascade" if cell.title else "The cascade"
    note = "Each attack gets the images that those above it left unbroken."
    rows = [
        [name, f"{given:,}", f"{broken:,}"] for name, given, broken in cell.run.details["passes"]
    ]
    table = Table(f"passes{cell.suffix}", title, note, headings("attack", "images", "broken"), rows)
    if remedies := cell.run.details.get("remedies"):
        methods = [remedies.get(name, MISSING) for name, *_ in rows]
        return table.with_column(Shown("method", "Method"), methods)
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
    return table.with_column(Shown("query budget", "Query budget"), texts)


def _grid_note(grid: Run, rows: list[Row]) -> list[str]:
    """Sentences on the sample and on the threats of a table of these rows."""
    threats = dict.fromkeys(shown(threat_of(row)) for row in rows)
    threat_models = dict.fromkeys(row.threat_model for row in rows)
    cells = cells_of(grid)
    attacks = dict.fromkeys(name for cell in cells for name in cell.settings["attacks"])
    # The usual norms need no more words than their names.
    bounds = [bound_sentence(x.settings) for x in cells if x.settings["norm"] not in _USUAL_NORMS]
    protocols = [text for cell in cells for text in cell.details.get("protocols", {}).values()]
    return [
        f"On {image_counts(rows)} images from {grid.data}, with 95% intervals.",
        f"The attacker is {' or '.join(threat_models)}, and uses {listed(attacks)} at "
        f"{listed(threats)}, on pixels in [0, 1].",
        *dict.fromkeys(bounds),
        *shared_conditions(grid),
        *dict.fromkeys(protocols),
    ]


def _with_best_models(table: Table, cells: list[Run]) -> Table:
    """Make bold the best model within each threat, among those that met the same attacks."""
    attacks = {(x.rows[0].subject, x.rows[0].threat): (*x.settings["attacks"],) for x in cells}

    def contest(row: Row) -> Hashable:
        if row.attack == "none":
            return row.metric
        return same_attacker(row), attacks[row.subject, row.threat]

    note = "Of the models that met the same attacker, the best is in bold."
    return with_best(table._replace(bold_note=note), contest)


def _by_threat(rows: list[Row]) -> tuple[list[str], dict[str, list[str]]]:
    """A heading for each threat, and each model's figures under those headings."""
    threats = dict.fromkeys(map(threat_of, rows))
    found = {(row.subject, row.threat): row for row in rows}
    return [*threats], {
        model: [figure_text(found.get((model, x)), interval=True, digits=3) for x in threats]
        for model, _ in found
    }


def _worst_cases_table(grid: Run, cells: list[Run]) -> Table:
    """Accuracy under all attacks together, with models down and threats across."""
    worst = grid.figures("correct_rate", attack="all")
    clean = {row.subject: row for row in grid.where(metric="clean_accuracy")}
    threats, by_model = _by_threat(worst)
    rows = [
        [model, figure_text(clean[model], interval=True, digits=3), *figures]
        for model, figures in by_model.items()
    ]
    notes = _grid_note(grid, worst) + _before_compression(grid)
    notes.append("An image counts as correct only if it stays so under every attack.")
    if any(MISSING in row for row in rows):
        notes.append("A dash marks a figure that was withheld; the warnings say why.")
    if any(row.is_inconclusive for row in worst):
        notes.append("An inconclusive figure is not robust accuracy; the warnings say why.")
    if len({tuple(cell.settings["attacks"]) for cell in cells}) > 1:
        notes.append("Not every attack ran in every cell, and fewer attacks flatter a model.")
    header = [*headings("model", "clean"), *threats]
    table = Table("grid", "Robust accuracy", " ".join(notes), header, rows)
    return _with_budget_column(_with_best_models(table, cells), cells)


def _each_attack_table(grid: Run, cells: list[Run]) -> Table:
    """Accuracy under each attack alone, with cells down and attacks across."""
    rows = [row for row in grid.figures("correct_rate") if row.attack != "all"]
    by_attack = pivot(rows, ("subject", "threat"), "attack", digits=3)
    budgets = [query_budgets(cell) for cell in cells]
    header = headings("model", "threat")
    for attack in by_attack.header[2:]:
        header.append(with_budget(str(attack), *(of_cell.get(attack) for of_cell in budgets)))
    notes = _grid_note(grid, rows)
    if any(MISSING in row for row in by_attack.rows):
        notes.append("A dash marks an attack that was left out.")
    return by_attack._replace(
        name="attacks",
        title="Accuracy under each attack",
        note=" ".join(notes),
        header=header,
        bold_note="The best model under each attack and threat is in bold.",
    )


def _targets_table(grid: Run, cells: list[Run]) -> Table:
    """How often targeted attacks reached their target, with models down and threats across."""
    reached = grid.figures("success_rate", attack="all")
    threats, by_model = _by_threat(reached)
    rows = [[model, *figures] for model, figures in by_model.items()]
    note = " ".join(["By any attack.", *_grid_note(grid, reached)])
    table = Table("targets", "Target reached", note, [*headings("model"), *threats], rows)
    return _with_budget_column(_with_best_models(table, cells), cells)
