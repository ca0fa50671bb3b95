"""The BUZZ study's threat models. Each runs the attacks that suit it, and says which images broke.

`Transferred`, `_Mixed` and `_OwnCopy` attack a model of the attacker's own, and show the examples
to the defense. `_Direct` attacks the defense itself.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxdef.attacks import FarSide
from jaxdef.attacks.cascade import is_composite, members
from jaxdef.attacks.gradient.past_gates import PastGates
from jaxdef.core.attack import Attack, GradientAttack, QueryAttack
from jaxdef.core.defense import Defense
from jaxdef.core.diagnostic import RefusalError
from jaxdef.core.metrics import proportion
from jaxdef.core.threats import Threat
from jaxdef.engine.run import run
from jaxdef.studies.buzz.defenses import pure_substitute
from jaxdef.studies.buzz.mixed import substitute_for
from jaxdef.studies.buzz.own_copy import adapted, is_plain_buzz
from jaxdef.studies.buzz.protocol import ImageSet, Protocol, Subject, Transfer
from jaxdef.studies.buzz.scoring import Broken
from jaxdef.studies.buzz.suitability import RANDOM, obstacles_in
from jaxdef.studies.entries import Attacks, FromStudy
from jaxdef.studies.placeholders import placeholder_images
from jaxdef.studies.stage import GRADIENT, Passes, Stage, passes_of

# Training images from which a boundary attack may take its starting points.
_START_IMAGES = 1000


class ThreatModel:
    """What an attacker knows and may do. By default it takes gradient attacks, for transfer."""

    def takes(self, attack: Attack, threat: Threat) -> bool:
        """Whether this attacker can run an attack."""
        gradients = all(isinstance(x, GradientAttack) for x in members(attack))
        return gradients and attack.threat_model != "adaptive"

    def run(self, protocol: Protocol, name: str, subject: Subject, attacks: Attacks) -> Broken:
        """Attack the images that the subject gets right. `name` is this threat model's."""
        raise NotImplementedError


def _nothing_broken(transfers: dict[str, Transfer]) -> dict[str, np.ndarray]:
    return {name: np.zeros(1, bool) for name in transfers}


def _judge_pools(
    test: ImageSet,
    defense: Defense,
    correct: np.ndarray,
    transfers: dict[str, Transfer],
    pools: dict[str, np.ndarray],
) -> dict[str, np.ndarray]:
    """Show a defense each attack's examples of the first images that it gets right."""
    broken = {}
    for name, transfer in transfers.items():
        numbers = np.flatnonzero(correct)[: transfer.images]
        broken[name] = test.judge(defense, transfer, numbers, pools[name][numbers])
    return broken


