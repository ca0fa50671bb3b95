"""The report of rows that were selected from a run or assembled by hand: a plain listing."""

from jaxdef.report.budgets import with_budget
from jaxdef.report.layouts import listing
from jaxdef.report.run_kind import RunKind
from jaxdef.report.table import Table
from jaxdef.storage.runs.budgets import query_budgets
from jaxdef.storage.runs.run import Run


def _tables(run: Run) -> list[Table]:
    budgets = query_budgets(run)
    rows = [x._replace(attack=with_budget(x.attack, budgets.get(x.attack))) for x in run.rows]
    return [listing(rows)]


SELECTION = RunKind(headline_tables=_tables)
