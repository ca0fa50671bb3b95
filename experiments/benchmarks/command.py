"""A whole process, from its start to its exit: `jaxdef evaluate`, or a peer's script."""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from experiments.benchmarks.cases import Entry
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


class Command:
    """The first call has an empty cache folder. Later ones keep it, but get a new run folder."""

    def __init__(self, entry: Entry, folder: Path) -> None:
        self.entry, self.data, self.turns = entry, folder / DATA, itertools.count()
        self.scratch = Path(tempfile.mkdtemp(dir=folder))
        self.environment = {
            name: x for name, x in os.environ.items() if "COMPILATION_CACHE" not in name
        }
        # Downloaded weights are no part of the time, and by default lie under XDG_CACHE_HOME.
        caches = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        self.environment.setdefault("HF_HOME", str(caches / "huggingface"))
        self.environment["XDG_CACHE_HOME"] = str(self.scratch / "cache")

    def warm_up(self, *_: np.ndarray) -> None:
        """A script keeps nothing between runs."""

    def attack(self, *_: np.ndarray) -> tuple[np.ndarray, None]:
        describe = _ours if self.entry.contestant == "jaxdef" else _peers
        words, examples = describe(self.entry, self.data, self.scratch / f"run-{next(self.turns)}")
        command = [sys.executable, "-m", *map(str, words)]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return np.load(examples)["x_adv"], None
