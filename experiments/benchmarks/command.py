"""A whole process, from its start to its exit: `jaxdef evaluate`, or a peer's script."""

import itertools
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
    words = [entry.contestant, entry.model, data, case.attack, case.eps, case.steps, entry.batch]
    return ["experiments.benchmarks.script", *words, examples], examples


class Command:
    """Each call gets a new run folder, and the cache folder as the calls before it left it."""

    def __init__(self, entry: Entry, folder: Path) -> None:
        self.entry, self.data, self.turns = entry, folder / DATA, itertools.count()
        self.scratch = Path(tempfile.mkdtemp(dir=folder))

    def warm_up(self, *_: np.ndarray) -> None:
        """A script keeps nothing between runs."""

    def attack(self, *_: np.ndarray) -> tuple[np.ndarray, None]:
        describe = _ours if self.entry.contestant == "jaxdef" else _peers
        words, examples = describe(self.entry, self.data, self.scratch / f"run-{next(self.turns)}")
        command = [sys.executable, "-m", *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return np.load(examples)["x_adv"], None
