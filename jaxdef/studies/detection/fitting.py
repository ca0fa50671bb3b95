"""Fitting a method to each training attack, with its setting chosen on validation images."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxdef.adapters.model_records import holds_users_model
from jaxdef.core.errors import InputError
from jaxdef.core.metrics import area_under_roc
from jaxdef.core.pytree import Pytree, static
from jaxdef.defenses import Guard
from jaxdef.detectors import LID, PRD, SID, ActivationChange, Activations, Mahalanobis
from jaxdef.detectors.heads import Head
from jaxdef.detectors.learned import FittedDetector, Table, choices_of, fit_choice, side_by_side
from jaxdef.detectors.method import Choice, Chosen, Groups, Method
from jaxdef.studies.detection.detectors import OwnScore
from jaxdef.studies.detection.presets import Preset
from jaxdef.studies.detection.protocol import Measured, Protocol
from jaxdef.studies.detection.study import DetectionStudy
from jaxdef.studies.stage import Stage
from jaxdef.training.recipe import Recipe

# A sanity check: the lowest published AUCs of LID and Mahalanobis, when fitted to an attack and
# tested on it. A run warns if they fall below these.
GATE = {"fgsm": 0.95, "bim": 0.90}
# For a dry run: the seconds of one step of a head's training.
_HEAD_STEP_SECONDS = 0.002


class Fit(NamedTuple):
    """One detector, and how it did on white-box validation examples."""

    choice: Choice
    head: Head
    validation: float
    """The mean of its AUCs on each attack."""
    own_attack: float
    """Its AUC on the attack that it was fitted to."""
    noisy_threshold: float
    """It rejects the preset's `false_alarms` of the noisy images."""

    def scores(self, table: Table) -> np.ndarray:
        return self.head.scores(side_by_side(table, self.choice))

    def threshold(self, calibration: Table, false_alarms: float) -> float:
        """The score above which `false_alarms` of the calibration images lie."""
        return float(np.quantile(self.scores(calibration), 1 - false_alarms))


class Needed(Pytree):
    """A method cut down to the groups that its detectors use, so the compiler drops the rest."""

    method: Method
    names: Choice = static()

    def __call__(self, key: Array, images: Array) -> Groups:
        return {name: x for name, x in self.method(key, images).items() if name in self.names}


class Fitted(NamedTuple):
    """One method's detectors, by their training attacks."""

    method: Method
    heads: dict[str, Fit]
    gates: dict[str, Fit]
    """For the `GATE` check, the detectors whose setting is best on their own attack alone."""

    @classmethod
    def choosing(cls, method: Method, candidates: list[dict[str, Fit]]) -> "Fitted":
        """For each training attack, keep the setting that is best on validation examples."""
        each = {attack: [fits[attack] for fits in candidates] for attack in candidates[0]}
        gated = [x for x in GATE if x in each and type(method) in (LID, Mahalanobis)]
        heads = {name: max(fits, key=lambda x: x.validation) for name, fits in each.items()}
        return cls(method, heads, {x: max(each[x], key=lambda x: x.own_attack) for x in gated})

    @property
    def features(self) -> Needed:
        fits = *self.heads.values(), *self.gates.values()
        return Needed(self.method, tuple(sorted({name for x in fits for name in x.choice})))

    @property
    def best(self) -> str:
        """The training attack whose detector is best on validation examples."""
        return max(self.heads, key=lambda name: self.heads[name].validation)

    @property
    def validation(self) -> float:
        """The mean validation AUC of its detectors."""
        return float(np.mean([x.validation for x in self.heads.values()]))

    def guard(self, study: DetectionStudy, calibration: Table) -> Guard:
        """The victim behind the best detector. `calibration` has clean images' features."""
        fit, method = self.heads[self.best], self.method
        victim, false_alarms = study.victim, study.preset.false_alarms
        if isinstance(method, OwnScore):
            limit = float(np.quantile(calibration["score"], 1 - false_alarms))
            return Guard(victim, method.detector, limit)
        shape = study.data.image_shape if holds_users_model((victim, method)) else None
        detector = FittedDetector(Chosen(method, fit.choice), *fit.head, shape)
        return Guard(victim, detector, fit.threshold(calibration, false_alarms))


def by_attack(measured: Measured, attacks: Sequence[str]) -> dict[str, Measured]:
    """Split training examples by attack, refusing an attack that has too few."""
    training = {name: measured.rows(measured.attack == name) for name in attacks}
    for name, rows in training.items():
        if len(rows.source) < 2:
            raise InputError(
                f"{name} fooled the victim on {len(rows.source)} held-out images, too few to fit "
                "a detector; raise its radius or held_out with --set"
            )
    return training


