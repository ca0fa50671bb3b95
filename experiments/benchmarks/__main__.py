"""jaxdef beside other libraries, on the same weights and images, in turns."""

import sys
from pathlib import Path

import tyro

from experiments.benchmarks.cases import CASES
from experiments.benchmarks.compare import PEERS, compare, installed_peers


def main(
    model: Path,
    data: str,
    robust: tuple[Path, str] | None = None,
    cases: tuple[str, ...] = tuple(CASES),
    peers: tuple[str, ...] = tuple(PEERS),
    fold_peers: bool = False,
) -> None:
    """Print a CSV line for each case and library.

    Args:
        model: A resnet20 or small-cnn checkpoint, or a PyTorch ResNet-20's state dict as .npz.
        data: The images, as for jaxdef evaluate.
        robust: An adversarially trained checkpoint and its data.
        cases: The cases to run.
        peers: The libraries to run beside jaxdef.
        fold_peers: Fold BatchNorm for the peers too, which PyTorch does not do by itself.
    """
    if missing := [peer for peer in peers if peer not in installed_peers()]:
        sys.exit(f"{missing[0]} is not installed; see docs/performance.md, or narrow --peers")
    chosen = {name: CASES[name] for name in cases if robust or not CASES[name].robust}
    compare(chosen, lambda case: robust if case.robust else (model, data), peers, fold_peers)


if __name__ == "__main__":
    tyro.cli(main)
