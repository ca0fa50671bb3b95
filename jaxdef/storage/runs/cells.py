"""Reading an evaluation as a list of cells, one for each pair of a model and a threat.

A grid stores a list of `cells` in both its settings and its details, and names its arrays
`cells/NUMBER/...`. A single evaluation stores its only cell at the top level. Readers call
`cells_of`, which hides that difference. `jaxdef.report.grids.join_cells` is its inverse.
"""

import dataclasses
from typing import Any

from jaxdef.storage.runs.run import Run

PAIRED = "paired"
"""The group of a cell's arrays by which a gate pairs its images with a later run's.

Each has an entry for each image: `robust`, `label`, a digest of its `pixels`, and any `file`.
"""


def cell_name(settings: dict[str, Any]) -> str:
    """The name of the cell with these settings, such as "resnet at linf 8/255"."""
    return f"{settings['model']} at {settings['threat']}"


def array_group(number: int) -> str:
    """What the names of a grid cell's arrays start with."""
    return f"cells/{number}"


def cells_of(run: Run) -> list[Run]:
    """Split a grid into single evaluations, without warnings. Any other run is its only cell."""
    if not run.is_grid:
        return [run]
    return [
        dataclasses.replace(
            run,
            settings=settings,
            rows=run.where(subject=settings["model"], threat=settings["threat"]),
            details=run.details["cells"][number],
            warnings=[],
            arrays=run.arrays_in(array_group(number)),
        )
        for number, settings in enumerate(run.settings["cells"])
    ]
