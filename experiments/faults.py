"""Stops each command at seeded points, resumes it, and compares it with an unbroken run."""

import itertools
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import tyro

_COMMANDS = {
    "train": "--arch small-cnn --epochs 16",
    "evaluate": "--model {train} --attacks auto hsja --norm linf --eps 0.03 --limit 128 "
    "--queries 6000",
    "buzz": "--preset quick --defenses vanilla buzz-2 --attacks pgd rays "
    "--threat-models pure mixed boundary",
    "detection": "--preset quick --detectors frd-base-pha lid --attacks fgsm --threat-models "
    "white-box sm-nt --analyses none",
}
# The signal, and whether to wait for a save to be under way.
_STOPS = [
    *itertools.product((signal.SIGKILL, signal.SIGINT), (False, True)),
    (signal.SIGKILL, False),
]


def _start(command: list[str], out: Path) -> subprocess.Popen:
    with out.with_suffix(".log").open("a") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "jaxdef", *command, "--data", "sample", "--out", str(out)],
            stdout=log,
            stderr=log,
            # A shell's background jobs inherit an ignored Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )


def _is_saving(out: Path) -> bool:
    try:
        return any(out.glob("stages/.saving-*")) or any(out.glob("stages/.unf*/*/*/.saving-*"))
    except OSError:  # A folder went away meanwhile.
        return False


def _last_save(out: Path) -> float:
    saves = *out.glob("stages/[a-z]*/jaxdef.json"), *out.glob("stages/.unfinished/*/*/state.npz")
    return max((path.stat().st_mtime for path in saves), default=0)


def _stop(command: list[str], out: Path, delay: float, signum: int, in_save: bool) -> float | None:
    """Return the seconds lost, or None if the command finished first."""
    process, started = _start(command, out), time.time()
    time.sleep(delay)
    while in_save and process.poll() is None and not _is_saving(out):
        time.sleep(0.0002)
    process.send_signal(signum)
    stopped = time.time()
    process.wait()
    if (out / "run.json").exists():
        return None
    return max(0, stopped - max(started, _last_save(out)))


def _same_figures(first: Path, second: Path) -> bool:
    return (first / "results.csv").read_bytes() == (second / "results.csv").read_bytes()


def main(out: Path, seed: int = 0, commands: tuple[str, ...] = tuple(_COMMANDS)) -> None:
    """Print a line for each stop, and fail if any figure differs. `out` must be new."""
    out.mkdir(parents=True)
    generator, differing = random.Random(seed), []
    for name in commands:
        command = [name, *(x.format(train=out / "train-whole") for x in _COMMANDS[name].split())]
        whole, broken, started = out / f"{name}-whole", out / f"{name}-broken", time.time()
        if _start(command, whole).wait():
            sys.exit(f"{name} failed; see {whole.with_suffix('.log')}")
        seconds, matches = time.time() - started, []
        for signum, in_save in generator.sample(_STOPS, len(_STOPS)):
            delay = 3 + generator.uniform(0, 0.1 if in_save else 0.22) * seconds
            while (lost := _stop(command, broken, delay, signum, in_save)) is None:
                # Stopping a finished run shows nothing, so check this one and begin another.
                matches.append(_same_figures(whole, broken))
                shutil.rmtree(broken)
                delay *= 0.8
            moment = " in a save" if in_save else ""
            print(f"{name}: {signum.name}{moment}, {lost:.1f} s lost", flush=True)
        _start(command, broken).wait()
        same = all([*matches, _same_figures(whole, broken)])
        if not same:
            differing.append(name)
        verdict = "the same" if same else "other"
        print(f"{name}: {verdict} figures ({seconds:.0f} s unbroken)", flush=True)
    sys.exit(bool(differing))


if __name__ == "__main__":
    tyro.cli(main)
