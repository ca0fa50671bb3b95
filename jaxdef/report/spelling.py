"""Shows the names in a study as their user spelled them.

A study knows each entry by a short name, such as `pgd-at-ours`, from which it makes the names of
rows, stages and files. Its settings record the user's `spellings`, which people see instead.
"""

import re

from jaxdef.report.shown import Shown, row_of, shown
from jaxdef.report.table import Table
from jaxdef.storage.runs.run import Run


def spelled(run: Run, text: str) -> str:
    """The text, with the user's spelling in place of each short name."""
    spellings = run.settings.get("spellings")
    if not spellings:
        return text
    names = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    whole_name = rf"(?<![\w-])(?:{names})(?=-targeted\b|[^\w-]|$)"
    return re.sub(whole_name, lambda found: spellings[found[0]], text)


def spelled_table(run: Run, table: Table) -> Table:
    """The table, with the user's spellings in all that people see."""
    if not run.settings.get("spellings"):
        return table

    def cell(text: str) -> str:
        return text if row_of(text) else Shown(text, spelled(run, shown(text)))

    return table._replace(
        title=spelled(run, table.title),
        note=spelled(run, table.note),
        header=[*map(cell, table.header)],
        rows=[[*map(cell, row)] for row in table.rows],
    )
