"""How a run names its cells, in files, stages and warnings.

A grid's files lie under MODEL/THREAT/, and its warnings begin with the cell that they are about. A
single run has only one cell, and leaves its name out. It differs from a grid in nothing else.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from jaxdef.core.errors import InputError
from jaxdef.evaluation.attack_threat_pairs import Pair
from jaxdef.evaluation.unique_names import folder_name
from jaxdef.storage.paths import require_inside

# File systems allow 255 bytes, and a stage's name has a digest too.
_LONGEST_NAME = 220


def _in_cell(path: str, stage: str) -> str:
    *cell, _ = path.split("/")
    return "_".join([*cell, stage])


@dataclasses.dataclass(frozen=True)
class Place:
    """Where one attack in one cell is kept: at ATTACK, or in a grid at MODEL/THREAT/ATTACK."""

    path: str
    other_path: str
    """The other of those two. Work there is reused when a single run grows into a grid, or back."""

    def stage_name(self, stage: str) -> str:
        """A stage's name on disk, which in a grid begins with its cell."""
        return _in_cell(self.path, stage)

    def adopt_stage(self, stages_folder: Path, stage: str) -> None:
        """If the stage was finished at the other path, rename it to this one."""
        old = stages_folder / _in_cell(self.other_path, stage)
        new = stages_folder / self.stage_name(stage)
        if old.is_dir() and not new.exists():
            require_inside(stages_folder.parent, old)
            old.rename(new)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Gives the names. A `subject` is a model's name, as `results.csv` has it."""

    is_single: bool
    folders: Mapping[str, str]
    """Each subject's name on disk."""

    def place(self, subject: str, pair: Pair) -> Place:
        in_grid = f"{self.folders[subject]}/{folder_name(pair.threat_name)}/{pair.file_name}"
        place = Place(pair.file_name, in_grid) if self.is_single else Place(in_grid, pair.file_name)
        if len(place.path.encode()) > _LONGEST_NAME:
            raise InputError(f"{place.path} is too long for a file's name; give shorter names")
        # A path that is too long cannot hold any work, and even looking there would fail.
        fits = len(place.other_path.encode()) <= _LONGEST_NAME
        return place if fits else Place(place.path, place.path)

    def model_prefix(self, subject: str) -> str:
        """What a warning about a model begins with."""
        return "" if self.is_single else f"{subject}: "

    def attack_label(self, subject: str, pair: Pair) -> str:
        """What a warning calls an attack."""
        return pair.name if self.is_single else f"{subject} at {pair.threat_name}: {pair.name}"

    def cell_columns(self, subject: str, threat_name: str) -> dict[str, str]:
        """The columns of `predictions.csv` that say which cell a row belongs to."""
        return {} if self.is_single else {"subject": subject, "threat": threat_name}
