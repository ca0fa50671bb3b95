"""What the scripts here share: part of the BUZZ study, drawing on a run folder's stages."""

import dataclasses
from pathlib import Path
from typing import Literal

import tyro

from jaxdef.cli.workspace import workspace
from jaxdef.data import load_data
from jaxdef.report.folder import Run, hardware, versions
from jaxdef.report.formats import print_table
from jaxdef.report.tables import detailed_tables
from jaxdef.studies.buzz.lineup import Lineup
from jaxdef.studies.buzz.paper import with_paper_figures
from jaxdef.studies.buzz.presets import preset_for
from jaxdef.studies.buzz.study import Selection, run_study
from jaxdef.studies.results import Results


@dataclasses.dataclass
class Study:
    """Reuses and adds to the stages in `out`, and leaves its results.csv alone."""

    data: str
    preset: Literal["quick", "cpu", "paper"]
    out: Path
    defenses: tuple[str, ...] = ()

    def run(self, *threat_models: str, defenses: tuple[str, ...] = ()) -> Run:
        data, results = load_data(self.data), Results()
        selection = Selection.checked(data.image_shape[-1], self.defenses or defenses)
        selection = dataclasses.replace(selection, threat_models=threat_models)
        with workspace(self.out) as space:
            lineup = Lineup(space.stages, data, preset_for(self.preset, data.image_shape), seed=0)
            run_study(lineup, selection, results)
        results.rows = with_paper_figures(results.rows, data.name)
        return Run("buzz", data.name, 0, {}, versions(), hardware(), space.stages.times, results)


def study_from_arguments() -> Study:
    return tyro.cli(Study)


def print_tables(run: Run) -> None:
    for table in detailed_tables(run):
        print_table(table)
