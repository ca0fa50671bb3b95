"""jaxdef beside other libraries, on the same PyTorch module and images, in turns."""

import dataclasses
import math
import sys
from fractions import Fraction
from pathlib import Path

import tyro

from experiments.benchmarks.cases import CASES
from experiments.benchmarks.compare import Rules, compare
from experiments.benchmarks.contestants import CONTESTANTS, is_installed


def main(
    model: tuple[str, ...],
    data: str,
    cases: tuple[str, ...] = ("pgd-10",),
    contestants: tuple[str, ...] = (),
    images: int | None = None,
    eps: str | None = None,
    repeats: int = 1,
    batch: tuple[int, ...] = (),
    peer_batch: tuple[int, ...] = (),
    own_labels: bool = False,
    keep: Path | None = None,
    cached: bool = False,
) -> None:
    """Print a CSV line for each model, case and contestant.

    Args:
        model: file.py:function that returns a PyTorch module, timm:NAME, hf:NAME, or one with
            random weights: wideresnet28_10, resnet18 or preact_resnet18_silu.
        data: The images, as for jaxdef evaluate.
        cases: Any of pgd-10 pgd-40-8 pgd-40-1 apgd-ce auto rays hsja cw ead deepfool command
            command-auto.
        contestants: Any of jaxdef, jaxdef-float32, jaxdef-flax and jaxdef-bridge; and of
            torchattacks, foolbox, art, autoattack, rays and rays_single, each also with -tuned,
            -autocast, -compiled or -compiled-autocast after it. By default jaxdef, the installed
            peers, and the first of those tuned.
        images: How many. By default it suits the case, and for pgd-10 the model's cost too.
        eps: The L∞ radius, as 2/255, for the cases that have one.
        repeats: Rounds of warm calls, in which the contestants take turns. The median counts.
        batch: jaxdef's batch sizes, a line for each. By default it chooses.
        peer_batch: The peers' batch sizes, a line for each. The default suits a CPU.
        own_labels: Use the model's predictions as labels, as is done for random weights.
        keep: A folder for each contestant's examples, and which of them are broken.
        cached: Also time jaxdef's first call in a new process, with what the cold call cached.
    """
    for given, known in ((cases, CASES), (contestants, CONTESTANTS)):
        if unknown := [name for name in given if name not in known]:
            sys.exit(f"{unknown[0]} is unknown; choose from {' '.join(known)}")
    if missing := [name for name in contestants if not is_installed(name)]:
        sys.exit(f"{missing[0]} cannot be imported; see docs/performance.md")
    if repeats < 1:
        sys.exit("--repeats must be at least 1")
    chosen = {name: CASES[name] for name in cases}
    for name, case in chosen.items():
        changes = {"images": images, "budget": math.inf} if images else {}
        if eps and math.isfinite(case.eps):
            changes["eps"] = float(Fraction(eps))
        chosen[name] = dataclasses.replace(case, **changes)
    rules = Rules(contestants, repeats, batch, peer_batch, own_labels, keep, cached)
    compare(model, data, chosen, rules)


if __name__ == "__main__":
    tyro.cli(main)
