"""Each contestant on each case, in turns."""

import contextlib
import csv
import dataclasses
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from experiments.benchmarks import measure
from experiments.benchmarks.cases import Case, Entry
from experiments.benchmarks.contestants import can_run, usual_contestants
from experiments.benchmarks.judge import EXAMPLES
from experiments.benchmarks.rates import matrix_product_rates
from experiments.benchmarks.stage import Staged, stage

_COLUMNS = (
    "model case contestant batch images cold_s cached_s warm_s images_per_s broken evaluations "
    "gflops matmul_gflops bfloat16_gflops median_l2 median_l1 peak_mb"
)


@dataclasses.dataclass(frozen=True)
class Rules:
    contestants: Sequence[str] = ()
    repeats: int = 1
    batches: Sequence[int] = ()
    peer_batches: Sequence[int] = ()
    own_labels: bool = False
    keep: Path | None = None
    cached: bool = False


def _new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function: Any, *arguments: Any) -> Any:
    with _new_process() as pool:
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
    elif case.queries and figures["evaluations"]:
        rates["gflops"] = figures["evaluations"] * staged.forward / figures["warm_s"] / 1e9
    return rates


def _entries(
    model: str, case: Case, rules: Rules, chosen: list[str], staged: Staged
) -> Iterator[Entry]:
    peer_batches = [min(x, staged.images) for x in rules.peer_batches or [_peer_batch(staged)]]
    for contestant in chosen:
        batches = (rules.batches or [None]) if contestant.startswith("jaxdef") else peer_batches
        yield from (Entry(contestant, model, case, batch) for batch in dict.fromkeys(batches))


def _rows(model: str, data: str, name: str, case: Case, rules: Rules) -> Iterator[dict[str, Any]]:
    """Contestants take turns in each round, since a shared machine's speed drifts.

    One that fails leaves a row with no figures, and the others still run.
    """
    chosen = rules.contestants or usual_contestants(model, case)
    chosen = [contestant for contestant in chosen if can_run(contestant, model, case)]
    short = Path(model).name.rpartition(":")[2]
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder, flax_copy = Path(scratch), "jaxdef-flax" in chosen
        helper = stack.enter_context(_new_process())
        staged = helper.submit(
            stage, model, data, case, rules.own_labels, flax_copy, folder
        ).result()
        entries = list(_entries(model, case, rules, chosen, staged))
        processes = {entry: stack.enter_context(_new_process()) for entry in entries}

        def ask(entry: Entry, function: Any, *arguments: Any) -> Any:
            try:
                return entry in processes and processes[entry].submit(function, *arguments).result()
            except Exception:
                traceback.print_exc()
                del processes[entry]

        for entry in entries:
            ask(entry, measure.start, entry, folder)
        rates = []
        for _ in range(rules.repeats):
            for entry in entries:
                ask(entry, measure.repeat)
            rates.append(helper.submit(matrix_product_rates).result())
        machine = {x: statistics.median(rate[x] for rate in rates) for x in rates[0]}
        for entry in entries:
            row = {
                "model": short,
                "case": name,
                "contestant": entry.contestant,
                "batch": entry.batch,
            }
            if figures := ask(entry, measure.figures):
                row |= {"images": staged.images} | machine | figures | _rates(case, staged, figures)
                if rules.cached and entry.contestant == "jaxdef":
                    row["cached_s"] = in_new_process(measure.first_call_seconds, entry, folder)
                if rules.keep:
                    rules.keep.mkdir(parents=True, exist_ok=True)
                    shutil.copy(
                        folder / EXAMPLES, rules.keep / f"{short}-{name}-{entry.contestant}.npz"
                    )
            yield row


def compare(models: Sequence[str], data: str, cases: dict[str, Case], rules: Rules) -> None:
    """Print a CSV table. Exit with an error after it if a contestant failed."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX shares a GPU with PyTorch.
    writer = csv.DictWriter(sys.stdout, _COLUMNS.split(), lineterminator="\n")
    writer.writeheader()
    failed = []
    for model in models:
        for name, case in cases.items():
            for row in _rows(model, data, name, case, rules):
                if "warm_s" not in row:
                    failed.append(f"{row['contestant']} on {name}")
                rounded = {k: float(f"{x:.4g}") for k, x in row.items() if isinstance(x, float)}
                writer.writerow(row | rounded)
                sys.stdout.flush()
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
