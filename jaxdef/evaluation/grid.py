"""Runs every model under every attack and threat, and publishes the whole as one run."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxdef.core.attack import Attack
from jaxdef.core.diagnostic import RefusalError
from jaxdef.core.errors import InputError
from jaxdef.core.output.run_progress import whole_run
from jaxdef.core.output.text import printable
from jaxdef.core.runtime import hosts
from jaxdef.core.threats import Threat
from jaxdef.evaluation.across_radii import compare_radii
from jaxdef.evaluation.attack_threat_pairs import Pair, pair_up
from jaxdef.evaluation.default_folder import default_folder
from jaxdef.evaluation.early_verdict import verdict_sentence
from jaxdef.evaluation.example_files import ExampleFiles, check_disk, published_name
from jaxdef.evaluation.gate import Requirements
from jaxdef.evaluation.layout import Layout
from jaxdef.evaluation.model_evaluation import ModelEvaluation
from jaxdef.evaluation.models_and_data import (
    ModelWithData,
    Request,
    errors_naming,
    open_models_and_data,
)
from jaxdef.evaluation.per_image import example_columns, predictions_table
from jaxdef.evaluation.recorded_settings import recorded_settings
from jaxdef.evaluation.summary import Cell, CellSummary
from jaxdef.evaluation.unique_names import file_names
from jaxdef.evaluation.warning_log import Announce, WarningLog
from jaxdef.report.grids import join_cells
from jaxdef.report.results import Results
from jaxdef.report.workspace import Workspace, quiet_workspace
from jaxdef.search.settings import Settings
from jaxdef.storage.fingerprints.objects import Identity
from jaxdef.storage.runs.folder import EXAMPLES, PREDICTIONS, as_json
from jaxdef.storage.runs.spreadsheet import write_users_csv

_Files = dict[ModelEvaluation, dict[Pair, ExampleFiles]]
_OpenWorkspace = Callable[..., contextlib.AbstractContextManager[Workspace]]


class Grid:
    """Models, attacks and threats, ready to run.

    Making a grid opens all its models, and refuses whatever could not be finished. Nothing is
    written until `run`.

    Args:
        request: The models and the data.
        attacks, threats: By the names that their rows get.
        settings: How to search and judge.
        targeted: Aim at a randomly drawn wrong class.
        requirements: What the gate asks, which may be nothing.
        radii_as_written: By threat, the radius as `run.json` is to record it, such as "8/255".
    """

    def __init__(
        self,
        request: Request,
        attacks: Mapping[str, Attack],
        threats: Mapping[str, Threat],
        settings: Settings,
        targeted: bool,
        requirements: Requirements,
        radii_as_written: Mapping[str, str] | None = None,
    ) -> None:
        seed = settings.seed
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**30:
            raise InputError(f"the seed is {seed!r}; it must be from 0 to {2**30 - 1}")
        if not isinstance(targeted, bool | np.bool_):
            raise InputError("targeted is true or false; for targets of your own, use jaxdef.run")
        self._request, self._settings = request, settings
        self._requirements, self._radii_as_written = requirements, radii_as_written or {}
        pairs, left_out = pair_up(attacks, threats)
        models, notes = open_models_and_data(request)
        self._warnings = left_out + notes
        self._has_one_model = len(models) == 1
        folders = file_names(inputs.model.name for inputs in models)
        self._layout = Layout(self._has_one_model and len(threats) == 1, folders)
        self._evaluations: list[ModelEvaluation] = []
        for inputs in models:
            with self._errors_naming(inputs):
                evaluation = ModelEvaluation(inputs, pairs, settings, targeted, self._layout)
            self._evaluations.append(evaluation)
        self._refuse_if_nothing_is_left()
        for cell in self._cells():
            requirements.prepare(cell, self._recorded_settings(cell), seed)
        self._warnings += requirements.warnings

    def _cells(self) -> list[Cell]:
        return [Cell(x, name) for x in self._evaluations for name in x.threat_names()]

    def default_folder(self, keep_examples: bool) -> Path:
        """A folder for this run alone, which the same grid will choose again."""
        cells = self._cells()
        records = [self._recorded_settings(cell) | {"batch_size": None} for cell in cells]
        settings = as_json([records, self._settings.seed, keep_examples], 0)
        return default_folder(cells, settings, self._requirements.is_baseline)

    def _errors_naming(self, inputs: ModelWithData) -> contextlib.AbstractContextManager[None]:
        return errors_naming(None if self._has_one_model else inputs.model.name)

    def _remaining(self) -> list[ModelEvaluation]:
        """The models of which not every figure is withheld."""
        return [evaluation for evaluation in self._evaluations if evaluation.pairs]

    def _refuse_if_nothing_is_left(self) -> None:
        if not self._remaining():
            first = self._evaluations[0]
            with self._errors_naming(first.inputs):
                raise RefusalError(next(iter(first.withheld.values())))

    def run(
        self,
        out: Path | None,
        keep_examples: bool,
        announce: Announce,
        open_workspace: _OpenWorkspace = quiet_workspace,
    ) -> Results:
        """Check, attack, and publish the run in `out`, if there is such a folder.

        `announce` gets each warning as soon as it is known. The command passes an `open_workspace`
        that also shows progress and prints the tables.
        """
        if out is not None and self._requirements.is_baseline(out):
            raise InputError(f"this run would replace its baseline, {out}; choose another --out")
        log = WarningLog(announce, self._layout)
        products = [PREDICTIONS] + [
            published_name(self._layout.place(evaluation.subject, pair))
            for evaluation in self._evaluations
            for pair in evaluation.pairs
        ]
        with hosts.sharing(self._processes_agree()), open_workspace(out, products) as space:
            files = self._example_files(out, keep_examples)
            for evaluation in self._remaining():
                with self._errors_naming(evaluation.inputs):
                    evaluation.check_setup()
            self._refuse_if_nothing_is_left()
            log.announce(self._setup_warnings(log))

            on_standing = partial(self._tell_verdict, space, files, log)
            with whole_run(sum(len(x.test) * len(x.pairs) for x in self._remaining())):
                for evaluation in self._remaining():
                    with self._errors_naming(evaluation.inputs):
                        evaluation.run(space.stages, files[evaluation], log, on_standing)
            self._refuse_if_nothing_is_left()
            return self._publish(space, files, log)

    def _tell_verdict(
        self,
        space: Workspace,
        files: _Files,
        log: WarningLog,
        evaluation: ModelEvaluation,
        pair: Pair,
        is_whole: bool,
    ) -> None:
        """Before an attack's side work, print its figure. Publish the run if that was the last."""
        saves = space.folder is not None and is_whole and evaluation is self._remaining()[-1]
        if saves:
            self._publish(space, files, log, early=True)
        if space.prints:
            where = f" It is saved in {space.folder}." if saves else ""
            print(printable(verdict_sentence(evaluation, pair) + where), flush=True)

    def _processes_agree(self) -> bool:
        """Whether all processes have the same models, and so may share the work.

        The engine compares its inputs too, but cannot see weights that a function closes over.
        """

        def identify_models() -> str:
            inputs = [evaluation.inputs for evaluation in self._evaluations]
            walk = Identity()
            digest = walk.of([model.identity for x in inputs for model in (x.model, *x.sources)])
            return "unidentified" if walk.unidentified else digest

        if hosts.agree(identify_models):
            return True
        self._warnings.append(
            "The processes' models differ, so they did not share the work. Any files hold the "
            "figures of the first process's model."
        )
        return False

    def _example_files(self, out: Path | None, keep: bool) -> _Files:
        """Where each attack's examples go. It is an error if the disk has no room for them."""
        files: _Files = {evaluation: {} for evaluation in self._evaluations}
        if out is None:
            return files
        for evaluation, own in files.items():
            for pair in evaluation.pairs:
                place = self._layout.place(evaluation.subject, pair)
                own[pair] = ExampleFiles(out, place, evaluation.test.pixels.shape, keep)
        with_norms = [(x, pair.threat.name) for own in files.values() for pair, x in own.items()]
        hosts.on_first(lambda: check_disk(out, with_norms))
        return files

    def _setup_warnings(self, log: WarningLog) -> list[str]:
        """What is withheld, then the warnings about the grid, and then those about each model."""
        withheld, model_warnings = [], []
        for evaluation in self._evaluations:
            withheld += log.model_texts(evaluation.subject, evaluation.withheld_notes())
            model_warnings += log.model_texts(evaluation.subject, evaluation.setup_notes())
        return withheld + self._warnings + model_warnings

    def _publish(
        self, space: Workspace, files: _Files, log: WarningLog, early: bool = False
    ) -> Results:
        """Gather the cells' results, and write them with the examples and `predictions.csv`.

        An `early` run lacks only side work, and will be published again with that.
        """
        cells: list[CellSummary] = []
        warnings = self._setup_warnings(log)
        for evaluation in self._remaining():
            own = [CellSummary(evaluation, name) for name in evaluation.threat_names()]
            warnings += log.model_texts(evaluation.subject, compare_radii(own))
            cells += own
        parts = [(self._recorded_settings(cell), cell.results()) for cell in cells]
        settings, results = join_cells(parts, single=self._layout.is_single)
        results.warnings = warnings + results.warnings
        withheld = [x for evaluation in self._evaluations for x in evaluation.withheld_entries()]
        if withheld:
            results.details["withheld"] = withheld
        if (gate := self._requirements.verdict(self._evaluations, cells, results)) is not None:
            results.details["gate"] = {"status": gate.status, **vars(gate)}
        if not early:
            log.announce(results.warnings)

        def write_products(draft: Path) -> dict[Path, Path]:
            write_users_csv(draft / PREDICTIONS, predictions_table(cells, self._layout))
            joined = {}
            for cell in cells:
                for pair in cell.pairs:
                    own = files[cell.evaluation][pair]
                    rows = {stage.name: stage.rows for stage in cell.stages[pair.name]}
                    joined[own.name] = own.join(rows, example_columns(cell, pair.name))
            return joined

        data, seed = self._evaluations[0].inputs.data.name, self._settings.seed
        outdated = EXAMPLES, PREDICTIONS
        space.finish(
            "evaluate", data, seed, settings, results, write_products, outdated, early=early
        )
        for of_model in files.values():
            for of_attack in of_model.values():
                hosts.on_first(of_attack.remove_copies)
        return results

    def _recorded_settings(self, cell: Cell) -> dict[str, Any]:
        return recorded_settings(cell, self._request, self._radii_as_written.get(cell.threat_name))
