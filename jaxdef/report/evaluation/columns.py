"""The columns of an evaluation's main table, which has a line for each attack.

To add a column, add an entry to `COLUMNS`. It then appears in the terminal, in `Results`, on the
page and in `report/evaluation.{csv,md,tex}`, and in each cell's table of a grid.

A column can show only what the run folder stores: the rows, read with `metric_text`, and
`run.details`. Both are computed in `jaxdef/evaluation/summary.py`. Older folders will lack a new
figure, so return `MISSING` where there is none.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxdef.report.shown import Shown
from jaxdef.report.text import MISSING, figure_text
from jaxdef.storage.runs.budgets import query_budgets
from jaxdef.storage.runs.run import Run


class Column(NamedTuple):
    """One column of the table.

    Attributes:
        heading: Its name, which people see with a capital.
        text: Makes a cell from a single evaluation and the name of the line's attack. That name
            is "none" on the line of the clean images, and "all" on that of the worst case.
        note: A sentence that explains the column below the table.
        optional: Whether to leave the column out if all of its cells are `MISSING`.
        informs: Whether it tells a reader of this run anything. If not, only the CSV file has it.
    """

    heading: str
    text: Callable[[Run, str], str]
    note: str = ""
    optional: bool = False
    informs: Callable[[Run], bool] = lambda run: True


def metric_text(run: Run, attack: str, metric: str, *, interval: bool = True) -> str:
    """An attack's figure for one of the metrics in `results.csv`; a dash if inconclusive."""
    rows = run.where(attack=attack, metric=metric)
    return figure_text(rows[0] if rows else None, interval=interval, digits=3)


def weaker_attacker_budgets(run: Run) -> dict[str, int]:
    """The query budgets of the weaker attackers that `auto` also tried on a sample of the images.

    They are named `ATTACK/boundary` and `ATTACK/score-based`, and are no part of the worst case.
    """
    return run.details.get("apart_queries", {})


def _attack(run: Run, attack: str) -> str:
    return "worst case" if attack == "all" else attack


def _threat_model(run: Run, attack: str) -> str:
    (threat_model,) = run.distinct("threat_model", attack=attack)
    return threat_model


def _correct(run: Run, attack: str) -> str:
    (row,) = run.figures("clean_accuracy" if attack == "none" else "correct_rate", attack=attack)
    return figure_text(row, interval=True, digits=3)


def _median_distance(run: Run, attack: str) -> str:
    medians = run.details.get("medians", {}).get(attack)
    return f"{medians['distance']:.4g}" if medians else MISSING


def _median_queries(run: Run, attack: str) -> str:
    medians = run.details.get("medians", {}).get(attack)
    return f"{medians['queries']:.0f}" if medians and medians["queries"] else MISSING


def _query_budget(run: Run, attack: str) -> str:
    weaker = weaker_attacker_budgets(run)
    if attack in weaker:
        return f"{weaker[attack]:,}"
    budgets = query_budgets(run)
    queries = sum(budgets.values()) if attack == "all" else budgets.get(attack)
    return f"{queries:,}" if queries else MISSING


def _abstains(run: Run) -> bool:
    """If the model never abstains, every image that is not correct is wrong."""
    return any(row.value for row in run.figures("abstained_rate"))


COLUMNS = [
    Column("attack", _attack),
    Column("threat model", _threat_model),
    Column(Shown("correct", "Accuracy"), _correct),
    Column("wrong", lambda run, attack: metric_text(run, attack, "wrong_rate"), informs=_abstains),
    Column(
        "abstained",
        lambda run, attack: metric_text(run, attack, "abstained_rate"),
        informs=_abstains,
    ),
    Column(
        "success",
        lambda run, attack: metric_text(run, attack, "success_rate", interval=False),
        informs=lambda run: bool(run.settings.get("targeted")),
    ),
    Column("distance", _median_distance),
    Column(
        "queries",
        _median_queries,
        note="Distance and queries (steps, for a gradient attack) are medians over the correct "
        "images that the attack broke.",
    ),
    Column(
        "query budget",
        _query_budget,
        note="The query budget is the most that an attack may ask about one image.",
        optional=True,
    ),
]
