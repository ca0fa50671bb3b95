"""What a run publishes for each image: `predictions.csv`, and the arrays beside the examples."""

from collections.abc import Sequence

import numpy as np

from jaxdef.core.defense import ABSTAIN
from jaxdef.evaluation.chunk_results import columns_of
from jaxdef.evaluation.layout import Layout
from jaxdef.evaluation.summary import CellSummary

_CLASS_COLUMNS = "label", "uncompressed_prediction", "clean_prediction", "prediction", "target"


def example_columns(cell: CellSummary, attack: str) -> dict[str, np.ndarray]:
    """The arrays of `adversarial/ATTACK.npz`, other than the examples.

    Classes are given by the model's own numbers, even if some of its classes were hidden.
    """
    evaluation = cell.evaluation
    columns = columns_of(cell.outcomes[attack]) | cell.image_origins()
    if evaluation.targets is not None:
        columns["target"] = evaluation.targets
    for name in columns.keys() & _CLASS_COLUMNS:
        classes = columns[name]
        columns[name] = np.where(classes == ABSTAIN, ABSTAIN, evaluation.inputs.outputs[classes])
    return columns


def _prediction_columns(cell: CellSummary, layout: Layout) -> dict[str, list[str]]:
    count, targets = len(cell.evaluation.test), cell.evaluation.targets
    of_cell = layout.cell_columns(cell.subject, cell.threat_name)
    columns = {name: [text] * count for name, text in of_cell.items()}
    for name, column in cell.image_origins().items():
        columns[name] = [str(value) for value in column.tolist()]
    columns["label"] = cell.class_names(cell.first_outcome.label)
    if (uncompressed := cell.first_outcome.uncompressed_prediction) is not None:
        columns["uncompressed"] = cell.class_names(uncompressed)
    columns["clean"] = cell.class_names(cell.first_outcome.clean_prediction)
    if targets is not None:
        columns["target"] = cell.class_names(targets)
    for name, outcome in cell.outcomes.items():
        columns[name] = cell.class_names(outcome.prediction)
    return columns


def predictions_table(cells: Sequence[CellSummary], layout: Layout) -> list[list[str]]:
    """A header, and a row for each image of each cell. An attack that a cell lacks is blank."""
    by_cell = [_prediction_columns(cell, layout) for cell in cells]
    header = list(dict.fromkeys(name for columns in by_cell for name in columns))
    table = [header]
    for columns in by_cell:
        blank = [""] * len(columns["index"])
        table += map(list, zip(*(columns.get(name, blank) for name in header), strict=True))
    return table
