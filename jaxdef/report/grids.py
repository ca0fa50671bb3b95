"""Joining an evaluation's cells into one run. `jaxdef.storage.runs.cells` splits them again."""

from collections.abc import Sequence
from typing import Any

from jaxdef.report.results import Results
from jaxdef.storage.runs.cells import array_group, cell_name

Cell = tuple[dict[str, Any], Results]
"""The settings and results of one model within one threat."""


def join_cells(cells: Sequence[Cell], *, single: bool = False) -> Cell:
    """The settings and results of a whole evaluation.

    Args:
        cells: Those that have figures.
        single: Whether only one model and one threat were asked for. That cell is then stored as
            the run itself. A grid stays a grid even if all its other cells were withheld.
    """
    if single:
        (cell,) = cells
        return cell
    whole = Results(details={"cells": [results.details for _, results in cells]})
    for number, (settings, results) in enumerate(cells):
        whole.rows += results.rows
        whole.warnings += [f"{cell_name(settings)}: {warning}" for warning in results.warnings]
        for name, array in results.arrays.items():
            whole.arrays[f"{array_group(number)}/{name}"] = array
    # Sentences on how the models' PyTorch modules ran, which the report shows once each.
    modules = [text for _, results in cells for text in results.details.get("modules", ())]
    if modules:
        whole.details["modules"] = list(dict.fromkeys(modules))
    return {"cells": [settings for settings, _ in cells]}, whole
