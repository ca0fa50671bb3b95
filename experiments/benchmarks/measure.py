"""One contestant on one case. It lives in a process of its own, so its memory is its own too."""

import contextlib
import os
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from experiments.benchmarks.cases import Entry
from experiments.benchmarks.command import Command
from experiments.benchmarks.judge import judge
from experiments.benchmarks.stage import read_data


def _contestant(entry: Entry, folder: Path, images: Any) -> Any:
    if entry.case.whole_command:
        return Command(entry, folder)
    if entry.contestant.startswith("jaxdef"):
        from experiments.benchmarks.ours import Ours

        return Ours(entry, folder)
    from experiments.benchmarks.peers import Peer

    return Peer(entry, images)


class _Timer:
    """Cold is the first call, with whatever it must compile. Warm is the median of the others."""

    def __init__(self, entry: Entry, folder: Path) -> None:
        self.entry, self.folder, self.data = entry, folder, read_data(folder)
        self.contestant = _contestant(entry, folder, self.data[0])
        self.ours, self.seconds = entry.contestant.startswith("jaxdef"), []
        # One short call warms PyTorch up, so a peer's first whole call counts as warm too.
        self.first = self._time(self.contestant.attack if self.ours else self.contestant.warm_up)

    def _time(self, call: Any) -> float:
        with contextlib.redirect_stdout(sys.stderr):  # Some peers print, and stdout is the table.
            started = time.perf_counter()
            self.result = call(*self.data)
            return time.perf_counter() - started

    def repeat(self) -> None:
        self.seconds.append(self._time(self.contestant.attack))

    def figures(self) -> dict[str, float]:
        who = resource.RUSAGE_CHILDREN if self.entry.case.whole_command else resource.RUSAGE_SELF
        figures = {
            "cold_s": self.first + (0 if self.ours else self.seconds[0]),
            "warm_s": statistics.median(self.seconds),
            "evaluations": self.result[1],
            "peak_mb": resource.getrusage(who).ru_maxrss // 1024,
        }
        return figures | judge(self.entry, self.folder, self.result[0])


_timer: _Timer


def _use_own_cache(entry: Entry, folder: Path) -> None:
    """Give the entry a cache folder that is empty at first, so that a cold call is cold."""
    # Downloaded weights are no part of the time, and by default lie under XDG_CACHE_HOME.
    caches = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    os.environ.setdefault("HF_HOME", str(caches / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(folder / f"cache-{entry.contestant}-{entry.batch}")
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)


def first_call_seconds(entry: Entry, folder: Path) -> float:
    """Call this in a new process after `start`, to time a first call that finds the cache full."""
    start(entry, folder)
    return _timer.first


def start(entry: Entry, folder: Path) -> None:
    global _timer
    _use_own_cache(entry, folder)
    _timer = _Timer(entry, folder)


def repeat() -> None:
    _timer.repeat()


def figures() -> dict[str, float]:
    return _timer.figures()
