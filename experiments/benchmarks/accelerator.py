"""`make benchmark`: checks and timings on one device, in a fixed time and with no download."""

import dataclasses
import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tyro

from experiments.benchmarks import measure, paths
from experiments.benchmarks.budget import Budget, JobError, OutOfTimeError
from experiments.benchmarks.card import SETTLING_SECONDS, Meter, keep_one_card
from experiments.benchmarks.cases import Case, Entry
from experiments.benchmarks.contestants import can_run, usual_contestants
from experiments.benchmarks.models import ARCHITECTURES, FLAX_ONLY, device
from experiments.benchmarks.stage import DATA, FLAX_COPY, read_data, stage

_COLUMNS = "Case", "Library", "Images", "Cold s", "Warm s", "Images/s", "Evaluations", "Broken"
# The most that one job may take, as shares of the whole time.
_SETUP, _CHECK, _ROW, _PATH = 0.2, 0.12, 0.17, 0.06
# A smaller gain is within the noise.
_LEAST_GAIN = 1.05
_PEER_BATCH, _MOST_IDLE_USE = 512, 0.05


class Setup(NamedTuple):
    platform: str
    title: str
    model: str
    images: int
    without_peers: str
    """Why there are none, if PyTorch cannot take part."""


def _why_no_torch(platform: str) -> str:
    if not importlib.util.find_spec("torch"):
        return "PyTorch is not installed"
    try:
        theirs = {"cuda": "gpu"}.get(device(), "cpu")
    except (ImportError, OSError) as error:
        return f"PyTorch cannot be imported ({error})"
    return "" if theirs == platform else "PyTorch cannot use JAX's device"


def _set_up(model: str, count: int, folder: Path) -> Setup:
    """Write the sample as it would be for CIFAR-10, 32×32×3, and the model's copy in Flax."""
    import jax

    import jaxdef
    from experiments.benchmarks.flax_networks import flax_logits, write_seeded_resnet18

    test, platform = jaxdef.load_data("sample").test[:count], jax.default_backend()
    images = np.pad(test.images, ((0, 0), (2, 2), (2, 2), (0, 0))).repeat(3, -1)
    if not (cause := _why_no_torch(platform)):
        np.savez(sample := folder / "sample.npz", x_test=images, y_test=test.labels)
        stage(model, str(sample), Case("pgd", count), True, model in ARCHITECTURES, folder)
    elif model == "resnet18":
        write_seeded_resnet18(folder / FLAX_COPY, images[:32])
        labels = flax_logits(folder / FLAX_COPY, images).argmax(1)
        np.savez(folder / DATA, x_test=images, y_test=labels)
    else:
        raise ValueError(f"{cause}, so the model can only be resnet18")
    title = f"{jax.device_count()} × {jax.devices()[0].device_kind}, JAX {jax.__version__}, {model}"
    return Setup(platform, title, FLAX_ONLY if cause else model, len(images), cause)


