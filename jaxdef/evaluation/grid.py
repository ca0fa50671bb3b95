"""Every model under every attack and threat, as one run."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from jaxdef.core import hosts
from jaxdef.core.attack import Attack
from jaxdef.core.diagnostic import RefusalError
from jaxdef.core.errors import InputError
from jaxdef.core.threats import Threat
from jaxdef.evaluation.attacking import Evaluation, Options
from jaxdef.evaluation.examples import Examples, check_disk
from jaxdef.evaluation.inputs import Inputs, Request, naming_model, open_inputs
from jaxdef.evaluation.naming import folder_name
from jaxdef.evaluation.notices import Notices, withheld_entries
from jaxdef.evaluation.pairs import Pair, needs_flow, pair_up
from jaxdef.evaluation.summary import Summary, across_radii
from jaxdef.report.attack_settings import attack_settings
from jaxdef.report.grids import join_cells
from jaxdef.report.results import Results
from jaxdef.report.text import radius_text
from jaxdef.report.workspace import Workspace, describe, quiet_workspace
from jaxdef.storage.identity import Identity
from jaxdef.storage.runs.folder import EXAMPLES, PREDICTIONS
from jaxdef.storage.runs.rows import subject_name
from jaxdef.storage.runs.settings import recorded
from jaxdef.storage.runs.spreadsheet import write_users_csv
from jaxdef.storage.stages import Stages

_FLOW_IMAGES = 15_000
# File systems allow 255, and a stage's name has a digest too.
_LONGEST_NAME = 220


@dataclasses.dataclass
class Grid:
    """Making one opens all the models, and refuses what could not be finished."""

    request: Request
    attacks: dict[str, Attack]
    threats: dict[str, Threat]
    options: Options
    radii: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """By threat, as the user wrote them."""

    def __post_init__(self) -> None:
        self.pairs, self.warnings = pair_up(self.attacks, self.threats)
        self.inputs, notes = open_inputs(self.request)
        self.warnings += notes
        self.is_single = len(self.inputs) == len(self.threats) == 1
        self.evaluations: list[Evaluation] = []
        for inputs in self.inputs:
            with self._naming(inputs):
                self.evaluations.append(self._evaluation(inputs))
        self._refuse_if_nothing_is_left()

    def _refuse_if_nothing_is_left(self) -> None:
        if not any(x.pairs for x in self.evaluations):
            with self._naming(self.inputs[0]):
                raise RefusalError(next(iter(self.evaluations[0].withheld.values())))

    def _naming(self, inputs: Inputs) -> contextlib.AbstractContextManager[None]:
        return naming_model(inputs.model.name if len(self.inputs) > 1 else None)

    def _evaluation(self, inputs: Inputs) -> Evaluation:
        trains_flow = inputs.sources and any(map(needs_flow, self.attacks.values()))
        evaluation = Evaluation(
            *(inputs.model, inputs.sources, inputs.data.test, inputs.starts),
            self.pairs,
            self.options,
            flow_images=inputs.training_images(_FLOW_IMAGES) if trains_flow else None,
            ordered_names=inputs.ordered_names,
        )
        evaluation.warnings += inputs.data._warnings
        evaluation.leave_out_what_cannot_run()
        return evaluation

    def _places(self, evaluation: Evaluation, pair: Pair) -> tuple[str, str]:
        """Where this run keeps a cell's attack, and where a grid or a single run would have."""
        nested = (
            f"{subject_name(evaluation.model.name)}/{folder_name(pair.threat_name)}/{pair.name}"
        )
        if self.is_single:
            return pair.name, nested
        if len(nested.encode()) > _LONGEST_NAME:
            raise InputError(f"{nested} is too long for a file's name; give shorter names")
        return nested, pair.name

    def _kept(self, out: Path | None, keep: bool) -> list[dict[Pair, Examples]]:
        def examples(evaluation: Evaluation, pair: Pair) -> Examples:
            place, former = self._places(evaluation, pair)
            return Examples(out, place, evaluation.test.pixels.shape, keep, former)

        return [{pair: examples(x, pair) for pair in x.pairs} for x in self.evaluations]

    def _settings(self, inputs: Inputs, summary: Summary) -> dict[str, Any]:
        threat, options, test = summary.threat, self.options, inputs.data.test
        others = {name: x for name, x in recorded(threat).items() if name != "eps"}
        flags = {x: y for x, y in vars(self.request.options).items() if y}
        return {
            "model": inputs.model.name,
            "sources": [source.name for source in inputs.sources],
            "threat": summary.threat_name,
            "norm": threat.name,
            "eps": self.radii.get(summary.threat_name) or radius_text(float(threat.eps)),  # type: ignore[arg-type]
            **({"threat_settings": others} if others else {}),
            "images": len(test),
            "image_shape": test.pixels.shape[1:],
            "attacks": {name: recorded(x) for name, x in summary.attacks.items()},
            **attack_settings(summary.attacks),
            "targeted": options.targeted,
            "eight_bit": options.eight_bit,
            "all_steps": not options.stop_early,
            "batch_size": options.batch_size,
            "precision": options.precision,
            **({"allow": sorted(options.allow)} if options.allow else {}),
            **({"normalise": str(inputs.normalisation)} if inputs.normalisation else {}),
            **{x: str(y) if x == "labels" else y for x, y in flags.items()},
            **({"visible_classes": len(inputs.class_names)} if self.request.hide else {}),
        }

    def _check(self, notices: Notices) -> None:
        for inputs, evaluation in zip(self.inputs, self.evaluations, strict=True):
            with self._naming(inputs):
                if evaluation.pairs:
                    evaluation.check()
        self._refuse_if_nothing_is_left()
        notices.announce(self._doubts(notices))

    def _doubts(self, notices: Notices) -> list[str]:
        """What is withheld, and then the doubts about the set-up."""
        withheld = [text for x in self.evaluations for text in notices.check_withheld(x)]
        check_models = [text for x in self.evaluations for text in notices.check_setup(x)]
        return withheld + self.warnings + check_models

    def _attack(
        self, stages: Stages, kept: list[dict[Pair, Examples]], notices: Notices
    ) -> list[list[Summary]]:
        """For each model, a summary for each threat that is not withheld."""
        summaries = []
        for inputs, evaluation, own in zip(self.inputs, self.evaluations, kept, strict=True):
            tell = partial(notices.during, evaluation), partial(notices.after, evaluation)
            with self._naming(inputs):
                finished = evaluation.run(stages, own, *tell) if evaluation.pairs else {}
            threats = [x for x in self.threats if any(x == y.threat_name for y in finished)]
            summaries.append(
                [Summary(evaluation, x, finished, inputs.class_names) for x in threats]
            )
        self._refuse_if_nothing_is_left()
        return summaries

    def _results(
        self, summaries: list[list[Summary]], notices: Notices
    ) -> tuple[dict[str, Any], Results]:
        cells, warnings = [], self._doubts(notices)
        for inputs, own in zip(self.inputs, summaries, strict=True):
            if own:
                warnings += notices.check_model(own[0].evaluation, across_radii(own))
            cells += [(self._settings(inputs, x), x.results()) for x in own]
        settings, results = cells[0] if self.is_single else join_cells(cells)
        results.warnings[:0] = warnings
        if withheld := [entry for x in self.evaluations for entry in withheld_entries(x)]:
            results.details["withheld"] = withheld
        notices.announce(results.warnings)
        return settings, results

    def _predictions(self, summaries: list[list[Summary]]) -> list[list[str]]:
        """A header, and a row for each image of each cell."""
        cells = [(x, x.predictions()) for own in summaries for x in own]
        header, rows = [*dict.fromkeys(name for _, columns in cells for name in columns)], []
        for summary, columns in cells:
            names = [] if self.is_single else [summary.subject, summary.threat_name]
            blank = [""] * len(columns["index"])
            rows += [
                [*names, *x] for x in zip(*(columns.get(y, blank) for y in header), strict=True)
            ]
        return [["subject", "threat"] * (not self.is_single) + header, *rows]

    def _identify_models(self) -> str:
        walk = Identity()
        digest = walk.of([y.identity for x in self.inputs for y in (x.model, *x.sources)])
        return "unidentified" if walk.unidentified else digest

    def run(
        self,
        out: Path | None,
        keep_examples: bool,
        announce: Callable[[list[str]], None],
        hold: Callable[..., contextlib.AbstractContextManager[Workspace]] = quiet_workspace,
    ) -> Results:
        """`announce` gets each of the results' warnings once, as soon as it is known."""
        # Weights that a function closes over escape the engine's own comparison.
        if not (same := hosts.agree(self._identify_models)):
            self.warnings.append(
                "The processes' models differ, so they did not share the work. Any files hold "
                "the figures of the first process's model."
            )
        with hosts.sharing(same):
            return self._run(out, keep_examples, Notices(announce, self.is_single), hold)

    def _run(
        self,
        out: Path | None,
        keep_examples: bool,
        notices: Notices,
        hold: Callable[..., contextlib.AbstractContextManager[Workspace]],
    ) -> Results:
        kept = self._kept(out, keep_examples)
        about = "evaluate", self.inputs[0].data.name, self.options.seed
        if out is None:
            self._check(notices)
            summaries = self._attack(stages := Stages(None), kept, notices)
            settings, results = self._results(summaries, notices)
            return describe(results, *about, settings, stages.times)

        files = [(x, pair.threat.name) for own in kept for pair, x in own.items()]
        with hold(out, [PREDICTIONS, *(x.name for x, _ in files)]) as space:
            hosts.on_first(lambda: check_disk(out, files))
            self._check(notices)
            summaries = self._attack(space.stages, kept, notices)
            settings, results = self._results(summaries, notices)

            def write(folder: Path) -> dict[Path, Path]:
                write_users_csv(folder / PREDICTIONS, self._predictions(summaries))
                ready = {}
                for inputs, own, examples in zip(self.inputs, summaries, kept, strict=True):
                    for summary in own:
                        for pair in summary.pairs:
                            x = examples[pair]
                            ready[x.name] = summary.join(pair.name, x, inputs.outputs)
                return ready

            space.finish(*about, settings, results, write, (EXAMPLES, PREDICTIONS))
            for examples, _ in files:
                hosts.on_first(examples.remove_copies)
        return results
