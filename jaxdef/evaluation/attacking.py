"""Checking the set-up, and then running each attack on each chunk as a stage."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdef.adapters.access import count_classes, counts_queries, gives_scores, known_faults
from jaxdef.attacks import Auto, CGAttack, PriorGuided
from jaxdef.attacks.cascade import members
from jaxdef.core import hosts
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.diagnostic import Diagnostic, RefusalError, enforce
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_labels
from jaxdef.core.precision import Precision, check_precision
from jaxdef.core.progress import say
from jaxdef.core.threats import Threat
from jaxdef.core.warnings import listening
from jaxdef.data import Split
from jaxdef.data.rows import Rows
from jaxdef.data.sampling import across_classes
from jaxdef.defenses import Ensemble
from jaxdef.diagnostics import labels
from jaxdef.diagnostics.blind_attack import check_gradient_attack
from jaxdef.diagnostics.corrections import NAIVE_SEARCHES
from jaxdef.diagnostics.images import check_radius
from jaxdef.engine.judge import judged
from jaxdef.engine.run import make_examples, solve
from jaxdef.evaluation.chunks import Chunk, chunk_size, read_ahead
from jaxdef.evaluation.examples import Examples
from jaxdef.evaluation.models import OpenModel
from jaxdef.evaluation.pairs import Pair, needs_flow, needs_surrogate, with_sources
from jaxdef.evaluation.setup import check_model, check_source
from jaxdef.evaluation.tally import Tally
from jaxdef.search.evaluator import Evaluator
from jaxdef.search.gradients import check_gradient, follows_true_gradient
from jaxdef.search.outcome import Outcome
from jaxdef.search.predict import batch_width, mesh_for
from jaxdef.search.problem import (
    Problem,
    check_scores,
    make_goals,
    random_targets,
)
from jaxdef.search.starts import Starts
from jaxdef.storage.stages import Stages
from jaxdef.training.flow import train_flow

# Of data in several chunks, the set-up is checked on this many.
_CHECKED_IMAGES = 128


@dataclasses.dataclass(frozen=True)
class Options:
    targeted: bool
    eight_bit: bool
    stop_early: bool
    seed: int
    batch_size: int | None
    precision: Precision
    allow: frozenset[str] = frozenset()
    """The kinds of diagnostic that the user wants neither refused nor corrected."""

    def __post_init__(self) -> None:
        check_precision(self.precision)
        if not isinstance(self.seed, int | np.integer) or not 0 <= self.seed < 2**30:
            raise InputError(f"the seed is {self.seed!r}; it must be from 0 to {2**30 - 1}")
        if self.batch_size is not None and self.batch_size < 1:
            raise InputError(f"the batch size is {self.batch_size}; it must be at least 1")
        if not isinstance(self.targeted, bool | np.bool_):
            raise InputError("targeted is true or false; for targets of your own, use jaxdef.run")


class Finished(NamedTuple):
    """An attack on a chunk."""

    stage: str
    rows: range
    tally: Tally


Tell = Callable[[Pair, Iterable[Diagnostic]], None]
"""Shows the user what was found about a pair."""


@dataclasses.dataclass
class Evaluation:
    """One model's. Its threats share the decoded images, the clean answers and the checks."""

    model: OpenModel
    sources: Sequence[OpenModel]
    """If any, the examples are made on their ensemble, and transferred."""
    test: Split
    starts: Split
    pairs: list[Pair]
    options: Options
    flow_images: Split | None = None
    """Training images for CG-Attack's flow."""
    ordered_names: Sequence[str] = ()
    """The data's classes, if only their order ties them to the model's outputs."""

    def __post_init__(self) -> None:
        self.seed, self.batch_size = self.options.seed, self.options.batch_size
        for attack in (pair.attack for pair in self.pairs):
            if self.transfers(attack) and any(isinstance(x, Auto) for x in members(attack)):
                raise InputError("auto cannot transfer inside a cascade; list it by itself")
            if needs_flow(attack) and not self.sources:
                raise InputError("cg trains its flow on surrogates; name them with --sources")
            if needs_surrogate(attack) and not self.sources:
                raise InputError("prior follows surrogates; name them with --sources")
        self.shape = self.test.pixels.shape[1:]
        if self.sources:
            self.pairs = with_sources(self.pairs, self.shape, gives_scores(self.model.defense))
        self.classes = classes = count_classes(self.model.defense, self.shape)
        for source in self.sources:
            if (theirs := count_classes(source.defense, self.shape)) != classes:
                raise InputError(f"{source.name} has {theirs} classes and the model has {classes}")
        truth = check_labels(self.test.labels, len(self.test), classes)
        self.starts = self.starts[np.flatnonzero(self.starts.labels < classes)]
        self.targets = random_targets(truth, classes, self.seed) if self.options.targeted else None
        self.goals = make_goals(truth, self.targets, len(truth), classes)
        self._ensemble = Ensemble([x.defense for x in self.sources]) if self.sources else None
        pool = self.starts.pixels, self.starts.labels, self.shape, classes
        self._starts = {transfers: Starts(*pool) for transfers in (False, True)}
        self.warnings = [note for x in (self.model, *self.sources) for note in x.warnings]
        self.diagnostics: list[Diagnostic] = []
        """About the set-up. They hold no refusal."""
        self.withheld: dict[Pair, Diagnostic] = {}
        """The pairs whose figures would be wrong, and why. They are no longer among `pairs`."""

    def transfers(self, attack: Attack) -> bool:
        return bool(self.sources) and not isinstance(attack, CGAttack | PriorGuided | Auto)

    def _attacked(self, attack: Attack) -> Defense:
        return self._ensemble if self._ensemble and self.transfers(attack) else self.model.defense

    def _withhold(self, pairs: Iterable[Pair], refusal: Diagnostic) -> None:
        self.withheld |= {pair: refusal for pair in pairs if pair not in self.withheld}
        self.pairs = [pair for pair in self.pairs if pair not in self.withheld]

    def _note(self, found: list[Diagnostic], pairs: Iterable[Pair]) -> None:
        """Take in diagnostics about the set-up. A refusal among them withholds `pairs`."""
        try:
            self.diagnostics += enforce(found, self.options.allow)
        except RefusalError as error:
            self._withhold(pairs, error.diagnostic)

    def _why_not(self, attack: Attack) -> Diagnostic | None:
        """Why an attack does not suit a `BlackBox`, which declares what it gives."""
        defense = self._attacked(attack)
        try:
            check_scores(attack, defense)
            if counts_queries(defense) and any(map(follows_true_gradient, members(attack))):
                check_gradient(defense, self.shape)
        except RefusalError as error:
            return error.diagnostic
        return None

    def leave_out_what_cannot_run(self) -> None:
        """That is no fault, unless it leaves a threat with no attack."""
        attacks = {pair.name: pair.attack for pair in self.pairs}
        faults = {name: x for name, attack in attacks.items() if (x := self._why_not(attack))}
        served = {pair.threat_name for pair in self.pairs if pair.name not in faults}
        for pair in self.pairs:
            if pair.threat_name not in served:
                self._withhold([pair], faults[pair.name])
        left_out = dict.fromkeys(pair.name for pair in self.pairs if pair.name in faults)
        self.warnings += [f"{name} was left out: {faults[name]}" for name in left_out]
        self.pairs = [pair for pair in self.pairs if pair.name not in faults]

    def _with_flow(self, pair: Pair, stages: Stages) -> Pair:
        if not needs_flow(pair.attack) or self.flow_images is None:
            return pair
        inputs = np.asarray(self.flow_images.pixels), self.flow_images.labels, pair.threat
        train = partial(train_flow, [x.defense for x in self.sources], *inputs, seed=self.seed)  # type: ignore[arg-type]
        identity = [source.identity for source in self.sources], inputs, self.seed
        flow = stages.cached("train-flow", identity, train)
        return dataclasses.replace(pair, attack=pair.attack.replace(flow=flow))

    def _chunk(self, images: np.ndarray, rows: Any, first: int = 0) -> Chunk:
        goals = jax.tree.map(lambda leaf: leaf[rows], self.goals)
        return Chunk(
            Evaluator(self.model.defense, images, goals, self.seed, self.batch_size, first=first)
        )

    def _check(self, chunk: Chunk) -> None:
        for fault in known_faults(self.model.defense):
            if fault.kind not in self.options.allow:
                self._withhold(self.pairs, fault)
                return
        is_limited = len(self.test) < len(self.starts)
        found = check_model(chunk, self.starts, self.ordered_names, is_limited)
        self._note(found, self.pairs)
        evaluator, kinds = chunk.evaluator, {x.kind for x in found}
        for name, threat in {x.threat_name: x.threat for x in self.pairs}.items():
            doubts = check_radius(threat, evaluator.images, np.asarray(evaluator.goals.label))
            self._note(doubts, [x for x in self.pairs if x.threat_name == name])
        for source in self.sources if self.pairs else ():
            own = [x for x in check_source(source.defense, chunk) if x.kind not in kinds]
            users = [x for x in self.pairs if not isinstance(x.attack, Auto)]
            self._note([x._within(f"About the source {source.name}") for x in own], users)

    def _attack(self, pair: Pair, chunk: Chunk) -> Outcome:
        attack, threat = pair.attack, pair.threat
        evaluator, transfers = chunk.evaluator, self.transfers(attack)
        if needs_surrogate(attack):  # Only here, since the stage's key has the sources already.
            attack = attack.replace(surrogate=self._ensemble)
        problem = Problem(
            self._attacked(attack),
            evaluator.images,
            evaluator.goals,
            self.seed,
            self.batch_size,
            first=evaluator.first,
            total=len(self.test),
            attack=attack,
            threat=threat,
            starts=self._starts[transfers],
            num_classes=self.classes,
            eight_bit=self.options.eight_bit,
            precision=self.options.precision,
            allow=self.options.allow,
        )
        if not transfers:
            return solve(problem, chunk.baseline, self.options.stop_early)
        before = [x._within("About the sources") for x in check_gradient_attack(problem)]
        enforce(before, self.options.allow)
        examples, found = make_examples(problem)
        baseline = chunk.baseline
        outcome = judged(evaluator, baseline.clean, baseline.random, examples, threat)
        found = [*outcome.diagnostics, *before, *(x._within("About the sources") for x in found)]
        return outcome.replace(modules=problem.searched.describe())._diagnosed(found)

    def _inputs(self, threat: Threat, chunk: Chunk) -> tuple[Any, ...]:
        evaluator, starts, options = chunk.evaluator, self.starts, self.options
        # Starts that are still in their files shape the search, but no verdict.
        pool = None if isinstance(starts.pixels, Rows) else (starts.pixels, starts.labels)
        return (
            [model.identity for model in (self.model, *self.sources)],
            [(evaluator.images, np.asarray(evaluator.goals.label)), pool],
            (threat, options.targeted, options.eight_bit, options.stop_early, self.seed),
            *([] if options.precision == "float32" else [options.precision]),
            *sorted(options.allow & NAIVE_SEARCHES),
            *([evaluator.first] if evaluator.first else []),
            *([getattr(evaluator.goals, "target")] if options.targeted else []),  # noqa: B009
        )

    def _stage(self, stages: Stages, pair: Pair, chunk: Chunk, kept: Examples) -> Finished:
        evaluator = chunk.evaluator
        inputs: tuple[Any, ...] = pair.attack, self._inputs(pair.threat, chunk)
        if isinstance(pair.attack, Auto) and len(self.test) > len(evaluator.images):
            inputs += (len(self.test),)  # Its sample is drawn from all the chunks.
        on_disk = stages.name_of(kept.stage_name(pair.name), inputs)
        stage = f"{pair.name}-{on_disk.rpartition('-')[2]}"  # The same in a grid and alone.

        def compute() -> Tally:
            outcome = self._attack(pair, chunk)
            hosts.on_first(lambda: kept.add(stage, outcome.x_adv))
            return Tally.of(outcome, chunk)

        def has_examples(_: Tally) -> bool:
            return not hosts.from_first(lambda: [kept.lacks(stage)])[0]

        hosts.on_first(lambda: kept.take_over(stage))
        found = stages.named(on_disk, compute, has_examples)
        return Finished(
            stage, range(evaluator.first, evaluator.first + len(evaluator.images)), found
        )

    def check(self) -> None:
        """Look at the set-up, and add to `diagnostics` and `withheld`."""
        images = self.test.pixels
        lanes = batch_width(self.batch_size, images, mesh_for(self.model.defense))
        # Hosts may differ in their devices, and must still make the same chunks.
        self._size = int(hosts.from_first(lambda: [chunk_size(images.shape, lanes)])[0])
        if isinstance(images, Rows):
            images.check()
        is_whole = len(images) <= self._size
        rows = slice(None) if is_whole else across_classes(self.test.labels, _CHECKED_IMAGES)
        self._check(chunk := self._chunk(np.asarray(images[rows]), rows))
        self._whole = [chunk] * is_whole

    def _chunks(self) -> Iterator[Chunk]:
        if self._whole:
            yield self._whole.pop()
            return
        for first, split in read_ahead(self.test, self._size):
            say(f"Images {first + 1:,} to {first + len(split):,} of {len(self.test):,}")
            yield self._chunk(split.pixels, slice(first, first + self._size), first)

    def _check_all_answers(self, finished: list[Finished]) -> None:
        """A few misplaced classes among many show only in the whole of the data."""
        answers = np.concatenate([x.tally.outcome.clean_prediction for x in finished])
        found = labels.check_order(self.test.labels, answers, self.classes, self.ordered_names)
        known = {x.kind for x in self.diagnostics}
        self._note([x for x in found if x.handling == "refused" or x.kind not in known], self.pairs)

    def run(
        self, stages: Stages, kept: Mapping[Pair, Examples], during: Tell, after: Tell
    ) -> dict[Pair, list[Finished]]:
        """Call `check` first. A pair that is refused on some chunk is withheld from then on.

        `during` is told what a search finds as it runs, and `after` all that a stage has found.
        """
        pairs = [self._with_flow(pair, stages) for pair in self.pairs]
        finished: dict[Pair, list[Finished]] = {pair: [] for pair in pairs}
        for chunk in self._chunks():
            for pair in (x for x in pairs if x not in self.withheld):
                try:
                    with listening(partial(during, pair)):
                        done = self._stage(stages, pair, chunk, kept[pair])
                    found = enforce(done.tally.outcome.diagnostics, self.options.allow)
                except RefusalError as error:
                    self._withhold([pair], error.diagnostic)
                    say(f"{pair.name}: withheld ({error.diagnostic.kind})")
                    continue
                finished[pair].append(done)
                after(pair, found)
            if not self.pairs:
                return {}
        if len(self.test) > self._size:
            self._check_all_answers(finished[self.pairs[0]])
        return {pair: finished[pair] for pair in self.pairs}
