"""An earlier run that a gate compares with, and the checks that it is like with like.

All the checks are made before any search, and the baseline's folder is only read.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.evaluation.image_digests import digests_of
from jaxdef.evaluation.summary import Cell
from jaxdef.report.evaluation.likeness import attacks_of, conditions_of
from jaxdef.report.text import listed
from jaxdef.storage.runs.cells import PAIRED, cells_of
from jaxdef.storage.runs.folder import as_json, read_run
from jaxdef.storage.runs.rows import Row, subject_name
from jaxdef.storage.runs.run import Run


class Counterpart(NamedTuple):
    """The baseline's result for one cell of the new run."""

    figure: Row
    """Its accuracy in the worst case."""
    robust: np.ndarray
    """Whether each image stayed correct."""
    caveats: list[str]


def _differences(theirs: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    """A clause for each setting that differs."""
    return [
        f"{name} is {json.dumps(theirs.get(name))} there and {json.dumps(ours.get(name))} here"
        for name in theirs | ours
        if theirs.get(name) != ours.get(name)
    ]


def _attack_differences(theirs: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    before, now = attacks_of(theirs), attacks_of(ours)
    if [kind for kind, _ in before] != [kind for kind, _ in now]:
        there, here = (listed(kind for kind, _ in attacks) for attacks in (before, now))
        return [f"the attacker used {there} there and {here} here"]
    return [
        f"{kind}.{difference}"
        for (kind, old), (_, new) in zip(before, now, strict=True)
        # A later release may have given an attack more settings.
        for difference in _differences(old, {name: new.get(name) for name in old})
    ]


def _same_classes(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two lists of labels are equal but for the classes' numbers, which models choose."""
    pairs = np.unique([first, second], axis=1)
    return pairs.shape[1] == len(np.unique(first)) == len(np.unique(second))


class Baseline:
    """An evaluation's run folder, read once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not folder.exists():
            raise self._refusal("does not exist; make it with this command, as its --out")
        try:
            self._run = read_run(folder)
        except InputError as error:
            raise InputError(f"the baseline: {error}") from error
        if self._run.command != "evaluate":
            raise self._refusal("is not an evaluation; name a folder that evaluate wrote")
        self._cells = cells_of(self._run)
        needed = {"robust", "label", "pixels"}
        if not all(needed <= cell.arrays_in(PAIRED).keys() for cell in self._cells):
            raise self._refusal(
                "has no record of each image, because an earlier jaxdef wrote it or its "
                "figures.npz is missing; repeat its command with this version"
            )

    def _refusal(self, text: str) -> InputError:
        return InputError(f"the baseline {self.folder} {text}")

    def is_at(self, folder: Path) -> bool:
        return folder.exists() and folder.samefile(self.folder)

    def counterpart(self, cell: Cell, settings: dict[str, Any], seed: int) -> Counterpart:
        """The baseline's result for a cell with these settings. It is an error if it has none."""
        settings = json.loads(as_json(settings, 0))  # As they will be stored, with no tuples.
        theirs = self._within_threat(self._of_model(cell.subject), cell, settings)
        differences = _attack_differences(theirs.settings, settings) + _differences(
            conditions_of(theirs.settings, theirs.seed), conditions_of(settings, seed)
        )
        if differences:
            raise self._refusal(
                f"was attacked in another way: {'; '.join(differences)}. Use its settings, or "
                "make a new baseline"
            )
        figures = theirs.figures("correct_rate", attack="all")
        robust = theirs.arrays_in(PAIRED)["robust"].astype(bool)
        if not figures or round(figures[0].value * figures[0].n) != robust.sum():
            raise self._refusal("has a results.csv and a figures.npz of different runs")
        return Counterpart(figures[0], robust, self._check_images(theirs, cell, settings))

    def _of_model(self, name: str) -> list[Run]:
        """The cells of the baseline's only model, or else of its model of this name."""
        models = self._run.distinct("subject")
        models += {x["subject"] for x in self._run.details.get("withheld", ())} - {*models}
        if len(models) == 1:
            return self._cells
        alike = [x for x in models if subject_name(x) == subject_name(name)]
        if name not in alike and len(alike) != 1:
            raise self._refusal(
                f"has the models {listed(models)}, and none is named {name}; give yours one of "
                f"those names, as in --model '{models[0]}=PATH'"
            )
        chosen = name if name in alike else alike[0]
        return [cell for cell in self._cells if cell.rows[0].subject == chosen]

    def _within_threat(self, cells: list[Run], cell: Cell, settings: dict[str, Any]) -> Run:
        differences = []
        for theirs in cells:
            row = theirs.rows[0]
            # A radius is stored to six digits.
            same_radius = math.isclose(row.eps or 0, cell.radius, rel_tol=1e-5)
            if row.norm == settings["norm"] and same_radius:
                old, new = (x.get("threat_settings", {}) for x in (theirs.settings, settings))
                if not (differences := _differences(old, new)):
                    return theirs
        if differences:
            raise self._refusal(f"has another threat: its {'; '.join(differences)}")
        others = f", only at {listed(x.settings['threat'] for x in cells)}" if cells else ""
        raise self._refusal(
            f"has no figure for {cell.subject} at {cell.threat_name}{others}; use its --norm, "
            "--eps and --mask, or make a new baseline"
        )

    def _check_images(self, theirs: Run, cell: Cell, settings: dict[str, Any]) -> list[str]:
        """Refuse other images or labels. Return a caveat if only their preprocessing differs."""
        arrays, test = theirs.arrays_in(PAIRED), cell.evaluation.test
        count = len(arrays["robust"])
        if count != len(test):
            raise self._refusal(
                f"has {count:,} images from {theirs.data}, and this run has {len(test):,}; a "
                "paired test needs the same ones, so use its --data and --limit"
            )
        caveats = []
        if changed := int((arrays["pixels"] != digests_of(test.pixels)).sum()):
            same_files = "file" in arrays and np.array_equal(arrays["file"], test.files)  # type: ignore[arg-type]
            fitted = [x.get("own_preprocessing") for x in (theirs.settings, settings)]
            is_same_source = same_files and theirs.data == cell.evaluation.inputs.data.name
            if not is_same_source or fitted[0] == fitted[1]:
                raise self._refusal(
                    f"was measured on other images: {changed:,} of {count:,} differ from those "
                    f"that it had from {theirs.data}. Use the same data, in the same order and "
                    "size, or make a new baseline"
                )
            caveats.append(
                f"{cell.subject} and the baseline resize or crop the photos differently, so these "
                "are paired by their files' names, and the radius applies at each model's size."
            )
        if not _same_classes(arrays["label"], np.asarray(test.labels)):
            raise self._refusal("has other labels for these images; make a new baseline")
        return caveats
