"""The cases in jaxdef, through its public interface."""

import math
from pathlib import Path
from typing import Any

import numpy as np

import jaxdef
from experiments.benchmarks.cases import INITIAL_CONSTANT, Entry
from experiments.benchmarks.models import open_module
from experiments.benchmarks.stage import FLAX_COPY
from jaxdef import attacks


def _untraceable(module: Any) -> Any:
    """The same function, with a branch on its input's values that keeps it on the bridge."""
    import torch

    class Branching(torch.nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return super().forward(x if x.flatten()[0] >= -1 else -x)

    return Branching(module).eval()


class Ours:
    def __init__(self, entry: Entry, folder: Path) -> None:
        self.case, self.options = entry.case, {"batch_size": entry.batch}
        if precision := "float32" if entry.contestant == "jaxdef-float32" else entry.case.precision:
            self.options["precision"] = precision
        if entry.contestant == "jaxdef-flax":
            from experiments.benchmarks.flax_networks import read_flax_copy

            self.model = read_flax_copy(folder / FLAX_COPY)
        elif entry.contestant == "jaxdef-bridge":
            self.model = _untraceable(open_module(entry.model))
        else:
            self.model = open_module(entry.model)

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
        problem = attack, self.model, images, labels, threat
        if not case.stop_early:  # Equal work: like the peers, it makes examples and no verdict.
            return jaxdef.craft(*problem, **self.options), len(images) * case.steps
        outcome = jaxdef.run(*problem, **self.options)
        return outcome.x_adv, int(outcome.queries.sum())
