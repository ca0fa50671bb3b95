"""One library on one case. It runs in a process of its own, so its memory is its own too."""

import math
import resource
import time
from pathlib import Path

import numpy as np

from experiments.benchmarks.cases import Case

# A longer run is not repeated: PyTorch compiles nothing, so a short warm-up is enough.
_REPEAT_BELOW_SECONDS = 8


def measure(library: str, case: Case, folder: Path, folded: bool) -> dict[str, float]:
    ours = library.startswith("jaxdef")
    if ours:
        import jaxdef
        from experiments.benchmarks.ours import Ours

        if library == "jaxdef-bridge":  # The peers' own PyTorch model.
            from experiments.benchmarks.peers import open_twin

            contestant = Ours(case, open_twin(folder, folded))
        else:
            contestant = Ours(case, jaxdef.load(folder / "model"))
    else:
        from experiments.benchmarks.peers import Peer

        contestant = Peer(library, case, folder, folded)
    images, labels = np.load(folder / "images.npy"), np.load(folder / "labels.npy")

    started = time.perf_counter()
    if not ours:  # PyTorch's first passes are slow, and its long runs are timed once.
        contestant.warm_up(images)
    warm_up_seconds, seconds = time.perf_counter() - started, []
    while len(seconds) < 3:
        started = time.perf_counter()
        examples, evaluations = contestant.attack(images, labels)
        seconds.append(time.perf_counter() - started)
        if seconds[-1] > _REPEAT_BELOW_SECONDS and len(seconds) > ours:
            break

    broken = contestant.labels(examples) != labels
    change = (examples - images).reshape(len(images), -1)
    if math.isfinite(case.eps):
        broken &= np.abs(change).max(1) <= case.eps + 1e-6

    def median(order: int) -> float:
        return float(np.median(np.where(broken, np.linalg.norm(change, order, axis=1), np.inf)))

    return {
        "cold_s": warm_up_seconds + seconds[0],
        "warm_s": min(seconds),
        "broken": int(broken.sum()),
        "median_l2": median(2) if math.isinf(case.eps) else math.nan,
        "median_l1": median(1) if case.attack == "ead" else math.nan,
        "evaluations": evaluations,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
