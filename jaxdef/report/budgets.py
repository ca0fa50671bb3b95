"""Showing query budgets. A query attack's figure means little without its budget beside it."""

from jaxdef.report.text import range_text
from jaxdef.storage.runs.budgets import query_budgets
from jaxdef.storage.runs.run import Run


def with_budget(label: str, *budgets: int | None) -> str:
    """A label such as "square (5,000 queries)", or the label alone if there is no budget."""
    known = [budget for budget in budgets if budget]
    return f"{label} ({range_text(known)} queries)" if known else label


def budget_note(run: Run) -> str:
    """A sentence to append to the note of a table whose labels cannot show the budgets."""
    each = [f"{name} {queries:,}" for name, queries in query_budgets(run).items()]
    return f" The most queries for one image: {'; '.join(each)}." if each else ""