def _pool(
    protocol: Protocol, name: str, source: Defense, transfer: Transfer, correct: np.ndarray
) -> np.ndarray:
    """One attack's examples of the first test images, as far as this defense needs them.

    They are made in blocks, each once for all defenses. The blocks are fixed, so that a row's
    figures do not depend on which other rows are chosen.
    """
    last, size = np.flatnonzero(correct)[: transfer.images][-1], -(-transfer.images // 2)
    blocks = protocol.pools.setdefault(name, [])
    while len(blocks) * size <= last:
        numbers = np.arange(len(correct))[len(blocks) * size :][:size]
        stage = Stage(
            name,
            partial(ImageSet.craft, protocol.test, source, transfer, numbers),
            # A dry run lists each name once, so this is the cost of the usual three blocks.
            cost=[Passes(source, 3 * size * passes_of(transfer.attack))],
            placeholder=partial(placeholder_images, len(numbers)),
        )
        blocks.append(protocol.study._perform(stage))
    return np.concatenate(blocks)


def _transfer_from_shared(
    protocol: Protocol,
    name: str,
    subject: Subject,
    source_name: str,
    source: Defense,
    transfers: dict[str, Transfer],
) -> Broken:
    """Transfer examples from a model that the attacker uses against several defenses."""
    protocol.add_agreement(name, source_name, source, subject)
    test, correct = protocol.test, subject.correct
    pools = {
        attack: _pool(protocol, f"{source_name}-examples-{attack}", source, transfer, correct)
        for attack, transfer in transfers.items()
    }
    stage = Stage(
        f"{name}-{subject.name}",
        partial(_judge_pools, test, subject.defense, correct, transfers, pools),
        cost=[Passes(subject.defense, x.images) for x in transfers.values()],
        placeholder=partial(_nothing_broken, transfers),
        key=(test, subject.defense, transfers, source),
    )
    return {name: protocol.study._perform(stage)}


@dataclasses.dataclass
class Transferred(ThreatModel):
    """The attacker has a model of their own, and never queries the defense."""

    source: Any
    """The attacker's model, as any entry that may be a defense."""

    def run(self, protocol: Protocol, name: str, subject: Subject, attacks: Attacks) -> Broken:
        source, transfers = protocol.study.defense(self.source, name), protocol.transfers(attacks)
        return _transfer_from_shared(protocol, name, subject, name, source, transfers)


def _craft_and_judge(
    test: ImageSet,
    defense: Defense,
    correct: np.ndarray,
    transfers: dict[str, Transfer],
    source: Defense,
) -> dict[str, np.ndarray]:
    """Attack `source` on the first images that the defense gets right, and show it the examples."""
    broken = {}
    for name, transfer in transfers.items():
        numbers = np.flatnonzero(correct)[: transfer.images]
        broken[name] = test.judge(defense, transfer, numbers, test.craft(source, transfer, numbers))
    return broken


def _transfer_from(
    protocol: Protocol, name: str, subject: Subject, source: Defense, transfers: dict[str, Transfer]
) -> Broken:
    """Transfer examples from a model that the attacker has made for this one defense."""
    defense = subject.defense
    protocol.add_agreement(name, f"{name}-{subject.name}", source, subject)
    crafting = [Passes(source, x.images * passes_of(x.attack)) for x in transfers.values()]
    judging = [Passes(defense, x.images) for x in transfers.values()]
    stage = Stage(
        f"{name}-{subject.name}",
        partial(_craft_and_judge, protocol.test, defense, subject.correct, transfers, source),
        cost=crafting + judging,
        placeholder=partial(_nothing_broken, transfers),
    )
    return {name: protocol.study._perform(stage)}


def _retry(
    test: ImageSet,
    defense: Defense,
    correct: np.ndarray,
    tries: list[Transfer],
    source: Defense,
    earlier: list[np.ndarray],
) -> np.ndarray:
    """Which images one of the `earlier` examples broke, or else one of these further tries."""
    numbers = np.flatnonzero(correct)[: tries[0].images]
    broken = np.zeros(len(numbers), bool)
    for images in earlier:
        broken[: len(images)] |= images[: len(numbers)]
    for transfer in tries:
        if len(left := numbers[~broken]):
            examples = test.craft(source, transfer, left)
            broken[~broken] = test.judge(defense, transfer, left, examples)
    return broken


def _aims_past_gates(attack: Attack) -> bool:
    return all(isinstance(x, PastGates) for x in members(attack))


class _OwnCopy(ThreatModel):
    """The attacker knows the design, and attacks a copy with their own weights and secrets.

    A cascade of `PastGates` stands for retries: the defense's answer decides when they stop.
    """

    def takes(self, attack: Attack, threat: Threat) -> bool:
        # An attack that stops at the first boundary never transfers. One that averages over
        # transformed images, as BSR does, costs more than all the others together on a large copy.
        plain = all(not x.minimal and x.traits().images_per_lane == 1 for x in members(attack))
        return _aims_past_gates(attack) or (super().takes(attack, threat) and plain)

    def run(self, protocol: Protocol, name: str, subject: Subject, attacks: Attacks) -> Broken:
        copy, study = protocol.own_copy(subject), protocol.study
        preset = study.preset
        draws = preset.own_draws if RANDOM in obstacles_in(copy, study.train.pixels) else 1
        # The built-in rows all have gradients.
        hard_steps = subject.users_entry is not None
        transfers: dict[str, Transfer] = {}
        retries: dict[str, list[Transfer]] = {}
        for label, (attack, threat) in attacks.items():
            if not _aims_past_gates(attack):
                aimed = {label: (adapted(attack, draws, hard_steps), threat)}
                transfers |= protocol.transfers(aimed, with_targets=False)
                continue
            # Its many steps average over the draws.
            searches = [adapted(x, 1, hard_steps) for x in members(attack)]
            images = min(preset.white_box_images, preset.sign_images)
            tries = [Transfer(x, threat, False, images) for x in searches]
            if is_composite(attack):
                retries[label] = tries
            else:
                transfers[label] = tries[0]

        if subject.users_entry is None and is_plain_buzz(subject.name):
            shared = f"{name}-buzz"
            broken = _transfer_from_shared(protocol, name, subject, shared, copy, transfers)
        else:
            broken = _transfer_from(protocol, name, subject, copy, transfers)
        earlier = [*broken[name].values()]
        given = protocol.test, subject.defense, subject.correct
        retried = {}
        for label, tries in retries.items():
            stage = Stage(
                f"{label}-{subject.name}",
                partial(_retry, *given, tries, copy, earlier),
                cost=[Passes(copy, x.images * passes_of(x.attack)) for x in tries],
                placeholder=partial(np.zeros, 1, bool),
            )
            retried[label] = study._perform(stage)
        return {name: broken[name] | retried}


class _Mixed(ThreatModel):
    """The attacker trains a substitute on this defense's labels."""

    def run(self, protocol: Protocol, name: str, subject: Subject, attacks: Attacks) -> Broken:
        substitute = substitute_for(protocol.study, subject.name, subject.defense)
        queries = protocol.results.details.setdefault("substitute_queries", {})
        queries[subject.name] = int(substitute.queries)
        transfers = protocol.transfers(attacks)
        return _transfer_from(protocol, name, subject, substitute.network, transfers)


def _placeholder_outcome() -> SimpleNamespace:
    """The fields of an `Outcome` that `_Direct` reads."""
    nothing = np.zeros(1, bool)
    return SimpleNamespace(success=nothing, no_start=nothing, stalled=None, passes=(), warnings=())


@dataclasses.dataclass
class _Direct(ThreatModel):
    """The attacker works on the defense itself. Rows get the threat model that attacks declare."""

    suits: Callable[[Attack], bool]
    images: str
    """The field of the preset that says how many images are attacked."""

    def takes(self, attack: Attack, threat: Threat) -> bool:
        # With no bound, an attack on the defense itself would break every image.
        return self.suits(attack) and bool(np.isfinite(threat.eps))

    def run(self, protocol: Protocol, name: str, subject: Subject, attacks: Attacks) -> Broken:
        study, results = protocol.study, protocol.results
        numbers = np.flatnonzero(subject.correct)[: getattr(study.preset, self.images)]
        images, labels = protocol.test.pixels[numbers], protocol.test.labels[numbers]
        starts = study.train.pixels[:_START_IMAGES], study.train.labels[:_START_IMAGES]
        broken: Broken = {}
        for label, (attack, threat) in attacks.items():
            kind = attack.threat_model
            prefix = "" if isinstance(attack, QueryAttack) else f"{kind}-"
            passes = len(numbers) * passes_of(attack)
            cost = [Passes(subject.defense, passes)]
            if isinstance(attack, FarSide) and attack.surrogate is None:
                attack = attack.replace(surrogate=protocol.own_copy(subject))
                cost.append(Passes(attack.surrogate, passes * GRADIENT))
            stage = Stage(
                f"{prefix}{label}-{subject.name}",
                partial(
                    run,
                    attack,
                    subject.defense,
                    images,
                    labels,
                    threat,
                    starts=starts,
                    seed=study.seed,
                    precision="float32",
                    allow="late-breaks",
                ),
                cost=cost,
                placeholder=_placeholder_outcome,
            )
            try:
                outcome = study._perform(stage)
            except RefusalError as error:
                results.warnings.append(
                    f"{subject.name} has no {label} figures. {error.diagnostic}"
                )
                continue
            broken.setdefault(kind, {})[label] = outcome.success
            results.warnings += [f"{subject.name}, {label}: {note}" for note in outcome.warnings]
            if kind == "boundary":
                results.add(subject.name, kind, label, "no_start", proportion(outcome.no_start))
            if outcome.stalled is not None and outcome.stalled.any():
                results.add(subject.name, kind, label, "stalled", proportion(outcome.stalled))
            if outcome.passes:
                results.details.setdefault("cascades", {})[subject.name] = outcome.passes
        return broken


def _only_queries(attack: Attack) -> bool:
    return isinstance(attack, QueryAttack) or attack.threat_model in ("boundary", "score-based")


def _needs_scores(attack: Attack) -> bool:
    return attack.threat_model == "score-based"


PURE_SUBSTITUTE = FromStudy(pure_substitute)
THREAT_MODELS: dict[str, ThreatModel] = {
    "pure": Transferred(PURE_SUBSTITUTE),
    "mixed": _Mixed(),
    "boundary": _Direct(lambda x: _only_queries(x) and not _needs_scores(x), "boundary_images"),
    "score-based": _Direct(_needs_scores, "boundary_images"),
    "own-copy": _OwnCopy(),
}
# The paper has no such attacker. It runs when asked for, or when a chosen attack suits no other.
WHITE_BOX = {"white-box": _Direct(lambda x: not _only_queries(x), "white_box_images")}
