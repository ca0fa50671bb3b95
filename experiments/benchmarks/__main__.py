"""jaxdef beside Foolbox, ART and torchattacks, on the same weights and images, in turns."""

import csv
import importlib.util
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from experiments.benchmarks.cases import CASES, Case
from experiments.benchmarks.measure import measure
from experiments.benchmarks.stage import stage

_PEERS = {
    "foolbox": ("pgd", "hsja", "cw", "ead", "deepfool"),
    "art": ("pgd", "apgd", "hsja", "cw", "ead", "deepfool"),
    "torchattacks": ("pgd", "apgd", "cw", "ead", "deepfool"),
    "autoattack": ("auto",),
}
_COLUMNS = "case library images cold_s warm_s broken median_l2 median_l1 evaluations peak_mb"


def _in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _libraries(name: str, case: Case, peers: tuple[str, ...]) -> list[str]:
    scaling = name.endswith("-x10")
    ours = ["jaxdef", *["jaxdef-bridge"] * (name == "pgd-10" and bool(peers))]
    return [*ours, *(peer for peer in peers if case.attack in _PEERS[peer] and not scaling)]


def main(
    model: Path,
    data: str,
    robust: tuple[Path, str] | None = None,
    cases: tuple[str, ...] = tuple(CASES),
    peers: tuple[str, ...] = tuple(_PEERS),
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
    if missing := [peer for peer in peers if not importlib.util.find_spec(peer)]:
        sys.exit(f"{missing[0]} is not installed; see docs/performance.md, or narrow --peers")
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Cold means cold.
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_COLUMNS.split())
    for name in cases:
        case = CASES[name]
        if case.robust and not robust:
            continue
        with tempfile.TemporaryDirectory() as folder:
            _in_new_process(stage, *(robust if case.robust else (model, data)), case, Path(folder))
            for library in _libraries(name, case, peers):
                figures = _in_new_process(measure, library, case, Path(folder), fold_peers)
                cells = ("" if np.isnan(x) else round(x, 4) for x in figures.values())
                writer.writerow([name, library, case.images, *cells])
                sys.stdout.flush()


if __name__ == "__main__":
    tyro.cli(main)
