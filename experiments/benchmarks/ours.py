"""The cases in jaxdef, through its public interface."""

import math
from typing import Any

import numpy as np

import jaxdef
from experiments.benchmarks.cases import INITIAL_CONSTANT, Case
from jaxdef import attacks


class Ours:
    def __init__(self, case: Case, model: Any) -> None:
        self.case, self.model = case, model

    def attack(self, images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, int]:
        case = self.case
        search = {
            "steps": case.steps,
            "searches": case.searches,
            "initial_constant": INITIAL_CONSTANT,
        }
        attack = {
            "pgd": lambda: attacks.PGD(steps=case.steps, step_size=case.eps / 4),
            "apgd": lambda: attacks.APGDCE(steps=case.steps),
            "auto": attacks.Auto,
            "rays": lambda: attacks.RayS(queries=case.queries),
            "hsja": lambda: attacks.HopSkipJump(queries=case.queries),
            "cw": lambda: attacks.CW(**search, abort_early=False),
            "ead": lambda: attacks.EAD(**search, abort_early=False),
            "deepfool": lambda: attacks.DeepFool(steps=case.steps),
        }[case.attack]()
        threat = jaxdef.L2() if math.isinf(case.eps) else jaxdef.Linf(case.eps)
        if not case.stop_early:  # Equal work: like the peers, it makes examples and no verdict.
            examples = jaxdef.craft(
                attack, self.model, images, labels, threat, precision=case.precision
            )
            return examples, len(images) * case.steps
        outcome = jaxdef.run(attack, self.model, images, labels, threat)
        return outcome.x_adv, int(outcome.queries.sum())

    def labels(self, images: np.ndarray) -> np.ndarray:
        return jaxdef.predict(self.model, images).label
