"""The interface by which a kind of run says what its report holds."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxdef.report.glossary import Terms, UserName
from jaxdef.report.plot import Plot
from jaxdef.report.table import Table
from jaxdef.storage.runs.run import Run


def _nothing(run: Run) -> list[Any]:
    return []


def all_names_in_rows(run: Run) -> Iterable[UserName]:
    """Treat every subject, attack, metric and threat as a name that the user chose."""
    for row in run.rows:
        yield from map(UserName, (row.subject, row.attack, row.metric, row.threat or ""))


@dataclasses.dataclass(frozen=True)
class RunKind:
    """The parts of a report, each as a function of the run. The page shows them in this order.

    Attributes:
        findings: What the run found, as paragraphs.
        headline_tables: The main tables. The terminal and `Results` show these too.
        plots: The figures. A None among them is one that the run has no data for.
        detail_tables: Further tables.
        conclusion: Paragraphs that close the results.
        extra_files: Files for `report/` that the page does not show, as (name, content).
        user_names: The names that the user chose, whose words the page must not define.
        terms: What this kind adds to the glossary.
        compared_metrics: The metrics that get a table when runs are compared, with its title.
    """

    headline_tables: Callable[[Run], list[Table]]
    findings: Callable[[Run], list[str]] = _nothing
    plots: Callable[[Run], Sequence[Plot | None]] = _nothing
    detail_tables: Callable[[Run], list[Table]] = _nothing
    conclusion: Callable[[Run], list[str]] = _nothing
    extra_files: Callable[[Run], Iterable[tuple[str, bytes]]] = _nothing
    user_names: Callable[[Run], Iterable[UserName]] = all_names_in_rows
    terms: Terms = dataclasses.field(default_factory=Terms)
    compared_metrics: Mapping[str, str] = dataclasses.field(default_factory=dict)
