"""A run's rows, arranged as tables of text."""

from typing import Any

from jaxdef.report import study_tables
from jaxdef.report.cells import Table, cell, counts, rows_of
from jaxdef.report.entries import query_budgets, with_budget
from jaxdef.report.grids import cell_name, cells_of
from jaxdef.report.layouts import listing, pivot
from jaxdef.report.results import PLAIN
from jaxdef.storage.runs.folder import Run


def _conditions(settings: dict[str, Any]) -> str:
    """Sentences on the settings that change what a figure means."""
    note = " The attacks aimed at a random wrong class." if settings.get("targeted") else ""
    return note + (" Examples are 8-bit images." if settings.get("eight_bit") else "")


def _budget_cells(run: Run) -> dict[str, str]:
    """By attack, for those that query the model."""
    budgets = query_budgets(run)
    cells = {name: f"{queries:,}" for name, queries in budgets.items()}
    if budgets:
        cells["all"] = f"{sum(budgets.values()):,}"
    apart = run.results.details.get("apart_queries", {})
    for name, queries in apart.items():
        # The attacker with scores may begin from what the one with labels found.
        follows = name.endswith("/score-based") and f"{name.rpartition('/')[0]}/boundary" in apart
        cells[name] = f"{queries:,} of its own" if follows else f"{queries:,}"
    return cells


def _evaluation(run: Run) -> Table:
    subject, rows, budgets = run.results.rows[0].subject, [], _budget_cells(run)
    for attack in run.distinct("attack"):
        (threat_model,) = run.distinct("threat_model", attack=attack)
        metrics = "clean_accuracy" if attack == "none" else "correct_rate", "wrong_rate"
        rates = [run.row(subject, threat_model, attack, x) for x in (*metrics, "abstained_rate")]
        medians = run.results.details.get("medians", {}).get(attack)
        rows.append(
            [
                "worst case" if attack == "all" else attack,
                threat_model,
                *(cell(row, interval=True, digits=3) for row in rates),
                cell(run.row(subject, threat_model, attack, "success_rate"), digits=3),
                f"{medians['distance']:.4g}" if medians else "–",
                f"{medians['queries']:.0f}" if medians and medians["queries"] else "–",
                *([budgets.get(attack, "–")] if budgets else []),
            ]
        )
    note = (
        f"Shares of {run.results.rows[0].n:,} images, with 95% intervals; the worst case is taken "
        "image by image. Distance and queries (steps, for a gradient attack) are medians over the "
        f"correct images that the attack broke.{_conditions(run.settings)}"
    )
    if budgets:
        note += " The query budget is the most that an attack may ask about one image."
    for attack, queries in run.results.details.get("apart_queries", {}).items():
        count = next(row.n for row in run.results.rows if row.attack == attack)
        note += f" {attack} had {count:,} of the images, and {queries:,} queries of its own."
    for attack, x in run.results.details.get("refused_queries", {}).items():
        note += f" The model refused {x['refused']:,} of {attack}'s {x['made']:,} queries."
    header = ["attack", "threat model", "correct", "wrong", "abstained", "success"]
    title = f"{subject} at {run.settings['norm']} radius {run.settings['eps']}"
    header += ["distance", "queries", *(["query budget"] if budgets else [])]
    return Table("evaluation", title, note, header, rows)


def _passes(run: Run) -> list[Table]:
    if not (passes := run.results.details.get("passes")):
        return []
    rows = [[name, f"{given:,}", f"{broken:,}"] for name, given, broken in passes]
    note = "Each attack gets the images that those above it left unbroken."
    return [Table("passes", "The cascade", note, ["attack", "images", "broken"], rows)]


def _accuracy(run: Run) -> Table:
    rows = [[x.subject, cell(x, interval=True, digits=3), f"{x.n:,}"] for x in run.results.rows]
    header = ["network", "test accuracy", "images"]
    return Table("accuracy", "Training", "With a 95% interval.", header, rows)


def _with_budgets(table: Table, cells: list[Run]) -> Table:
    """Add a column to a table of worst cases, which has a row for each model."""
    budgets: dict[str, dict[str, int]] = {row[0]: {} for row in table.rows}
    for run in cells:
        budgets[run.results.rows[0].subject] |= query_budgets(run)
    if not any(budgets.values()):
        return table
    rows = [
        [*row, "; ".join(f"{x} {queries:,}" for x, queries in budgets[row[0]].items()) or "–"]
        for row in table.rows
    ]
    return table._replace(header=[*table.header, "query budget"], rows=rows)


def _across(cells: list[Run]) -> list[Table]:
    """A grid's worst cases, and then each attack's figures if there are several."""
    conditions = _conditions(cells[0].settings)
    rows = [x for run in cells for x in rows_of(run, "correct_rate")]
    clean = {x.subject: x for run in cells for x in rows_of(run, "clean_accuracy")}
    worst = [x for x in rows if x.attack == "all"]
    table = pivot(worst, "subject", "threat", digits=3)
    body = [[x, cell(clean[x], interval=True, digits=3), *rest] for x, *rest in table.rows]
    note = (
        f"Shares of {counts(worst)} images, with 95% intervals. An image counts as correct only if "
        f"it stays so under every attack.{conditions}"
    )
    if any("–" in row for row in body):
        note += " A dash marks a figure that was withheld; the warnings say why."
    if len({tuple(run.settings["attacks"]) for run in cells}) > 1:
        note += " Not every attack ran in every cell, and fewer attacks flatter a model."
    header = ["model", "clean", *table.header[1:]]
    tables = [_with_budgets(Table("grid", "Correct under attack", note, header, body), cells)]
    if len({x.attack for x in rows}) > 2:
        each = pivot(
            [x for x in rows if x.attack != "all"], ("subject", "threat"), "attack", digits=3
        )
        note = f"With 95% intervals. A dash marks an attack that was left out.{conditions}"
        budgets = [*map(query_budgets, cells)]
        header = ["model", "threat"]
        header += [with_budget(name, *(x.get(name) for x in budgets)) for name in each.header[2:]]
        tables.append(Table("attacks", "Correct under each attack", note, header, each.rows))
    if cells[0].settings["targeted"]:
        reached = [x for run in cells for x in rows_of(run, "success_rate") if x.attack == "all"]
        table = pivot(reached, "subject", "threat", digits=3)
        note, header = "By any attack, with 95% intervals.", ["model", *table.header[1:]]
        table = Table("targets", "Target reached", note, header, table.rows)
        tables.append(_with_budgets(table, cells))
    return tables


def headline_tables(run: Run) -> list[Table]:
    if run.command == PLAIN:
        table = listing(run.results.rows)
        labels = {x: with_budget(x, queries) for x, queries in query_budgets(run).items()}
        place = table.header.index("attack")
        rows = [[*x[:place], labels.get(x[place], x[place]), *x[place + 1 :]] for x in table.rows]
        return [table._replace(rows=rows)]
    if run.is_grid:
        return _across(cells_of(run))
    if run.command in ("evaluate", "train"):
        return [_evaluation(run), *_passes(run)] if run.command == "evaluate" else [_accuracy(run)]
    return study_tables.headlines(run)


def detailed_tables(run: Run) -> list[Table]:
    if run.is_grid:
        return [
            table._replace(
                name=f"{table.name}-{number + 1}",
                title=cell_name(one.settings) + (": the cascade" if table.name == "passes" else ""),
            )
            for number, one in enumerate(cells_of(run))
            for table in headline_tables(one)
        ]
    return [] if run.command in (PLAIN, "evaluate", "train") else study_tables.details(run)
