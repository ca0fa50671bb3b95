"""Several attacks on one model, and the worst case for each image."""

import dataclasses
import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np

from jaxdef.attacks import Adaptive, Auto, CGAttack
from jaxdef.core.attack import Attack, GradientAttack, QueryAttack
from jaxdef.core.defense import ABSTAIN
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_labels
from jaxdef.core.metrics import proportion
from jaxdef.core.precision import Precision
from jaxdef.core.threats import Threat
from jaxdef.data import Split
from jaxdef.defenses import Ensemble
from jaxdef.engine.access import count_classes
from jaxdef.engine.examiner import Examiner
from jaxdef.engine.judge import judge
from jaxdef.engine.outcome import Outcome, worst_case
from jaxdef.engine.predict import Stream, predict
from jaxdef.engine.problem import check_pairing, make_goals, random_targets
from jaxdef.engine.run import craft, run
from jaxdef.engine.searched import Searched
from jaxdef.engine.warnings import EvaluationWarning, about_query_gain, about_scores
from jaxdef.interop.identity import attack_identity
from jaxdef.interop.source import OpenModel
from jaxdef.store.stages import Stages
from jaxdef.studies.results import Results, subject_name
from jaxdef.transfer.flow import train_flow

_SHOWN_IMAGES = 8


def needs_flow(attack: Attack) -> bool:
    return isinstance(attack, CGAttack) and attack.flow is None


