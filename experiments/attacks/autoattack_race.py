"""Times a whole `jaxdef evaluate` command, and compares it with a saved run of the peer.

    taskset -c 0 python experiments/attacks/autoattack_race.py PEER.json MODEL DATA --eps 0.3

PEER.json is the file that `autoattack_peer.py --out` wrote for the same model, images and threat.
The first run has an empty cache. Like the peer's, each time is the CPU time of the whole process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


def evaluate(options: argparse.Namespace, cache: Path, out: Path) -> tuple[set[int], float]:
    """The rows that jaxdef leaves correct, and its CPU seconds."""
    names = "model", "data", "eps", "norm", "limit", "attacks"
    flags = [f"--{name}={getattr(options, name)}" for name in names]
    command = sys.executable, "-m", "jaxdef", "evaluate", *flags, f"--out={out}"
    before = os.times()
    subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": str(cache)}, check=True)
    after = os.times()
    seconds = sum(after[2:4]) - sum(before[2:4])  # The children's user and system times.
    with np.load(out / "adversarial" / f"{options.attacks}.npz") as found:
        return set(np.flatnonzero(found["prediction"] == found["label"]).tolist()), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--eps", required=True)
    parser.add_argument("--norm", choices=["linf", "l2", "l1"], default="linf")
    parser.add_argument("--limit", type=int, default=1000)
    parser.add_argument("--attacks", choices=["autoattack", "auto"], default="autoattack")
    parser.add_argument("--cached", action="store_true", help="run again, with compiled programs")
    options = parser.parse_args()
    peer = json.loads(options.peer.read_text())
    theirs = set(peer["correct"])
    with tempfile.TemporaryDirectory() as folder:
        for run in ("cold", "cached")[: 1 + options.cached]:
            ours, seconds = evaluate(options, Path(folder, "cache"), Path(folder, run))
            print(
                f"{run}: jaxdef leaves {len(ours)} correct in {seconds:.1f} s, and the peer "
                f"{len(theirs)} in {peer['seconds']} s (ratio {seconds / peer['seconds']:.2f}). "
                f"Only jaxdef broke {len(theirs - ours)}, and only the peer {len(ours - theirs)}.",
                flush=True,
            )


if __name__ == "__main__":
    main()
