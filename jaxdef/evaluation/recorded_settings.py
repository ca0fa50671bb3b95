"""A cell's settings, as `run.json` records them.

A gate's baseline must agree in each, unless `jaxdef.report.evaluation.likeness` says otherwise.
"""

from pathlib import Path
from typing import Any

from jaxdef.evaluation.example_files import published_name
from jaxdef.evaluation.models_and_data import Request
from jaxdef.evaluation.summary import Cell
from jaxdef.report.attack_settings import attack_settings
from jaxdef.report.text import radius_text
from jaxdef.storage.runs.settings import recorded


def recorded_settings(
    cell: Cell, request: Request, radius_as_written: str | None
) -> dict[str, Any]:
    """The settings as JSON values. `radius_as_written` is the user's text, such as "8/255"."""
    inputs, threat, settings = cell.evaluation.inputs, cell.threat, cell.evaluation.settings
    record: dict[str, Any] = {
        "model": inputs.model.name,
        "sources": [source.name for source in inputs.sources],
        "threat": cell.threat_name,
        "norm": threat.name,
        "eps": radius_as_written or radius_text(cell.radius),
    }
    threat_settings = {name: x for name, x in recorded(threat).items() if name != "eps"}
    if threat_settings:
        record["threat_settings"] = threat_settings
    record |= {
        "images": len(inputs.data.test),
        "image_shape": inputs.data.image_shape,
        "attacks": {name: recorded(attack) for name, attack in cell.attacks.items()},
        **attack_settings(cell.attacks),
        "example_files": {
            pair.name: published_name(cell.evaluation.layout.place(cell.subject, pair)).as_posix()
            for pair in cell.pairs
        },
        "targeted": cell.evaluation.targets is not None,
        "eight_bit": settings.eight_bit,
        "all_steps": not settings.stop_early,
        "batch_size": settings.batch_size,
        "precision": settings.precision,
    }
    # The rest are recorded only if they were given.
    if settings.survive:
        record["survive"] = settings.survive
    if settings.allow:
        record["allow"] = sorted(settings.allow)
    if card := inputs.model.card:
        fitting = "shape", "crop_fraction", "keeps_aspect", "interpolation"
        record["own_preprocessing"] = {name: getattr(card, name) for name in fitting}
    if inputs.normalisation:
        record["normalise"] = str(inputs.normalisation)
    for name, value in vars(request.data_options).items():
        if value:
            record[name] = str(value) if isinstance(value, Path) else value
    if request.hide_other_classes:
        record["visible_classes"] = len(inputs.class_names)
    return record
