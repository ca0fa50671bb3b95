"""Telling apart the tables, plots and files of a grid's cells."""

from typing import NamedTuple

from jaxdef.report.text import cell_title
from jaxdef.storage.runs.cells import cells_of
from jaxdef.storage.runs.run import Run


class LabelledCell(NamedTuple):
    """A cell of an evaluation. The only cell of a single run has empty labels.

    Attributes:
        run: The cell, as a single evaluation.
        title: Its model and threat, for titles and captions.
        suffix: What its files' names end in, such as "-2".
    """

    run: Run
    title: str
    suffix: str


def labelled_cells(run: Run) -> list[LabelledCell]:
    if not run.is_grid:
        return [LabelledCell(run, "", "")]
    return [
        LabelledCell(cell, cell_title(cell.rows[0]), f"-{number}")
        for number, cell in enumerate(cells_of(run), start=1)
    ]
