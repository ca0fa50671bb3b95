"""One model's part of a grid: check the set-up, and then run each attack on each chunk.

A refusal does not stop the grid. It *withholds* the pairs of attack and threat that it concerns,
which then get no figures, and the others still run.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import jax
import numpy as np

from jaxdef.adapters.access import counts_queries, gives_scores, known_faults
from jaxdef.core.defense import ABSTAIN
from jaxdef.core.diagnostic import Diagnostic, RefusalError, enforce
from jaxdef.core.diagnostic_kinds import INCONCLUSIVE_KINDS
from jaxdef.core.images import check_labels
from jaxdef.core.output.progress import say
from jaxdef.core.output.run_progress import part
from jaxdef.core.output.warnings import listening, show
from jaxdef.core.runtime import hosts
from jaxdef.data.rows import Rows
from jaxdef.data.sampling import across_classes
from jaxdef.diagnostics.images import check_radius
from jaxdef.diagnostics.labels import check_order
from jaxdef.evaluation.attack_threat_pairs import Pair, add_attacks_with_sources
from jaxdef.evaluation.attacker import Attacker
from jaxdef.evaluation.chunk_results import ChunkResult, FinishedStage
from jaxdef.evaluation.chunks import Chunk, chunk_size, read_ahead
from jaxdef.evaluation.example_files import ExampleFiles
from jaxdef.evaluation.image_digests import digests_of
from jaxdef.evaluation.layout import Layout
from jaxdef.evaluation.models_and_data import ModelWithData
from jaxdef.evaluation.setup_checks import check_model, check_source
from jaxdef.evaluation.warning_log import Announce, WarningLog
from jaxdef.search.judge import Judge
from jaxdef.search.outcome import Outcome
from jaxdef.search.predict import batch_width, mesh_for
from jaxdef.search.problem import make_goals, random_targets
from jaxdef.search.settings import Settings
from jaxdef.storage.cache.stages import Stages

# If the data are in several chunks, the set-up is checked on this many images across the classes.
_CHECKED_IMAGES = 128

OnStanding = Callable[["ModelEvaluation", Pair, bool], None]
"""Is told that a pair's figure stands, and whether all the model's do, before side work begins."""


def _service_has_changed(judge: Judge, earlier: Outcome) -> bool:
    """Whether a `BlackBox` now labels the clean images otherwise, though its version is the same.

    An abstention is no sign of that, since a spent quota may cause it.
    """
    if not counts_queries(judge.defense):
        return False
    labels = np.asarray(judge.clean.label)
    differs = ((labels != earlier.clean_prediction) & (labels != ABSTAIN)).any()
    return bool(hosts.from_first(lambda: [differs])[0]) and not judge.is_random


class ModelEvaluation:
    """Evaluates one model. Its threats share the decoded images, the clean answers and the checks.

    Call `check_setup`, and then `run`.
    """

    def __init__(
        self,
        inputs: ModelWithData,
        pairs: list[Pair],
        settings: Settings,
        targeted: bool,
        layout: Layout,
    ) -> None:
        self.inputs, self.settings, self.layout = inputs, settings, layout
        self.subject, self.test = inputs.model.name, inputs.data.test
        self.attacker = Attacker(inputs, [pair.attack for pair in pairs])
        if inputs.sources:
            has_scores = gives_scores(inputs.model.defense)
            pairs = add_attacks_with_sources(pairs, inputs.data.image_shape, has_scores)
        classes = len(inputs.outputs)
        labels = check_labels(self.test.labels, len(self.test), classes)
        self.targets = random_targets(labels, classes, settings.seed) if targeted else None
        self.goals = make_goals(labels, self.targets, len(labels), classes)

        self.pairs = pairs
        """The pairs that are to get figures."""
        self.withheld: dict[Pair, Diagnostic] = {}
        """The pairs whose figures would be wrong, and why."""
        self.finished: dict[Pair, list[FinishedStage]] = defaultdict(list)
        """Each pair's stages so far, in the order of the chunks."""
        self.diagnostics: list[Diagnostic] = []
        """What the checks of the set-up found, other than refusals."""
        self.digests: list[np.ndarray] = []
        """For each chunk so far, its images' digests, by which a later run knows them again."""
        self._notes = [note for x in (inputs.model, *inputs.sources) for note in x.warnings]
        self._notes += inputs.data._warnings
        self._only_chunk: Chunk | None = None
        self._leave_out_what_cannot_run()

    def threat_names(self) -> list[str]:
        """The threats within which some attack is to get a figure."""
        return list(dict.fromkeys(pair.threat_name for pair in self.pairs))

    def _withhold(self, pairs: Iterable[Pair], refusal: Diagnostic) -> None:
        for pair in pairs:
            self.withheld.setdefault(pair, refusal)
        self.pairs = [pair for pair in self.pairs if pair not in self.withheld]

    def _record(self, found: list[Diagnostic], pairs: Iterable[Pair]) -> None:
        """Keep diagnostics about the set-up or, if one of them is a refusal, withhold `pairs`."""
        try:
            self.diagnostics += enforce(found, self.settings.allow)
        except RefusalError as error:
            self._withhold(pairs, error.diagnostic)

    def _leave_out_what_cannot_run(self) -> None:
        """Drop attacks that the model cannot serve, with a warning.

        They count as withheld only within a threat that is then left with no attack.
        """
        attacks = {pair.name: pair.attack for pair in self.pairs}
        reasons = {name: self.attacker.why_cannot_run(attack) for name, attack in attacks.items()}
        faults = {name: reason for name, reason in reasons.items() if reason}
        served = {pair.threat_name for pair in self.pairs if pair.name not in faults}
        for pair in self.pairs:
            if pair.threat_name not in served:
                self._withhold([pair], faults[pair.name])
        left_out = dict.fromkeys(pair.name for pair in self.pairs if pair.name in faults)
        self._notes += [f"{name} was left out: {faults[name]}" for name in left_out]
        self.pairs = [pair for pair in self.pairs if pair.name not in faults]

    def _chunk(self, images: np.ndarray, rows: slice | np.ndarray, first: int = 0) -> Chunk:
        """The chunk of `images`, which are these `rows` of the test split."""
        goals = jax.tree.map(lambda leaf: leaf[rows], self.goals)
        defense, total = self.inputs.model.defense, len(self.test)
        return Chunk(Judge(defense, images, goals, self.settings, first=first, total=total))

    def check_setup(self) -> None:
        """Choose the chunks' size, and check the model, the radii and the sources on the data."""
        pixels = self.test.pixels
        lanes = batch_width(self.settings.batch_size, pixels, mesh_for(self.inputs.model.defense))
        # Processes may differ in their devices, and must still make the same chunks.
        self._chunk_size = int(hosts.from_first(lambda: [chunk_size(pixels.shape, lanes)])[0])
        if isinstance(pixels, Rows):
            pixels.check()
        if len(pixels) <= self._chunk_size:
            # The attacks reuse this chunk, with the clean answers that the checks ask for.
            chunk = self._only_chunk = self._chunk(np.asarray(pixels[:]), slice(None))
        else:
            rows = across_classes(self.test.labels, _CHECKED_IMAGES)
            chunk = self._chunk(np.asarray(pixels[rows]), rows)
        self._check(chunk.judge)

    def _check(self, judge: Judge) -> None:
        for fault in known_faults(judge.defense):
            if fault.kind not in self.settings.allow:
                self._withhold(self.pairs, fault)
                return
        model_diagnostics = check_model(judge, self.inputs)
        self._record(model_diagnostics, self.pairs)
        for name, threat in {pair.threat_name: pair.threat for pair in self.pairs}.items():
            found = check_radius(threat, judge.images, np.asarray(judge.goals.label))
            self._record(found, [pair for pair in self.pairs if pair.threat_name == name])
        if not self.pairs:
            return
        # What the model shows too is a fault of the data, and is not repeated for each source.
        reported = {found.kind for found in model_diagnostics}
        for source in self.inputs.sources:
            found = [x for x in check_source(source.defense, judge) if x.kind not in reported]
            users = [pair for pair in self.pairs if not pair.attack._chooses_attacks]
            self._record([x._within(f"About the source {source.name}") for x in found], users)

    def _chunks(self) -> Iterator[Chunk]:
        if self._only_chunk is not None:
            yield self._only_chunk
            self._only_chunk = None  # Free its images before the next model's turn.
            return
        for first, split in read_ahead(self.test, self._chunk_size):
            say(f"Images {first + 1:,} to {first + len(split):,} of {len(self.test):,}")
            yield self._chunk(split.pixels, slice(first, first + self._chunk_size), first)

    def run(
        self,
        stages: Stages,
        example_files: Mapping[Pair, ExampleFiles],
        log: WarningLog,
        on_standing: OnStanding,
    ) -> None:
        """Run each pair on each chunk, and fill `finished`.

        A pair that is refused on some chunk is withheld as a whole. `example_files` is empty if the
        run has no folder. While `on_standing` is called, `finished` holds the early result.
        """
        seed = self.settings.seed
        pairs = [self.attacker.with_trained_flow(pair, stages, seed) for pair in self.pairs]
        pairs.sort(key=lambda pair: pair.attack._chooses_attacks)  # Their side work comes last.
        for chunk in self._chunks():
            self.digests.append(digests_of(chunk.judge.images))
            for pair in pairs:
                if pair in self.withheld:
                    continue
                try:
                    # A stage holds Python's warnings back until it ends, so these are printed.
                    with (
                        listening(partial(self._warn, show, log, pair)),
                        part(pair.name, len(chunk.judge.images)),
                    ):
                        files = example_files.get(pair)
                        stage = self._run_stage(stages, pair, chunk, files, on_standing)
                    found = enforce(stage.result.outcome.diagnostics, self.settings.allow)
                except RefusalError as error:
                    self._withhold([pair], error.diagnostic)
                    say(f"{pair.name}: withheld ({error.diagnostic.kind})")
                    continue
                self.finished[pair].append(stage)
                self._warn(log.announce, log, pair, found)
            if not self.pairs:
                self._only_chunk = None
                return
        if len(self.test) > self._chunk_size:
            self._check_class_order(self.pairs[0])

    def _run_stage(
        self,
        stages: Stages,
        pair: Pair,
        chunk: Chunk,
        files: ExampleFiles | None,
        on_standing: OnStanding,
    ) -> FinishedStage:
        """Attack one chunk and store its examples, unless an earlier run has done so."""
        place, judge = self.layout.place(self.subject, pair), chunk.judge
        key = self.attacker.cache_key(pair, judge)
        on_disk = stages.name_of(place.stage_name(pair.file_name), key)
        digest = on_disk.rpartition("-")[2]
        name = f"{pair.file_name}-{digest}"

        rows = range(judge.first, judge.first + len(judge.images))

        def keep(outcome: Outcome) -> ChunkResult:
            if files is not None:
                hosts.on_first(lambda: files.add(name, outcome.x_adv))
            return ChunkResult.of(outcome, chunk)

        def tell_early(outcome: Outcome) -> None:
            self._tell_early(pair, FinishedStage(name, rows, keep(outcome)), on_standing)

        def compute(on_verdict: Callable[[Outcome], None]) -> ChunkResult:
            # Several processes could disagree on whether there is side work, and so on this call.
            tells = rows.stop == len(self.test) and jax.process_count() == 1
            return keep(self.attacker.attack(pair, judge, on_verdict if tells else None))

        def can_reuse(stored: ChunkResult) -> bool:
            if _service_has_changed(judge, stored.outcome):
                say(f"{pair.name}: the BlackBox's answers have changed, so it is attacked again")
                return False
            return files is None or not hosts.from_first(lambda: [files.lacks(name)])[0]

        if stages.folder is not None:
            hosts.on_first(lambda: place.adopt_stage(stages.folder, name))
        result = stages.named(on_disk, compute, can_reuse, on_verdict=tell_early)
        return FinishedStage(name, rows, result)

    def _tell_early(self, pair: Pair, last: FinishedStage, on_standing: OnStanding) -> None:
        """Call `on_standing` with the pair's last stage as it is before its side work."""
        self.finished[pair].append(last)
        try:
            stages = [self.finished[x] for x in self.pairs]
            is_whole = all(x and x[-1].rows == last.rows for x in stages)
            if last.rows.start:
                self._check_class_order(pair)
            if pair not in self.withheld:
                on_standing(self, pair, is_whole)
        finally:
            self.finished[pair].pop()

    def _warn(
        self, announce: Announce, log: WarningLog, pair: Pair, found: Iterable[Diagnostic]
    ) -> None:
        """Announce what an attack has found, less what the set-up's checks had found already.

        Whether a figure is inconclusive is announced at the end, when all the chunks are known.
        """
        new = [x for x in found if x not in self.diagnostics and x.kind not in INCONCLUSIVE_KINDS]
        announce(log.attack_texts(self.subject, pair, new))

    def _check_class_order(self, pair: Pair) -> None:
        """Check the labels again on all the chunks, since a sample may miss a few wrong classes."""
        stages = self.finished[pair]
        answers = np.concatenate([stage.result.outcome.clean_prediction for stage in stages])
        classes, names = len(self.inputs.outputs), self.inputs.ordered_names
        found = check_order(self.test.labels, answers, classes, names)
        known = {diagnostic.kind for diagnostic in self.diagnostics}
        new = [x for x in found if x.handling == "refused" or x.kind not in known]
        self._record(new, self.pairs)

    def setup_notes(self) -> list[Diagnostic | str]:
        """What a reader of this model's figures should know. It is empty if there are none."""
        return [*self._notes, *self.diagnostics] if self.pairs else []

    def withheld_notes(self) -> list[str]:
        """A text for each refusal, which names the figures that it withholds."""
        figures = defaultdict(list)
        for pair, refusal in self.withheld.items():
            figures[refusal].append(f"{pair.name} at {pair.threat_name}")
        return [
            f"Withheld: {', '.join(names)}. {RefusalError(refusal)}"
            for refusal, names in figures.items()
        ]

    def withheld_entries(self) -> list[dict[str, str]]:
        """The withheld figures, as `Results.withheld` lists them."""
        return [
            {
                "subject": self.subject,
                "threat": pair.threat_name,
                "attack": pair.name,
                "kind": refusal.kind,
                "reason": str(refusal),
            }
            for pair, refusal in self.withheld.items()
        ]