def head_recipe(preset: Preset, method: Method, attack: str) -> Recipe:
    """The recipe of one head. The authors' code varies it by method and by attack."""
    if isinstance(method, SID):
        return preset.sid_head_recipe
    recipe = preset.head_recipe
    if attack.startswith("pgd") or attack == "deepfool":
        if preset.pgd_head_decay is not None:
            recipe = recipe.replace(weight_decay=preset.pgd_head_decay)
        if preset.pgd_head_rate is not None and not isinstance(method, PRD):
            recipe = recipe.replace(learning_rate=preset.pgd_head_rate)
    return recipe


def _settings(preset: Preset, method: Method, table: Table) -> list[Choice]:
    """The choices of groups to try. The paper's detectors and their controls read one layer."""
    if len(table) == 1:  # As in a dry run, whose placeholder lacks the method's own groups.
        return [tuple(table)]
    choices = choices_of(method, table)
    is_layered = isinstance(method, ActivationChange) or type(method) is Activations
    if is_layered and not preset.extended:
        return [choice for choice in choices if len(choice) == 1]
    return choices


def _area(scores: Measured) -> float:
    return area_under_roc(scores.normal, scores.adversarial)


def _fit_heads(
    kind: str,
    choices: list[Choice],
    training: dict[str, tuple[Table, Table]],
    validation: Measured,
    recipes: dict[str, Recipe],
    false_alarms: float,
    seed: int,
) -> list[dict[str, tuple[Head, list[float]]]]:
    """For each choice and training attack: a head, and the three figures that `Fit` holds."""

    def attempt(choice: Choice, attack: str) -> tuple[Head, list[float]]:
        head = fit_choice(kind, choice, *training[attack], recipes[attack], seed)
        scores = validation.through(lambda table: head.scores(side_by_side(table, choice)))
        mean = np.mean([*map(_area, scores.counted().values())])
        own = _area(scores.by_attack().get(attack, scores))
        return head, [float(mean), own, float(np.quantile(scores.noisy, 1 - false_alarms))]

    return [{attack: attempt(choice, attack) for attack in training} for choice in choices]


def fit_each_choice(
    protocol: Protocol,
    name: str,
    method: Method,
    training: dict[str, Measured],
    validation: Measured,
) -> list[dict[str, Fit]]:
    """For each of the method's settings, fit a detector to each set of training examples."""
    preset, seed = protocol.preset, protocol.seed
    choices = _settings(preset, method, validation.clean)
    recipes = {attack: head_recipe(preset, method, attack) for attack in training}
    tables = {attack: (rows.normal, rows.adversarial) for attack, rows in training.items()}
    steps = sum(
        recipe.epochs * 3 * len(training[attack].source) / recipe.batch_size
        for attack, recipe in recipes.items()
    )
    untrained = Head(np.zeros(1), np.ones(1), {}), [0.5, 0.5, 0.0]
    stage = Stage(
        f"detectors-{name}",
        partial(
            _fit_heads, method.head, choices, tables, validation, recipes, preset.false_alarms, seed
        ),
        cost=(),
        # A dry run does not know the method's settings, so it takes there to be about four.
        seconds=4 * steps * _HEAD_STEP_SECONDS,
        placeholder=lambda: [dict.fromkeys(training, untrained) for _ in choices],
        key=(
            method.head,
            choices,
            tables,
            validation[:3],
            validation.attack.tolist(),
            recipes,
            preset.false_alarms,
            seed,
        ),
    )
    return [
        {attack: Fit(choice, Head(*found[attack][0]), *found[attack][1]) for attack in training}
        for choice, found in zip(choices, protocol.study._perform(stage), strict=True)
    ]


def fit_methods(protocol: Protocol, bank: str, methods: dict[str, Method]) -> dict[str, Fitted]:
    """Fit each method to each attack's white-box examples of the held-out images."""
    fitting = protocol.measure(bank, methods, protocol.examples("fitting"))
    validation = protocol.measure(bank, methods, protocol.examples("validation"))
    fitted = {}
    for name, method in methods.items():
        training = by_attack(fitting[name], [*protocol.attacks])
        candidates = fit_each_choice(protocol, name, method, training, validation[name])
        fitted[name] = Fitted.choosing(method, candidates)
    return fitted
