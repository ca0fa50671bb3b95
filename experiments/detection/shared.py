"""What the scripts here share: part of the detection study, drawing on a run folder's stages."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import tyro

from jaxdef.cli.workspace import workspace
from jaxdef.core.errors import InputError
from jaxdef.data import load_data
from jaxdef.report.canvas import Plot
from jaxdef.report.folder import Run, hardware, versions
from jaxdef.report.formats import print_table
from jaxdef.report.tables import detailed_tables, headline_tables
from jaxdef.studies.detection.paper import with_paper_figures
from jaxdef.studies.detection.presets import preset_for
from jaxdef.studies.detection.products import read_vaes
from jaxdef.studies.detection.selection import Selection
from jaxdef.studies.detection.study import run_study
from jaxdef.studies.detection.zoo import Zoo, check_sizes
from jaxdef.studies.results import Results


@dataclasses.dataclass
class Study:
    """Reuses and adds to the stages in `out`, and leaves its results.csv alone."""

    data: str
    preset: Literal["quick", "cpu", "paper"]
    out: Path
    detectors: tuple[str, ...] = ()
    vaes: Path | None = None

    def run(self, analysis: str) -> Run:
        try:
            return self._run(analysis)
        except InputError as error:
            raise SystemExit(str(error)) from None

    def _run(self, analysis: str) -> Run:
        data, results = load_data(self.data), Results()
        selection = Selection.checked(self.detectors, analyses=[analysis])
        preset = preset_for(self.preset, data.num_classes)
        check_sizes(data, preset)
        vaes = read_vaes(self.vaes, data)[0] if self.vaes else {}
        with workspace(self.out) as space:
            run_study(Zoo(space.stages, data, preset, 0, vaes), selection, results)
        results.rows = with_paper_figures(results.rows, data.name)
        settings = dataclasses.asdict(selection) | {"detection": dataclasses.asdict(preset)}
        return Run("detection", data.name, 0, settings, versions(), hardware(), {}, results)


def print_tables(*names: str, analysis: str = "none") -> None:
    run = tyro.cli(Study).run(analysis)
    for table in headline_tables(run) + detailed_tables(run):
        if table.name in names:
            print_table(table)


def draw(make: Callable[[Run], Plot | None], analysis: str = "none") -> None:
    study = tyro.cli(Study)
    run = study.run(analysis)
    if not (plot := make(run)):
        raise SystemExit(" ".join(["There is nothing to draw.", *run.results.warnings]))
    (path := study.out / f"{plot.name}.png").write_bytes(plot.png)
    print(path)
