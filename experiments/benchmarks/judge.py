"""Every contestant's examples are checked in the same way, on the original module."""

import math
from pathlib import Path

import numpy as np

from experiments.benchmarks.cases import Entry
from experiments.benchmarks.models import FLAX_ONLY, logits_of, open_module
from experiments.benchmarks.stage import FLAX_COPY, read_data

EXAMPLES = "examples.npz"


def judge(entry: Entry, folder: Path, examples: np.ndarray) -> dict[str, float]:
    (images, labels), case = read_data(folder), entry.case
    if entry.model == FLAX_ONLY:
        from experiments.benchmarks.flax_networks import flax_logits

        logits = flax_logits(folder / FLAX_COPY, examples)
    else:
        logits = logits_of(open_module(entry.model), examples)
    broken = logits.argmax(1) != labels
    change = (examples - images).reshape(len(images), -1)
    broken &= np.abs(change).max(1) <= case.eps + 1e-6
    np.savez(folder / EXAMPLES, x_adv=examples, broken=broken)

    def median(order: int) -> float:
        return float(np.median(np.where(broken, np.linalg.norm(change, order, axis=1), np.inf)))

    figures = {"broken": int(broken.sum())}
    if math.isinf(case.eps):
        figures["median_l2"] = median(2)
    if case.attack == "ead":
        figures["median_l1"] = median(1)
    return figures
