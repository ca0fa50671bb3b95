"""What the BUZZ study's threat models share: the test images, and crafting and judging on them."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxdef.adapters.refresh import refresh_model
from jaxdef.core.attack import Attack
from jaxdef.core.defense import ABSTAIN, Defense
from jaxdef.core.metrics import proportion
from jaxdef.core.output.warnings import warn
from jaxdef.core.precision import Precision
from jaxdef.core.pytree import Pytree, static
from jaxdef.core.threats import Threat
from jaxdef.engine.run import craft
from jaxdef.report.results import Results
from jaxdef.search.judge import Judge
from jaxdef.search.predict import Stream, predict
from jaxdef.search.problem import make_goals, random_targets
from jaxdef.search.settings import Settings
from jaxdef.search.warning_signs import check_nan_gates
from jaxdef.studies.buzz.own_copy import copy_of_built_in, copy_of_users, stand_in
from jaxdef.studies.buzz.study import BuzzStudy
from jaxdef.studies.entries import Attacks
from jaxdef.studies.stage import Passes, Stage

_AGREEMENT_IMAGES = 1000


class Transfer(Pytree, saved_as="transfer-attack"):
    """An attack that is run on the attacker's own model, and judged on `images` test images."""

    attack: Attack
    threat: Threat
    targeted: bool
    images: int


class Subject(NamedTuple):
    """A defense under test, with its answers for the clean test images."""

    name: str
    defense: Defense
    correct: np.ndarray
    labels: np.ndarray
    users_entry: Any = None
    """What the user gave for this row. None if the row is built in."""


class ImageSet(Pytree):
    """The test images, with a random target class for each. Methods take rows by `numbers`."""

    pixels: np.ndarray
    labels: np.ndarray
    targets: np.ndarray
    num_classes: int
    seed: int
    precision: Precision = static(default="float32")

    def craft(self, source: Defense, transfer: Transfer, numbers: np.ndarray) -> np.ndarray:
        """Make an example of each image on the attacker's model."""
        images, labels = self.pixels[numbers], self.labels[numbers]
        targets = self.targets[numbers] if transfer.targeted else None
        return craft(
            transfer.attack,
            source,
            images,
            labels,
            transfer.threat,
            targets=targets,
            seed=self.seed,
            precision=self.precision,
        )

    def judge(
        self, defense: Defense, transfer: Transfer, numbers: np.ndarray, examples: np.ndarray
    ) -> np.ndarray:
        """Which examples break the defense. One outside the threat is refused with an error."""
        if not len(numbers):
            return np.zeros(0, bool)
        targets = self.targets[numbers] if transfer.targeted else None
        goals = make_goals(self.labels[numbers], targets, len(numbers), self.num_classes)
        refresh_model(defense, self.pixels.shape[1:], gradient=False)
        # Under the seed that chose the correct images, a random defense would look too good.
        judge = Judge(defense, self.pixels[numbers], goals, Settings(seed=self.seed + 1))
        verdict = judge.transferred(examples, transfer.threat, Stream.CLEAN)
        warn(check_nan_gates(verdict))
        return np.asarray(goals.achieved(verdict.label))


def _labels(defense: Defense, images: np.ndarray, seed: int) -> np.ndarray:
    return np.asarray(predict(defense, images, seed=seed).label)


class Protocol:
    """The state of one ranking: its test images, its results so far, and what defenses share."""

    def __init__(self, study: BuzzStudy) -> None:
        self.study = study
        self.results = Results()
        test, classes = study.test[: study.preset.test_images], study.data.num_classes
        targets = random_targets(test.labels, classes, study.seed)
        settings = study.seed, study.preset.craft_precision
        self.test = ImageSet(test.pixels, test.labels, targets, classes, *settings)
        self.pools: dict[str, list[np.ndarray]] = {}
        """The blocks of examples that several defenses are shown, by source and attack."""
        self._source_labels: dict[str, np.ndarray] = {}
        self._copies: dict[str, Defense] = {}

    def _predict(self, stage: str, model: Defense, count: int | None, seed: int) -> np.ndarray:
        """A model's labels for the first `count` test images."""
        images = self.test.pixels[:count]
        return self.study._perform(
            Stage(
                stage,
                partial(_labels, model, images, seed),
                cost=[Passes(model, len(images))],
                placeholder=lambda: self.test.labels[:count],
            )
        )

    def subject(self, name: str, defense: Defense, users_entry: Any = None) -> Subject:
        """Ask a defense about the clean test images."""
        labels = self._predict(f"clean-{name}", defense, None, self.study.seed)
        return Subject(name, defense, labels == self.test.labels, labels, users_entry)

    def own_copy(self, subject: Subject) -> Defense:
        """The model of an attacker who knows the subject's design."""
        if subject.name not in self._copies:
            self._copies[subject.name] = self._make_copy(subject)
        return self._copies[subject.name]

    def _make_copy(self, subject: Subject) -> Defense:
        study, name = self.study, subject.name
        if subject.users_entry is None:
            return copy_of_built_in(study, name)
        if (copy := copy_of_users(study, name, subject.users_entry, subject.defense)) is not None:
            return copy
        self.results.warnings.append(
            f"The attacker cannot train a copy of {name}, and uses a plain and an adversarially "
            "trained network in its place, which may flatter it. To face a copy, enter it as a "
            "function of images, labels and seed."
        )
        return stand_in(study)

    def add_agreement(
        self, threat_model: str, source_name: str, source: Defense, subject: Subject
    ) -> None:
        """Add how often the attacker's model gives the defense's label, abstentions aside."""
        stage = f"labels-{source_name}"
        if stage not in self._source_labels:
            self._source_labels[stage] = self._predict(stage, source, _AGREEMENT_IMAGES, seed=0)
        labels = subject.labels[:_AGREEMENT_IMAGES]
        same = (self._source_labels[stage] == labels)[labels != ABSTAIN]
        self.results.add(subject.name, threat_model, "none", "agreement", proportion(same))

    def transfers(self, attacks: Attacks, with_targets: bool = True) -> dict[str, Transfer]:
        """Each attack in its untargeted form, and then each in its targeted form."""
        preset = self.study.preset
        found = {}
        for targeted in (False, True) if with_targets else (False,):
            for name, (attack, threat) in attacks.items():
                images = preset.penalty_images if attack.minimal else preset.sign_images
                label = f"{name}-targeted" if targeted else name
                found[label] = Transfer(attack, threat, targeted, images)
        return found
