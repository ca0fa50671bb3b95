"""Each contestant on each case, in turns."""

import csv
import dataclasses
import multiprocessing
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from experiments.benchmarks.cases import Case, Entry
from experiments.benchmarks.command import time_command
from experiments.benchmarks.contestants import can_run, usual_contestants
from experiments.benchmarks.judge import EXAMPLES
from experiments.benchmarks.measure import measure
from experiments.benchmarks.rates import matrix_product_rate
from experiments.benchmarks.stage import Staged, stage

_COLUMNS = (
    "model case contestant batch images cold_s warm_s images_per_s broken evaluations gflops "
    "matmul_gflops median_l2 median_l1 peak_mb"
)


@dataclasses.dataclass(frozen=True)
class Rules:
    contestants: Sequence[str] = ()
    repeats: int = 1
    batches: Sequence[int] = ()
    peer_batches: Sequence[int] = ()
    own_labels: bool = False
    keep: Path | None = None


def in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _peer_batch(staged: Staged) -> int:
    """On a CPU: as many images as keep activations near the cache, and more for a tiny model."""
    if staged.forward < 2e7:
        return 256
    return 32 if staged.side <= 64 else 4


def _rates(case: Case, staged: Staged, figures: dict[str, float]) -> dict[str, float]:
    """Work is known only where every step runs, or where all passes are forward ones."""
    rates = {"images_per_s": staged.images / figures["warm_s"]}
    if not case.stop_early:
        rates["gflops"] = rates["images_per_s"] * case.steps * staged.with_gradient / 1e9
    elif case.queries:
        rates["gflops"] = figures["evaluations"] * staged.forward / figures["warm_s"] / 1e9
    return rates


def _rows(model: str, data: str, name: str, case: Case, rules: Rules) -> Iterator[dict[str, Any]]:
    """A contestant that fails leaves a row with no figures, and the others still run."""
    chosen = rules.contestants or usual_contestants(model, case)
    chosen = [contestant for contestant in chosen if can_run(contestant, model, case)]
    short = Path(model).name.rpartition(":")[2]
    with tempfile.TemporaryDirectory() as scratch:
        folder, twin = Path(scratch), "jaxdef-flax" in chosen
        staged = in_new_process(stage, model, data, case, rules.own_labels, twin, folder)
        for contestant in chosen:
            if contestant.startswith("jaxdef"):
                batches = rules.batches or [None]
            else:
                batches = [
                    min(x, staged.images) for x in rules.peer_batches or [_peer_batch(staged)]
                ]
            for batch in dict.fromkeys(batches):
                entry = Entry(contestant, model, case, batch, rules.repeats)
                row = {"model": short, "case": name, "contestant": contestant, "batch": batch}
                try:
                    timer = time_command if case.whole_command else measure
                    figures = in_new_process(timer, entry, folder)
                except Exception:
                    traceback.print_exc()
                    yield row
                    continue
                if rules.keep:
                    rules.keep.mkdir(parents=True, exist_ok=True)
                    shutil.copy(folder / EXAMPLES, rules.keep / f"{short}-{name}-{contestant}.npz")
                yield row | {"images": staged.images} | figures | _rates(case, staged, figures)


def compare(models: Sequence[str], data: str, cases: dict[str, Case], rules: Rules) -> None:
    """Print a CSV table. Exit with an error after it if a contestant failed."""
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Cold means cold.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX shares a GPU with PyTorch.
    writer = csv.DictWriter(sys.stdout, _COLUMNS.split(), lineterminator="\n")
    writer.writeheader()
    peak, failed = {"matmul_gflops": in_new_process(matrix_product_rate)}, []
    for model in models:
        for name, case in cases.items():
            for row in _rows(model, data, name, case, rules):
                if "warm_s" not in row:
                    failed.append(f"{row['contestant']} on {name}")
                rounded = {
                    k: float(f"{x:.4g}") for k, x in (row | peak).items() if isinstance(x, float)
                }
                writer.writerow(row | rounded)
                sys.stdout.flush()
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