@dataclasses.dataclass
class Evaluation:
    model: OpenModel
    sources: Sequence[OpenModel]
    """If any, the examples are made on their ensemble, and transferred."""
    test: Split
    starts: Split
    attacks: dict[str, Attack]
    threat: Threat
    targeted: bool
    eight_bit: bool
    stop_early: bool
    seed: int
    batch_size: int | None
    precision: Precision
    flow_lessons: Split | None = None
    """Training images for CG-Attack's flow."""
    attack_files: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for attack in self.attacks.values():
            check_pairing(attack, self.threat)
            if isinstance(attack, Auto) and self.sources:
                raise InputError("auto attacks the model itself; leave out --sources, or use mim")
            if needs_flow(attack) and not self.sources:
                raise InputError("cg trains its flow on surrogates; name them with --sources")
        shape = self.test.pixels.shape[1:]
        classes = count_classes(self.model.defense, shape)
        for source in self.sources:
            if (theirs := count_classes(source.defense, shape)) != classes:
                raise InputError(f"{source.name} has {theirs} classes and the model has {classes}")
        labels = check_labels(self.test.labels, len(self.test), classes)
        self.starts = self.starts[np.flatnonzero(self.starts.labels < classes)]
        self.targets = random_targets(labels, classes, self.seed) if self.targeted else None
        self.goals = make_goals(labels, self.targets, len(labels), classes)

    def _transfers(self, attack: Attack) -> bool:
        return bool(self.sources) and not isinstance(attack, CGAttack)

    def _with_flow(self, attack: Attack, stages: Stages) -> Attack:
        if not needs_flow(attack) or self.flow_lessons is None:
            return attack
        inputs = self.flow_lessons.pixels, self.flow_lessons.labels, self.threat
        train = partial(train_flow, [x.defense for x in self.sources], *inputs, seed=self.seed)  # type: ignore[arg-type]
        identity = [source.identity for source in self.sources], inputs, self.seed
        return attack.replace(flow=stages.cached("train-flow", identity, train))

    def _attack(self, attack: Attack) -> Outcome:
        images, labels = self.test.pixels, self.test.labels
        common: dict = {"targets": self.targets, "seed": self.seed, "batch_size": self.batch_size}
        search: dict = {
            "eight_bit": self.eight_bit,
            "precision": self.precision,
            "starts": (self.starts.pixels, self.starts.labels),
        }
        if not self._transfers(attack):
            options: dict = {"stop_early": self.stop_early} | search | common
            return run(attack, self.model.defense, images, labels, self.threat, **options)
        ensemble = Ensemble([source.defense for source in self.sources])
        notes = about_scores(np.asarray(predict(ensemble, images[:_SHOWN_IMAGES]).scores))
        with warnings.catch_warnings(record=True, action="always") as caught:
            examples = craft(attack, ensemble, images, labels, self.threat, **search | common)
        notes += [str(x.message) for x in caught if x.category is EvaluationWarning]
        outcome = judge(self.model.defense, images, labels, examples, self.threat, **common)
        return outcome.replace(
            warnings=tuple(f"About the sources: {note}" for note in notes),
            modules=Searched.optimised(ensemble, images).describe(),
        )

    def _identity(self, name: str, attack: Attack) -> object:
        source = self.attack_files.get(name)
        return attack if source is None else attack_identity(attack, source, self.test.pixels)

    def outcomes(self, stages: Stages) -> dict[str, Outcome]:
        inputs = (
            [model.identity for model in (self.model, *self.sources)],
            [(split.pixels, split.labels) for split in (self.test, self.starts)],
            (self.threat, self.targeted, self.eight_bit, self.stop_early, self.seed),
            *([] if self.precision == "float32" else [self.precision]),
        )
        attacks = {name: self._with_flow(attack, stages) for name, attack in self.attacks.items()}
        return {
            name: stages.cached(
                name, (self._identity(name, attack), inputs), partial(self._attack, attack)
            )
            for name, attack in attacks.items()
        }

    def _threat_model(self, outcomes: dict[str, Outcome]) -> str:
        if any(transfers := [self._transfers(self.attacks[name]) for name in outcomes]):
            return "pure" if all(transfers) else "mixed"
        attacks = [self.attacks[name] for name in outcomes]
        passes = [name for outcome in outcomes.values() for name, *_ in outcome.passes]
        if any("+" in name for name in passes) or any(isinstance(x, Adaptive) for x in attacks):
            return "adaptive"
        differentiates = any(isinstance(x, GradientAttack) for x in attacks)
        return "white-box" if differentiates or any("apgd" in x for x in passes) else "boundary"

    def summarise(self, outcomes: dict[str, Outcome]) -> Results:
        results, subject = Results(), subject_name(self.model.name)
        first = next(iter(outcomes.values()))
        clean = first.clean_prediction == first.label
        for metric, hits in (
            ("clean_accuracy", clean),
            ("wrong_rate", ~clean & (first.clean_prediction != ABSTAIN)),
            ("abstained_rate", first.clean_prediction == ABSTAIN),
        ):
            results.add(subject, "clean", "none", metric, proportion(hits))

        for name, group in {**{name: [name] for name in outcomes}, "all": [*outcomes]}.items():
            threat_model = self._threat_model({member: outcomes[member] for member in group})
            answers = (
                self._all_answers(outcomes) if name == "all" else outcomes[name].prediction[None]
            )
            correct, wrong, abstained = worst_case(answers, first.label)
            success = np.asarray(self.goals.achieved(answers).any(0))
            for metric, hits in (
                ("correct_rate", correct),
                ("wrong_rate", wrong),
                ("abstained_rate", abstained),
                ("success_rate", success),
                ("defense_accuracy", ~success[clean]),
            ):
                results.add(subject, threat_model, name, metric, proportion(hits))
            if name != "all":
                self._describe(results, subject, threat_model, name, outcomes[name])
        results.warnings += self._compare_kinds(outcomes)
        if modules := [*dict.fromkeys(x for outcome in outcomes.values() for x in outcome.modules)]:
            results.details["modules"] = modules
        results.arrays["images/clean"] = self.test[:_SHOWN_IMAGES].images
        for name, outcome in outcomes.items():
            results.arrays[f"images/{name}"] = outcome.x_adv[:_SHOWN_IMAGES]
        return results

    def _all_answers(self, outcomes: dict[str, Outcome]) -> np.ndarray:
        """The answers that the worst case is taken over. An image may also be left as it is.

        A random defense gives each image one answer, or every attack would be a chance for luck.
        """
        images = self.test.pixels
        examiner = Examiner(self.model.defense, images, self.goals, self.seed, self.batch_size)
        unchanged = examiner.verdicts(images, Stream.JUDGE)
        answers = np.array([*(x.prediction for x in outcomes.values()), unchanged.label])
        if not examiner.is_random(unchanged):
            return answers
        numbers, examples = np.arange(len(images)), [*(x.x_adv for x in outcomes.values()), images]
        chosen = np.argmax([examiner.mean_harm(x, numbers) for x in examples], 0)
        return answers[None, chosen, numbers]

    def _compare_kinds(self, outcomes: dict[str, Outcome]) -> list[str]:
        by_gradient, by_query = (
            [x.success for name, x in outcomes.items() if isinstance(self.attacks[name], kind)]
            for kind in (GradientAttack, QueryAttack)
        )
        if self.sources or not by_gradient or not by_query:
            return []
        return about_query_gain(int((np.any(by_query, 0) & ~np.any(by_gradient, 0)).sum()))

    def _describe(
        self, results: Results, subject: str, threat_model: str, name: str, outcome: Outcome
    ) -> None:
        results.warnings += [f"{name}: {warning}" for warning in outcome.warnings]
        clean = outcome.clean_prediction == outcome.label
        if (broken := clean & outcome.success).any():
            results.details.setdefault("medians", {})[name] = {
                "distance": float(np.median(outcome.distance[broken])),
                "queries": float(np.median(outcome.queries[broken])),
            }
        if outcome.passes:
            results.details["passes"] = outcome.passes
        if outcome.sweep is not None:
            results.arrays[f"sweep/{name}"] = outcome.sweep
        if outcome.curve.size and self.attacks[name].minimal and clean.any():
            results.add(subject, threat_model, name, "no_start", proportion(outcome.no_start))
            curve = outcome.curve_queries, np.median(outcome.curve[clean], 0)
            results.arrays[f"curve/{name}"] = np.stack(curve)
