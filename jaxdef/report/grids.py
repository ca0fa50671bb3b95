"""An evaluation of several models or threats: a cell for each pair, laid out as a single run."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxdef.report.results import Results, subject_name
from jaxdef.storage.runs.folder import Run


def cell_name(settings: dict[str, Any]) -> str:
    return f"{subject_name(settings['model'])} at {settings['threat']}"


def join_cells(
    cells: Sequence[tuple[dict[str, Any], Results]], *, single: bool = False
) -> tuple[dict[str, Any], Results]:
    """A grid's settings and results, from those of its cells."""
    if single:
        (cell,) = cells
        return cell
    whole = Results(details={"cells": [results.details for _, results in cells]})
    for number, (settings, results) in enumerate(cells):
        whole.rows += results.rows
        whole.warnings += [f"{cell_name(settings)}: {note}" for note in results.warnings]
        whole.arrays |= {f"cells/{number}/{name}": x for name, x in results.arrays.items()}
    if modules := [x for _, results in cells for x in results.details.get("modules", ())]:
        whole.details["modules"] = [*dict.fromkeys(modules)]
    return {"cells": [settings for settings, _ in cells]}, whole


def cells_of(run: Run) -> list[Run]:
    """Without their warnings, which stay with the whole. Any other run is its own one cell."""
    if not run.is_grid:
        return [run]
    cells, whole = [], run.results
    for number, settings in enumerate(run.settings["cells"]):
        place, prefix = (subject_name(settings["model"]), settings["threat"]), f"cells/{number}/"
        rows = [x for x in whole.rows if (x.subject, x.threat) == place]
        arrays = {
            x.removeprefix(prefix): y for x, y in whole.arrays.items() if x.startswith(prefix)
        }
        results = Results(rows, whole.details["cells"][number], [], arrays)
        cells.append(dataclasses.replace(run, settings=settings, results=results))
    return cells
