"""Each library on each case, in turns."""

import csv
import importlib.util
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from experiments.benchmarks.cases import Case
from experiments.benchmarks.measure import measure
from experiments.benchmarks.stage import stage

PEERS = {
    "foolbox": ("pgd", "hsja", "cw", "ead", "deepfool"),
    "art": ("pgd", "apgd", "hsja", "cw", "ead", "deepfool"),
    "torchattacks": ("pgd", "apgd", "cw", "ead", "deepfool"),
    "autoattack": ("auto",),
}
_COLUMNS = "case library images cold_s warm_s broken median_l2 median_l1 evaluations peak_mb"


def installed_peers() -> tuple[str, ...]:
    return tuple(peer for peer in PEERS if importlib.util.find_spec(peer))


def in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _libraries(name: str, case: Case, peers: tuple[str, ...]) -> list[str]:
    if name.endswith("-x10") or case.precision != "float32":
        return ["jaxdef"]
    bridge = ["jaxdef-bridge"] if name == "pgd-10" and peers else []
    return ["jaxdef", *bridge, *(peer for peer in peers if case.attack in PEERS[peer])]


def compare(
    cases: dict[str, Case],
    model_and_data: Callable[[Case], tuple[Path, str]],
    peers: tuple[str, ...],
    fold_peers: bool = False,
) -> None:
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Cold means cold.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The bridge shares a GPU with PyTorch.
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_COLUMNS.split())
    for name, case in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            count = in_new_process(stage, *model_and_data(case), case, Path(folder))
            for library in _libraries(name, case, peers):
                figures = in_new_process(measure, library, case, Path(folder), fold_peers)
                cells = ("" if np.isnan(x) else round(x, 4) for x in figures.values())
                writer.writerow([name, library, count, *cells])
                sys.stdout.flush()
