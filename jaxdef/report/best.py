"""Marks the best figures of a table in bold. Only figures that are measured alike are rivals."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from jaxdef.report.metrics import merit
from jaxdef.report.shown import Shown, row_of, shown
from jaxdef.report.table import Table
from jaxdef.storage.runs.rows import Row


def same_attacker(row: Row) -> Hashable:
    """What figures must share for their subjects to be ranked.

    A model that hides its gradient from the attacker would otherwise look best. `auto` calls its
    attack adaptive on some models and white-box on others, and has the gradient in both.
    """
    access = "white-box" if row.threat and row.threat_model == "adaptive" else row.threat_model
    return row.threat, access, row.attack, row.metric, row.n if row.threat else None


def with_best(
    table: Table,
    contest: Callable[[Row], Hashable] = same_attacker,
    merit: Callable[[Row], float | None] = merit,
) -> Table:
    """Make bold the figure of the highest `merit` among those with the same `contest`.

    Figures that look the same tie. Nothing is bold where all tie, or where `contest` is None.
    """
    rivals: dict[Hashable, list[tuple[float, str, tuple[int, int]]]] = defaultdict(list)
    for line, cells in enumerate(table.rows):
        for column, cell in enumerate(cells):
            row = row_of(cell)
            if row and contest(row) is not None and (score := merit(row)) is not None:
                rivals[contest(row)].append((score, shown(cell).split()[0], (line, column)))
    rows = [list(cells) for cells in table.rows]
    for figures in rivals.values():
        _, best, _ = max(figures)
        winners = [place for _, text, place in figures if text == best]
        for line, column in winners if len(winners) < len(figures) else ():
            cell = rows[line][column]
            rows[line][column] = Shown(cell, shown(cell), row_of(cell), is_bold=True)
    return table._replace(rows=rows)
