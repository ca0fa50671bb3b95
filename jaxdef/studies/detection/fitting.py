"""Fitting a method to each training attack, with its setting chosen on validation images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxdef.core.errors import InputError
from jaxdef.core.metrics import area_under_roc
from jaxdef.core.pytree import Pytree, static
from jaxdef.defenses import Guard
from jaxdef.detectors import LID, PRD, SID, ActivationChange, Activations, Mahalanobis
from jaxdef.detectors.heads import Head
from jaxdef.detectors.learned import FittedDetector, Table, choices_of, fit_choice, side_by_side
from jaxdef.detectors.method import Choice, Chosen, Groups, Method
from jaxdef.storage.external_models import holds_users_model
from jaxdef.studies.detection.detectors import OwnScore
from jaxdef.studies.detection.presets import Preset
from jaxdef.studies.detection.protocol import Measured, Protocol
from jaxdef.studies.detection.study import DetectionStudy
from jaxdef.training.recipe import Recipe

# The least AUC that LID and Mahalanobis have in print, when fitted to an attack and tested on it.
GATE = {"fgsm": 0.95, "bim": 0.90}


class Fit(NamedTuple):
    """One detector, and how it did on white-box validation examples."""

    choice: Choice
    head: Head
    validation: float
    """The mean of its AUCs on each attack."""
    own_attack: float
    noisy_threshold: float
    """It rejects the preset's `false_alarms` of the noisy images."""

    def scores(self, table: Table) -> np.ndarray:
        return self.head.scores(side_by_side(table, self.choice))

    def threshold(self, calibration: Table, false_alarms: float) -> float:
        return float(np.quantile(self.scores(calibration), 1 - false_alarms))


class Needed(Pytree):
    """The groups that some detector uses. The compiler drops the work for the others."""

    method: Method
    names: Choice = static()

    def __call__(self, key: Array, images: Array) -> Groups:
        return {name: x for name, x in self.method(key, images).items() if name in self.names}


class Fitted(NamedTuple):
    """One method's detectors, by their training attacks."""

    method: Method
    heads: dict[str, Fit]
    gates: dict[str, Fit]
    """With the setting that is best on that attack alone, as the method's own paper chooses it."""

    @classmethod
    def choosing(cls, method: Method, candidates: list[dict[str, Fit]]) -> "Fitted":
        each = {attack: [x[attack] for x in candidates] for attack in candidates[0]}
        gated = [x for x in GATE if x in each and type(method) in (LID, Mahalanobis)]
        heads = {name: max(fits, key=lambda x: x.validation) for name, fits in each.items()}
        return cls(method, heads, {x: max(each[x], key=lambda x: x.own_attack) for x in gated})

    @property
    def features(self) -> Needed:
        fits = *self.heads.values(), *self.gates.values()
        return Needed(self.method, tuple(sorted({name for x in fits for name in x.choice})))

    @property
    def best(self) -> str:
        return max(self.heads, key=lambda name: self.heads[name].validation)

    @property
    def validation(self) -> float:
        return float(np.mean([x.validation for x in self.heads.values()]))

    def guard(self, study: DetectionStudy, calibration: Table) -> Guard:
        """`calibration` holds the features of clean images."""
        fit, method = self.heads[self.best], self.method
        victim, false_alarms = study.victim, study.preset.false_alarms
        if isinstance(method, OwnScore):
            limit = float(np.quantile(calibration["score"], 1 - false_alarms))
            return Guard(victim, method.detector, limit)
        shape = study.data.image_shape if holds_users_model((victim, method)) else None
        detector = FittedDetector(Chosen(method, fit.choice), *fit.head, shape)
        return Guard(victim, detector, fit.threshold(calibration, false_alarms))


def by_attack(measured: Measured, attacks: Sequence[str]) -> dict[str, Measured]:
    training = {name: measured.rows(measured.attack == name) for name in attacks}
    for name, rows in training.items():
        if len(rows.source) < 2:
            raise InputError(
                f"{name} fooled the victim on {len(rows.source)} held-out images, too few to fit "
                "a detector; raise its radius or held_out with --set"
            )
    return training


def head_recipe(preset: Preset, method: Method, attack: str) -> Recipe:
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
    """The paper's detectors, and so their controls, read one layer."""
    choices = choices_of(method, table)
    is_layered = isinstance(method, ActivationChange) or type(method) is Activations
    return [x for x in choices if len(x) == 1] if is_layered and not preset.extended else choices


def _area(scores: Measured) -> float:
    return area_under_roc(scores.normal, scores.adversarial)


def fit_each_choice(
    protocol: Protocol,
    name: str,
    method: Method,
    training: dict[str, Measured],
    validation: Measured,
) -> list[dict[str, Fit]]:
    preset, seed = protocol.preset, protocol.seed
    choices, level = _settings(preset, method, validation.clean), 1 - preset.false_alarms
    recipes = {attack: head_recipe(preset, method, attack) for attack in training}
    tables = {x: (rows.normal, rows.adversarial) for x, rows in training.items()}

    def attempt(choice: Choice, attack: str) -> tuple[Head, list[float]]:
        head = fit_choice(method.head, choice, *tables[attack], recipes[attack], seed)
        scores = validation.through(lambda table: head.scores(side_by_side(table, choice)))
        mean = np.mean([*map(_area, scores.counted().values())])
        own = _area(scores.by_attack().get(attack, scores))
        return head, [float(mean), own, float(np.quantile(scores.noisy, level))]

    attempts = protocol.study._stages.cached(
        f"detectors-{name}",
        (
            method.head,
            choices,
            tables,
            validation[:3],
            validation.attack.tolist(),
            recipes,
            level,
            seed,
        ),
        lambda: [{attack: attempt(choice, attack) for attack in training} for choice in choices],
    )
    return [
        {attack: Fit(choice, Head(*found[attack][0]), *found[attack][1]) for attack in training}
        for choice, found in zip(choices, attempts, strict=True)
    ]


def fit_methods(protocol: Protocol, bank: str, methods: dict[str, Method]) -> dict[str, Fitted]:
    """Only examples of held-out images come near a detector before its test."""
    splits, attacks = ("fitting", "validation"), [*protocol.attacks]
    fitting, validation = (protocol.measure(bank, methods, protocol.examples(x)) for x in splits)
    return {
        x: Fitted.choosing(
            y, fit_each_choice(protocol, x, y, by_attack(fitting[x], attacks), validation[x])
        )
        for x, y in methods.items()
    }
