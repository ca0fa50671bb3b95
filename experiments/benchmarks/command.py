"""A whole process, from its start to its exit: `jaxdef evaluate`, or a peer's script."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from experiments.benchmarks.cases import Entry
from experiments.benchmarks.judge import judge
from experiments.benchmarks.models import full_name
from experiments.benchmarks.stage import DATA


def _ours(entry: Entry, data: Path, out: Path) -> tuple[list[object], Path]:
    case = entry.case
    words = ["jaxdef", "evaluate", "--model", full_name(entry.model), "--data", data, "--out", out]
    words += ["--attacks", case.attack, "--norm", "linf", "--eps", case.eps]
    if case.attack == "pgd":
        words += ["--set", f"pgd.steps={case.steps}", f"pgd.step_size={case.eps / 4}"]
    if entry.batch:
        words += ["--batch-size", entry.batch]
    return words, out / "adversarial" / f"{case.attack}.npz"


def _peers(entry: Entry, data: Path, out: Path) -> tuple[list[object], Path]:
    case, examples = entry.case, out.with_suffix(".npz")
    settings = case.attack, case.eps, case.steps, entry.batch
    return ["experiments.benchmarks.script", entry.model, data, *settings, examples], examples


def time_command(entry: Entry, folder: Path) -> dict[str, float]:
    """Cold has an empty cache folder. Warm keeps that cache, but gets a new run folder."""
    ours, seconds = entry.contestant == "jaxdef", []
    with tempfile.TemporaryDirectory() as scratch:
        environment = {name: x for name, x in os.environ.items() if "COMPILATION_CACHE" not in name}
        # Downloaded weights are no part of the time, and by default lie under XDG_CACHE_HOME.
        caches = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        environment.setdefault("HF_HOME", str(caches / "huggingface"))
        environment["XDG_CACHE_HOME"] = str(Path(scratch, "cache"))
        for turn in range(entry.repeats + ours):
            out = Path(scratch, f"run-{turn}")
            words, examples = (_ours if ours else _peers)(entry, folder / DATA, out)
            started = time.perf_counter()
            command = [sys.executable, "-m", *map(str, words)]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            seconds.append(time.perf_counter() - started)
            if done.returncode:
                raise RuntimeError(done.stderr)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024
        figures = {"cold_s": seconds[0], "warm_s": min(seconds), "peak_mb": peak}
        return figures | judge(entry, folder, np.load(examples)["x_adv"])
