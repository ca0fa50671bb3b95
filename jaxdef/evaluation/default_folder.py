"""Names a run's folder when the command is given no `--out`.

The name ends in a digest of all that decides the figures: the models' behaviour, the images and the
settings. So the same command finds its folder again and resumes, and any other run gets a new one,
even if only the weights in a file have changed.
"""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdef.evaluation.image_digests import digests_of
from jaxdef.evaluation.summary import Cell
from jaxdef.evaluation.unique_names import folder_name
from jaxdef.storage.fingerprints.objects import Identity

_PARENT = Path("runs")
_LONGEST_STEM = 48
# Photos are slow to decode, so they are known by their names and by about this many's pixels.
_SAMPLED_IMAGES = 16


def _inputs(cell: Cell) -> list[Any]:
    inputs, test = cell.evaluation.inputs, cell.evaluation.test
    files = None if test.files is None else test.files.tolist()
    stride = max(len(test) // _SAMPLED_IMAGES, 1) if files else 1
    models = [model.identity for model in (inputs.model, *inputs.sources)]
    images = digests_of(test.pixels[::stride])
    return [models, inputs.data.name, images, np.asarray(test.labels), files]


def _methods(cells: Sequence[Cell]) -> str | None:
    """A digest of the attacks and threats, which may hold code and arrays that settings omit."""
    walk = Identity()
    digest = walk.of([(pair.attack, pair.threat) for cell in cells for pair in cell.pairs])
    return None if walk.unidentified else digest


def default_folder(cells: Sequence[Cell], settings: str, is_taken: Callable[[Path], bool]) -> Path:
    """A folder such as `runs/net-linf-8-255-3fa9c1d2`.

    Args:
        cells: Those of the evaluation.
        settings: All its settings, as text.
        is_taken: Whether a folder is needed for something else, such as the baseline.
    """
    by_model, threats = {x.subject: x for x in cells}, {x.threat_name for x in cells}
    words = [cells[0].subject if len(by_model) == 1 else f"{len(by_model)} models"]
    words.append(cells[0].threat_name if len(threats) == 1 else f"{len(threats)} threats")
    stem = "-".join(folder_name(word)[:_LONGEST_STEM].strip("-.") for word in words)

    walk = Identity()
    digest = walk.of([settings, _methods(cells), *map(_inputs, by_model.values())])
    if walk.unidentified:  # Nothing tells two such runs apart, and neither can resume.
        name, is_taken = stem, Path.exists
    else:
        name = f"{stem}-{digest[:8]}"
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(_PARENT / x for x in names if not is_taken(_PARENT / x))
