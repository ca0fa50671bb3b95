"""One contestant on one case. It runs in a process of its own, so its memory is its own too."""

import contextlib
import resource
import sys
import time
from pathlib import Path

from experiments.benchmarks.cases import Entry
from experiments.benchmarks.judge import judge
from experiments.benchmarks.stage import read_data


def measure(entry: Entry, folder: Path) -> dict[str, float]:
    """Cold is the first call, with whatever it must compile. Warm is the best of `repeats`."""
    images, labels = read_data(folder)
    ours = entry.contestant.startswith("jaxdef")
    if ours:
        from experiments.benchmarks.ours import Ours

        contestant = Ours(entry, folder)
    else:
        from experiments.benchmarks.peers import Peer

        contestant = Peer(entry, images)

    with contextlib.redirect_stdout(sys.stderr):  # Some peers print, and stdout is the table.
        started = time.perf_counter()
        if not ours:  # One short call warms PyTorch up, so its first run counts as warm too.
            contestant.warm_up(images, labels)
        warm_up_seconds, seconds = time.perf_counter() - started, []
        for _ in range(entry.repeats + ours):
            started = time.perf_counter()
            examples, evaluations = contestant.attack(images, labels)
            seconds.append(time.perf_counter() - started)

    figures = {
        "cold_s": warm_up_seconds + seconds[0],
        "warm_s": min(seconds),
        "evaluations": evaluations,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    return figures | judge(entry, folder, examples)
