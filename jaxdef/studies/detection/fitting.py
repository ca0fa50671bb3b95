"""Fitting a method to each training attack, with its setting chosen on validation images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.core.metrics import area_under_roc
from jaxdef.detectors.heads import Head
from jaxdef.detectors.learned import FittedDetector, choices_of, fit_choice, side_by_side
from jaxdef.detectors.method import Choice, Chosen, Method
from jaxdef.detectors.sid import SID
from jaxdef.studies.detection.bench import Bench, Measured


class Fitted(NamedTuple):
    """One method's detectors: a head for each training set, all on the same features."""

    features: Chosen
    heads: dict[str, Head]
    validation: dict[str, float]
    """Each head's AUC on the white-box examples of all attacks."""

    @property
    def best(self) -> str:
        return max(self.heads, key=self.validation.__getitem__)

    def detector(self) -> FittedDetector:
        return FittedDetector(self.features, *self.heads[self.best])


def by_attack(measured: Measured, attacks: Sequence[str]) -> dict[str, Measured]:
    lessons = {name: measured.rows(measured.attack == name) for name in attacks}
    for name, lesson in lessons.items():
        if len(lesson.source) < 2:
            raise InputError(
                f"{name} fooled the victim on {len(lesson.source)} held-out images, too few to fit "
                "a detector; raise its radius or held_out with --set"
            )
    return lessons


def fit_each_choice(
    bench: Bench, name: str, method: Method, lessons: dict[str, Measured], validation: Measured
) -> list[Fitted]:
    choices, preset = choices_of(method, validation.clean), bench.preset
    recipe = preset.sid_head_recipe if isinstance(method, SID) else preset.head_recipe
    tables = {x: (lesson.normal, lesson.adversarial) for x, lesson in lessons.items()}
    exam = validation.normal, validation.adversarial

    def attempt(choice: Choice, attack: str) -> tuple[Head, float]:
        head = fit_choice(method.head, choice, *tables[attack], recipe, bench.seed)
        return head, area_under_roc(*(head.scores(side_by_side(x, choice)) for x in exam))

    attempts = bench.stages.cached(
        f"detectors-{name}",
        (method.head, choices, tables, exam, recipe, bench.seed),
        lambda: [{attack: attempt(choice, attack) for attack in lessons} for choice in choices],
    )
    return [
        Fitted(
            Chosen(method, choice),
            {attack: Head(*found[attack][0]) for attack in lessons},
            {attack: float(found[attack][1]) for attack in lessons},
        )
        for choice, found in zip(choices, attempts, strict=True)
    ]


def best_choice(candidates: list[Fitted]) -> Fitted:
    return max(candidates, key=lambda fitted: float(np.mean([*fitted.validation.values()])))


def fit_methods(bench: Bench, bank: str, subjects: Sequence[str]) -> dict[str, list[Fitted]]:
    """Only white-box examples of held-out images come near a detector before its test."""
    methods = {subject: bench.zoo.method(subject) for subject in subjects}
    fitting, validation = (
        bench.measure(bank, methods, bench.examples(split)) for split in ("fitting", "validation")
    )
    return {
        x: fit_each_choice(bench, x, method, by_attack(fitting[x], bench.attacks), validation[x])
        for x, method in methods.items()
    }
