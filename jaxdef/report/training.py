"""The report of `jaxdef train`: the network's accuracy on the test images."""

from jaxdef.report.run_kind import RunKind
from jaxdef.report.shown import headings
from jaxdef.report.table import Table
from jaxdef.report.text import figure_text, percent_with_interval
from jaxdef.storage.runs.run import Run


def _tables(run: Run) -> list[Table]:
    header = headings("network", "test accuracy", "images")
    rows = [
        [row.subject, figure_text(row, interval=True, digits=3), f"{row.n:,}"] for row in run.rows
    ]
    return [Table("accuracy", "Training", f"On {run.data}, with a 95% interval.", header, rows)]


def _findings(run: Run) -> list[str]:
    row = run.rows[0]
    return [
        f"A {row.subject} was trained on {run.data}. It classifies {percent_with_interval(row)} of "
        f"{row.n:,} test images correctly. It was not attacked."
    ]


TRAINING = RunKind(headline_tables=_tables, findings=_findings)
