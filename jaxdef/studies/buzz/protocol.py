"""The classes of attack. Each gives, for every attack, which images it broke."""

import dataclasses
from collections.abc import Collection

import numpy as np

from jaxdef.attacks import BIM, CW, EAD, FGSM, MIM, PGD, HopSkipJump, RayS
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.pytree import Pytree
from jaxdef.core.threats import L2, Linf, Threat
from jaxdef.data import Split
from jaxdef.defenses import Vote
from jaxdef.engine.outcome import Outcome
from jaxdef.engine.predict import predict
from jaxdef.engine.problem import make_goals, random_targets
from jaxdef.engine.run import craft, run
from jaxdef.models.network import Network
from jaxdef.studies.buzz.lineup import ATTACKER_SEED, Lineup
from jaxdef.studies.buzz.presets import Preset
from jaxdef.studies.splits import unsorted
from jaxdef.training.supervised import train
from jaxdef.transfer.substitute import Substitute, train_substitute

SIGN_ATTACKS = ("fgsm", "bim", "pgd", "mim")
ATTACKS = (*SIGN_ATTACKS, "cw", "ead", "hsja", "rays")
THREAT_MODELS = ("pure", "mixed", "boundary", "adaptive")

# One set of examples serves every defense, each taking the first that it gets right. This many
# times the number wanted is enough for a clean accuracy of 0.4, below any in the paper.
POOL_FACTOR = 2.5

Broken = dict[str, np.ndarray]


class Transfer(Pytree, saved_as="transfer-attack"):
    attack: Attack
    threat: Threat
    targeted: bool
    images: int


def transfer_attacks(preset: Preset, names: Collection[str]) -> dict[str, Transfer]:
    """Table 5's attacks, untargeted and targeted."""
    ball = Linf(preset.radius)
    search: dict = {
        "steps": preset.penalty_steps,
        "searches": preset.penalty_searches,
        "initial_constant": preset.penalty_constant,
    }
    table: dict[str, tuple[Attack, Threat]] = {
        "fgsm": (FGSM(), Linf(preset.fgsm_radius)),
        "bim": (BIM(steps=10, step_size=preset.step_size), ball),
        "pgd": (PGD(steps=10, step_size=preset.step_size, start_radius=0.031), ball),
        "mim": (MIM(steps=10, step_size=preset.step_size), ball),
        "cw": (CW(**search), L2()),
        "ead": (EAD(**search, abort_early=False, beta=0.01), L2()),
    }
    return {
        name + "-targeted" * targeted: Transfer(
            *table[name],
            targeted,
            preset.sign_images if name in SIGN_ATTACKS else preset.penalty_images,
        )
        for targeted in (False, True)
        for name in table
        if name in names
    }


