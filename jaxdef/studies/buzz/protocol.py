"""The threat models. Each gives, for every attack that suits it, which images were broken."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdef.attacks import Auto
from jaxdef.attacks.cascade import members
from jaxdef.core.attack import Attack, GradientAttack, QueryAttack
from jaxdef.core.defense import ABSTAIN, Defense
from jaxdef.core.diagnostic import RefusalError
from jaxdef.core.metrics import proportion
from jaxdef.core.pytree import Pytree
from jaxdef.core.threats import Threat
from jaxdef.core.warnings import warn
from jaxdef.defenses import SecretTransform, Vote
from jaxdef.engine.run import craft, run
from jaxdef.report.results import Results
from jaxdef.search.predict import predict
from jaxdef.search.problem import make_goals, random_targets
from jaxdef.search.warning_signs import check_nan_gates
from jaxdef.studies.buzz.defenses import ATTACKER_SEED, anchored_buzz, buzz
from jaxdef.studies.buzz.scoring import Broken
from jaxdef.studies.buzz.study import BuzzStudy
from jaxdef.studies.entries import FromStudy
from jaxdef.studies.planning import GRADIENT, TRAINING_STEP, Plan, passes_of
from jaxdef.training.substitute import train_substitute

# One set of examples serves every defense, each taking the first that it gets right. This many
# times the number wanted is enough for a clean accuracy of 0.4, below any in the paper.
_POOL_FACTOR = 2.5
_AGREEMENT_IMAGES = 1000

Attacks = dict[str, tuple[Attack, Threat]]


class Transfer(Pytree, saved_as="transfer-attack"):
    attack: Attack
    threat: Threat
    targeted: bool
    images: int


class Subject(NamedTuple):
    name: str
    defense: Defense
    correct: np.ndarray
    labels: np.ndarray


class Protocol:
    """The test images, and what is done with them under every threat model."""

    def __init__(self, study: BuzzStudy) -> None:
        self.study, self.results, self.seed = study, Results(), study.seed
        self.test = study.test[: study.preset.test_images]
        self.targets = random_targets(self.test.labels, study.data.num_classes, self.seed)
        self.pools: dict[str, np.ndarray] = {}
        self._copied: dict[str, np.ndarray] = {}

    def subject(self, name: str, defense: Defense) -> Subject:
        def labels() -> np.ndarray:
            return np.asarray(predict(defense, self.test.pixels, seed=self.seed).label)

        inputs = defense, self.test.pixels, self.seed
        found = self.study._stages.cached(f"clean-{name}", inputs, labels)
        return Subject(name, defense, found == self.test.labels, found)

    def note_agreement(
        self, threat_model: str, name: str, source: Defense, subject: Subject
    ) -> None:
        """How often the attacker's model has the defense's label, on clean images that get one."""
        if name not in self._copied:
            images = self.test.pixels[:_AGREEMENT_IMAGES]
            self._copied[name] = np.asarray(predict(source, images).label)
        labels = subject.labels[:_AGREEMENT_IMAGES]
        same = (self._copied[name] == labels)[labels != ABSTAIN]
        self.results.add(subject.name, threat_model, "none", "agreement", proportion(same))

    def stage(self, name: str, inputs: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
        inputs = *inputs, self.test.pixels, self.test.labels, self.seed
        return self.study._stages.cached(name, inputs, compute)

    def transfers(self, attacks: Attacks) -> dict[str, Transfer]:
        sizes = self.study.preset.sign_images, self.study.preset.penalty_images
        return {
            name + "-targeted" * targeted: Transfer(attack, threat, targeted, sizes[attack.minimal])
            for targeted in (False, True)
            for name, (attack, threat) in attacks.items()
        }

    def craft(self, source: Defense, transfer: Transfer, numbers: np.ndarray) -> np.ndarray:
        chosen, targets = self.test[numbers], self.targets[numbers] if transfer.targeted else None
        arguments = transfer.attack, source, chosen.pixels, chosen.labels, transfer.threat
        return craft(*arguments, targets=targets, seed=self.seed)

    def judge(
        self, defense: Defense, transfer: Transfer, numbers: np.ndarray, examples: np.ndarray
    ) -> np.ndarray:
        if not len(numbers):
            return np.zeros(0, bool)
        targets, classes = self.targets[numbers], self.study.data.num_classes
        aims = self.test.labels[numbers], targets if transfer.targeted else None
        # Not the seed that chose the correct images, or a random defense would look too good.
        verdict = predict(defense, examples, seed=self.seed + 1)
        warn(check_nan_gates(verdict))
        return np.asarray(make_goals(*aims, len(numbers), classes).achieved(verdict.label))


class ThreatModel:
    def takes(self, attack: Attack, threat: Threat) -> bool:
        gradients = all(isinstance(x, GradientAttack) for x in members(attack))
        return gradients and attack.threat_model != "adaptive"

    def applies_to(self, defense: Defense) -> bool:
        return True

    def run(self, protocol: Protocol, name: str, subject: Subject, attacks: Attacks) -> Broken:
        raise NotImplementedError

    def plan(self, plan: Plan, name: str, subject: str, query: float, attacks: Attacks) -> None:
        """`query` is the seconds that the defense takes for one image."""
        raise NotImplementedError


@dataclasses.dataclass
class Transferred(ThreatModel):
    """The attacker has a model of their own, and never queries."""

    source: Any

    def run(self, protocol: Protocol, name: str, subject: Subject, attacks: Attacks) -> Broken:
        source, transfers = protocol.study.defense(self.source, name), protocol.transfers(attacks)
        protocol.note_agreement(name, name, source, subject)
        examples = {}
        for attack, transfer in transfers.items():
            if (stage := f"{name}-examples-{attack}") not in protocol.pools:
                pool = np.arange(min(len(protocol.test), round(_POOL_FACTOR * transfer.images)))
                make = partial(protocol.craft, source, transfer, pool)
                protocol.pools[stage] = protocol.stage(stage, (source, transfer), make)
            examples[attack] = protocol.pools[stage]

        def judge() -> dict[str, np.ndarray]:
            broken = {}
            for attack, transfer in transfers.items():
                pool = examples[attack]
                numbers = np.flatnonzero(subject.correct[: len(pool)])[: transfer.images]
                broken[attack] = protocol.judge(subject.defense, transfer, numbers, pool[numbers])
            return broken

        inputs = source, transfers, subject.defense
        return {name: protocol.stage(f"{name}-{subject.name}", inputs, judge)}

    def plan(self, plan: Plan, name: str, subject: str, query: float, attacks: Attacks) -> None:
        _, source = plan.build(BuzzStudy.defense, self.source, name)
        transfers = Protocol(plan.study).transfers(attacks)
        for attack, transfer in transfers.items():
            passes = _POOL_FACTOR * transfer.images * passes_of(transfer.attack)
            plan.add(f"{name}-examples-{attack}", passes * source)
        plan.add(f"{name}-{subject}", sum(x.images for x in transfers.values()) * query)


def _has_secret(defense: object) -> bool:
    parts = jax.tree.leaves(defense, is_leaf=lambda x: isinstance(x, SecretTransform))
    return any(isinstance(x, SecretTransform) for x in parts)


class _OwnBuzz(Transferred):
    """The attacker knows the family of transforms, and attacks a BUZZ with other secrets."""

    def takes(self, attack: Attack, threat: Threat) -> bool:
        # An attack that stops at the first boundary never transfers.
        return super().takes(attack, threat) and not attack.minimal

    def applies_to(self, defense: Defense) -> bool:
        return _has_secret(defense)


class _OwnAnchored(_OwnBuzz):
    """The attacker also knows that a member is adversarially trained, and trains their own."""

    def applies_to(self, defense: Defense) -> bool:
        return isinstance(defense, Vote) and {*map(_has_secret, defense.members)} == {True, False}


class _Mixed(ThreatModel):
    """The attacker's substitute learns from this defense's labels."""

    def run(self, protocol: Protocol, name: str, subject: Subject, attacks: Attacks) -> Broken:
        study, preset, transfers = (
            protocol.study,
            protocol.study.preset,
            protocol.transfers(attacks),
        )
        seeds = study.train.pixels[: preset.seed_images]
        substitute = study.cached(
            f"substitute-{subject.name}",
            train_substitute,
            *(subject.defense, seeds, preset.substitute_arch, preset.round_recipe),
            rounds=preset.rounds,
            step=preset.jacobian_step,
            seed=study.seed + ATTACKER_SEED,
        )
        queries = protocol.results.details.setdefault("substitute_queries", {})
        queries[subject.name] = int(substitute.queries)
        protocol.note_agreement(name, f"{name}/{subject.name}", substitute.network, subject)

        def attack() -> dict[str, np.ndarray]:
            broken = {}
            for attack, transfer in transfers.items():
                numbers = np.flatnonzero(subject.correct)[: transfer.images]
                examples = protocol.craft(substitute.network, transfer, numbers)
                broken[attack] = protocol.judge(subject.defense, transfer, numbers, examples)
            return broken

        inputs = substitute.network, transfers, subject.defense
        return {name: protocol.stage(f"{name}-{subject.name}", inputs, attack)}

    def plan(self, plan: Plan, name: str, subject: str, query: float, attacks: Attacks) -> None:
        preset, source = plan.study.preset, plan.forward(plan.study.preset.substitute_arch)
        asked = len(plan.study.train[: preset.seed_images]) * 2 ** (preset.rounds - 1)
        passes = GRADIENT + 2 * preset.round_recipe.epochs * TRAINING_STEP
        plan.add(f"substitute-{subject}", asked * (query + passes * source))
        transfers = Protocol(plan.study).transfers(attacks).values()
        seconds = sum(x.images * (query + passes_of(x.attack) * source) for x in transfers)
        plan.add(f"{name}-{subject}", seconds)


def _declared(attack: Attack) -> str:
    return "adaptive" if isinstance(attack, Auto) else attack.threat_model


@dataclasses.dataclass
class _Direct(ThreatModel):
    """The attacker works on the defense itself. Rows get the threat model that attacks declare."""

    suits: Callable[[Attack], bool]
    images: str
    """The field of the preset that counts them."""

    def takes(self, attack: Attack, threat: Threat) -> bool:
        # With no bound, it would break every image.
        return self.suits(attack) and bool(np.isfinite(threat.eps))

    def _stage(self, name: str, attack: Attack, subject: str) -> str:
        return f"{_declared(attack)}-" * (not isinstance(attack, QueryAttack)) + f"{name}-{subject}"

    def run(self, protocol: Protocol, name: str, subject: Subject, attacks: Attacks) -> Broken:
        study, results, broken = protocol.study, protocol.results, Broken()
        chosen = protocol.test[
            np.flatnonzero(subject.correct)[: getattr(study.preset, self.images)]
        ]
        starts = study.train[:1000]
        for label, (attack, threat) in attacks.items():
            stage = self._stage(label, attack, subject.name)
            inputs = attack, subject.defense, chosen.pixels, chosen.labels, threat
            options = {"starts": (starts.pixels, starts.labels), "seed": study.seed}
            try:
                outcome = study._stages.run(stage, run, *inputs, **options)
            except RefusalError as error:
                results.warnings.append(
                    f"{subject.name} has no {label} figures. {error.diagnostic}"
                )
                continue
            broken.setdefault(kind := _declared(attack), {})[label] = outcome.success
            results.warnings += [f"{subject.name}, {label}: {note}" for note in outcome.warnings]
            if kind == "boundary":
                results.add(subject.name, kind, label, "no_start", proportion(outcome.no_start))
            if outcome.stalled is not None and outcome.stalled.any():
                results.add(subject.name, kind, label, "stalled", proportion(outcome.stalled))
            if outcome.passes:
                results.details.setdefault("cascades", {})[subject.name] = outcome.passes
        return broken

    def plan(self, plan: Plan, name: str, subject: str, query: float, attacks: Attacks) -> None:
        for label, (attack, _) in attacks.items():
            passes = getattr(plan.study.preset, self.images) * passes_of(attack)
            plan.add(self._stage(label, attack, subject), passes * query)


def _pure_substitute(study: BuzzStudy) -> Defense:
    """It learns from the training set's true labels."""
    arch, recipe = study.preset.substitute_arch, study.preset.pure_recipe
    return study.fit("pure-substitute", arch=arch, recipe=recipe, seed=study.seed + ATTACKER_SEED)


def _queries(attack: Attack) -> bool:
    return isinstance(attack, QueryAttack) or _declared(attack) in ("boundary", "score-based")


PURE_SUBSTITUTE = FromStudy(_pure_substitute)
THREAT_MODELS: dict[str, ThreatModel] = {
    "pure": Transferred(PURE_SUBSTITUTE),
    "mixed": _Mixed(),
    "boundary": _Direct(lambda x: _queries(x) and _declared(x) != "score-based", "boundary_images"),
    "score-based": _Direct(lambda x: _declared(x) == "score-based", "boundary_images"),
    "own-buzz": _OwnBuzz(FromStudy(lambda study: buzz(study.preset.own_members, study, True))),
    "own-anchored": _OwnAnchored(FromStudy(partial(anchored_buzz, 2, attacker=True))),
}
# The paper has no such attacker, so it runs only when asked for, or when nothing else would.
WHITE_BOX = {"white-box": _Direct(lambda x: not _queries(x), "white_box_images")}