def _entries(setup: Setup) -> tuple[list[Entry], list[Entry]]:
    """Each case's first two libraries, and then the others, which run if there is time."""
    pgd = Case("pgd", setup.images, 8 / 255, steps=10, stop_early=False)
    few, ranked = max(setup.images // 8, 1), []
    hsja = Case("hsja", few, steps=2, queries=300)
    rays = Case("rays", few, 8 / 255, queries=1000)
    # At a small radius some images survive, and those are what both suites spend their time on.
    auto = Case("auto", few, 0.25 / 255)
    for case in (pgd, auto, hsja, rays, dataclasses.replace(pgd, precision="bfloat16")):
        names = ["jaxdef-flax"]
        if not setup.without_peers:
            peers = [x for x in usual_contestants(setup.model, case) if "jaxdef" not in x]
            ours = [x for x in ("jaxdef-flax", "jaxdef") if can_run(x, setup.model, case)]
            # `torch.compile` alone could take a sixth of the time.
            names = [ours[0], *(x for x in peers if "-compiled" not in x), *ours[1:]]
        for rank, name in enumerate(names):
            batch = None if name.startswith("jaxdef") else min(_PEER_BATCH, case.images)
            is_early = rank == 0 or (rank == 1 and batch)
            ranked.append((0 if is_early else rank, Entry(name, setup.model, case, batch)))
    ranked.sort(key=lambda pair: pair[0])
    return [x for rank, x in ranked if not rank], [x for rank, x in ranked if rank]


def _case_name(case: Case) -> str:
    name = f"pgd-{case.steps}" if case.attack == "pgd" else case.attack
    return f"{name}-{case.precision}" if case.precision else name


def _time(entry: Entry, source: Path, seconds: float) -> dict[str, float]:
    """Repeat the warm call for these `seconds`, and say when that was."""
    (folder := Path(tempfile.mkdtemp(dir=source))).joinpath(FLAX_COPY).symlink_to(
        source / FLAX_COPY
    )
    images, labels = (x[: entry.case.images] for x in read_data(source))
    np.savez(folder / DATA, x_test=images, y_test=labels)
    measure.start(entry, folder)
    start = time.time()
    measure.repeat()
    while time.time() - start < seconds:
        measure.repeat()
    return {"start": start, "end": time.time()} | measure.figures()


def _row(entry: Entry, figures: dict[str, float], busy: float | None) -> list[str]:
    cold, warm, images = figures["cold_s"], figures["warm_s"], entry.case.images
    numbers = [np.format_float_positional(x, 3, fractional=False, trim="-") for x in (cold, warm)]
    rate = f"{images / warm:,.1f}"
    counts = [f"{figures[name]:,}" for name in ("evaluations", "broken")]
    share = "–" if busy is None else f"{busy:.0%}"
    return [_case_name(entry.case), entry.contestant, str(images), *numbers, rate, *counts, share]


@dataclasses.dataclass
class Report:
    title: str = "The setup did not finish"
    rows: list[list[str]] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    failed: bool = False

    def attempt(self, name: str, job: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The job's result, or else None and a note."""
        print(f"{name} ...", file=sys.stderr, flush=True)
        try:
            return job(*arguments, **options)
        except OutOfTimeError as error:
            self.notes.append(f"Skipped {name}: {error}.")
        except (JobError, AssertionError) as error:
            self.notes.append(f"FAILED {name}: {' '.join(str(error).split())}")
            self.failed = True
        return None

    def text(self) -> str:
        header = [*_COLUMNS, "Device busy"]
        rows = header, ["---"] * len(header), *sorted(self.rows)
        table = [f"| {' | '.join(row)} |" for row in rows]
        return "\n".join([f"# {self.title}", "", *table, "", *(f"- {x}" for x in self.notes), ""])


def _check(report: Report, budget: Budget) -> None:
    from experiments.benchmarks import checks

    def alone(check: Callable[[], None]) -> bool:
        budget.run(_CHECK, check)
        return True

    def against_cpu() -> bool:
        checks.compare_verdicts(*(budget.run(_CHECK, checks.verdicts, x) for x in (False, True)))
        return True

    for name, *job in (
        ("closed forms", alone, checks.closed_forms),
        ("jaxdef.testing", alone, checks.contracts),
        ("verdicts against the CPU's", against_cpu),
    ):
        if report.attempt(f"the check of {name}", *job):
            report.notes.append(f"Passed the check of {name}.")


def _meter(card: str | None, setup: Setup, use_before: float | None, report: Report) -> Meter:
    if card and setup.platform != "gpu":
        report.notes.append("This machine has a GPU that JAX does not use; see docs/install.md.")
    elif use_before and use_before > _MOST_IDLE_USE:
        report.notes.append("Another program was using the card, so these times may be too long.")
    else:
        return Meter(card)
    return Meter(None)


def _benchmark(report: Report, budget: Budget, model: str, images: int, folder: Path) -> None:
    use_before = Meter(card := keep_one_card()).read()
    if not (setup := report.attempt("setup", budget.run, _SETUP, _set_up, model, images, folder)):
        report.failed = True
        return
    report.title, meter = setup.title, _meter(card, setup, use_before, report)
    _check(report, budget)
    early, late = _entries(setup)
    if all(x.contestant.startswith("jaxdef") for x in early):
        report.notes.append(f"Skipped the peers: {setup.without_peers or 'none is installed'}.")
    seconds = SETTLING_SECONDS + 3 if setup.platform != "cpu" else 0

    def time_all(entries: list[Entry]) -> None:
        for entry in entries:
            name, job = f"{entry.contestant} on {_case_name(entry.case)}", (entry, folder, seconds)
            if found := report.attempt(name, budget.run, _ROW, _time, *job, meanwhile=meter.read):
                report.rows.append(_row(entry, found, meter.busy(found["start"], found["end"])))

    time_all(early)
    _judge_paths(report, budget, setup, folder)
    time_all(late)


def _judge_paths(report: Report, budget: Budget, setup: Setup, folder: Path) -> None:
    """Note for each of the accelerator's special paths whether it pays."""
    for name in paths.applicable(setup.platform, has_pytorch=not setup.without_peers):
        if gain := report.attempt(
            f"the trial of {name}", budget.run, _PATH, paths.gain, name, folder
        ):
            verdict = "pays" if gain >= _LEAST_GAIN else "does not pay"
            report.notes.append(f"The path of {name} {verdict}: {gain:.2f}× the speed without it.")


def main(
    images: int = 1024,
    model: str = "resnet18",
    seconds: float = 900,
    out: Path = Path("runs/benchmark.md"),
) -> None:
    """Check jaxdef on this device, and time it beside each library that is installed.

    Args:
        images: For PGD; the other attacks get an eighth as many. Use 8 on a CPU.
        model: One for 32×32 images, named as for the main benchmark. Others need PyTorch.
        seconds: For everything. What does not fit is skipped, and listed.
        out: Where the table is written.
    """
    if images < 1 or seconds <= 0:
        sys.exit("--images and --seconds must be positive")
    out.parent.mkdir(parents=True, exist_ok=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX shares a GPU with PyTorch.
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        _benchmark(report, Budget(seconds), model, images, Path(folder))
    print(report.text(), end="")
    out.write_text(report.text(), encoding="utf-8")
    sys.exit(report.failed)


if __name__ == "__main__":
    tyro.cli(main)