@dataclasses.dataclass
class Protocol:
    lineup: Lineup
    attacks: Collection[str]

    def __post_init__(self) -> None:
        self.stages, self.preset, self.seed = (
            self.lineup.stages,
            self.lineup.preset,
            self.lineup.seed,
        )
        self.test = unsorted(self.lineup.data.test)[: self.preset.test_images]
        self.classes = self.lineup.data.num_classes
        self.targets = random_targets(self.test.labels, self.classes, self.seed)
        self.transfers = transfer_attacks(self.preset, self.attacks)
        self._shared: dict[str, np.ndarray] = {}

    def correct(self, name: str, defense: Defense) -> np.ndarray:
        def labels() -> np.ndarray:
            return np.asarray(predict(defense, self.test.pixels, seed=self.seed).label)

        inputs = defense, self.test.pixels, self.seed
        return self.stages.cached(f"clean-{name}", inputs, labels) == self.test.labels

    def _craft(self, source: Defense, how: Transfer, numbers: np.ndarray) -> np.ndarray:
        chosen, targets = self.test[numbers], self.targets[numbers] if how.targeted else None
        arguments = how.attack, source, chosen.pixels, chosen.labels, how.threat
        return craft(*arguments, targets=targets, seed=self.seed)

    def _judge(
        self, defense: Defense, how: Transfer, numbers: np.ndarray, examples: np.ndarray
    ) -> np.ndarray:
        if not len(numbers):
            return np.zeros(0, bool)
        targets = self.targets[numbers] if how.targeted else None
        goals = make_goals(self.test.labels[numbers], targets, len(numbers), self.classes)
        # Not the seed that chose the correct images, or a random defense would look too good.
        return np.asarray(goals.achieved(predict(defense, examples, seed=self.seed + 1).label))

    def _inputs(self, *particular: object) -> tuple[object, ...]:
        return (*particular, self.test.pixels, self.test.labels, self.seed)

    def _without_oracle(
        self, threat_model: str, source: Defense, name: str, defense: Defense, correct: np.ndarray
    ) -> Broken:
        hows = self.transfers
        if threat_model == "adaptive":  # C&W and EAD stop at the first boundary, so never transfer.
            hows = transfer_attacks(self.preset, set(SIGN_ATTACKS) & set(self.attacks))
        examples = {}
        for attack, how in hows.items():
            stage = f"{threat_model}-examples-{attack}"
            if stage not in self._shared:
                pool = np.arange(min(len(self.test), round(POOL_FACTOR * how.images)))
                self._shared[stage] = self.stages.cached(
                    stage,
                    self._inputs(source, how),
                    lambda how=how, pool=pool: self._craft(source, how, pool),  # type: ignore[misc]
                )
            examples[attack] = self._shared[stage]

        def judge() -> Broken:
            broken = {}
            for attack, how in hows.items():
                numbers = np.flatnonzero(correct[: len(examples[attack])])[: how.images]
                broken[attack] = self._judge(defense, how, numbers, examples[attack][numbers])
            return broken

        inputs = self._inputs(source, hows, defense)
        return self.stages.cached(f"{threat_model}-{name}", inputs, judge)

    def pure_substitute(self) -> Network:
        return self.lineup.fit(
            "pure-substitute",
            train,
            arch=self.preset.substitute_arch,
            recipe=self.preset.pure_recipe,
            seed=self.seed + ATTACKER_SEED,
        )

    def pure(self, name: str, defense: Defense, correct: np.ndarray) -> Broken:
        """The attacker has the training set and its true labels, and never queries."""
        return self._without_oracle("pure", self.pure_substitute(), name, defense, correct)

    def adaptive(self, name: str, defense: Defense, correct: np.ndarray) -> Broken:
        """The attacker also knows the family of transforms, and attacks a BUZZ of their own."""
        source = Vote(self.lineup.members(self.preset.own_members, attacker=True))
        return self._without_oracle("adaptive", source, name, defense, correct)

    def substitute(self, name: str, defense: Defense) -> Substitute:
        return self.stages.run(
            f"substitute-{name}",
            train_substitute,
            defense,
            self.lineup.train.pixels[: self.preset.seed_images],
            self.preset.substitute_arch,
            self.preset.round_recipe,
            rounds=self.preset.rounds,
            step=self.preset.jacobian_step,
            seed=self.seed + ATTACKER_SEED,
        )

    def mixed(self, name: str, defense: Defense, correct: np.ndarray, source: Defense) -> Broken:
        """The attacker's substitute has learnt from this defense's labels."""

        def attack() -> Broken:
            broken = {}
            for attack, how in self.transfers.items():
                numbers = np.flatnonzero(correct)[: how.images]
                examples = self._craft(source, how, numbers)
                broken[attack] = self._judge(defense, how, numbers, examples)
            return broken

        inputs = self._inputs(source, self.transfers, defense)
        return self.stages.cached(f"mixed-{name}", inputs, attack)

    def boundary(self, name: str, defense: Defense, correct: np.ndarray) -> dict[str, Outcome]:
        """The attacker queries the defense about each test image."""
        chosen: Split = self.test[np.flatnonzero(correct)[: self.preset.boundary_images]]
        starts, preset = self.lineup.train[:1000], self.preset
        hsja = HopSkipJump(
            queries=preset.queries, initial_probes=preset.hsja_probes, memory=preset.hsja_memory
        )
        attacks = {"hsja": hsja, "rays": RayS(queries=preset.queries)}
        return {
            attack: self.stages.run(
                f"{attack}-{name}",
                run,
                attacks[attack],
                defense,
                chosen.pixels,
                chosen.labels,
                Linf(self.preset.radius),
                starts=(starts.pixels, starts.labels),
                seed=self.seed,
            )
            for attack in attacks
            if attack in self.attacks
        }
