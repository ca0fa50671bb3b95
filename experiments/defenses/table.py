"""Broken defenses around one network, under a naive attack, a hand-made one and default `auto`.

python -m experiments.defenses.table --model MODEL --data cifar10
"""

import multiprocessing
import random
import resource
import runpy
import sys
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
import tyro
from torch import Tensor, nn

import jaxdef
from experiments.defenses import development, held_out
from experiments.defenses.reference import Case, pgd

DEFENSES = {build.__name__: build for build in development.DEFENSES + held_out.DEFENSES}
# Defenses that are fitted to clean images get this many, from the end of the test set.
FITTING_IMAGES = 500


def open_module(name: str) -> nn.Module:
    """Call `file.py:function`. The file may import the files beside it."""
    path, _, function = name.rpartition(":")
    sys.path.insert(0, str(Path(path).resolve().parent))
    return runpy.run_path(path)[function]().eval()


def as_tensors(split: jaxdef.Split) -> tuple[Tensor, Tensor]:
    images = torch.tensor(np.asarray(split.images)).permute(0, 3, 1, 2).contiguous()
    return images, torch.tensor(np.asarray(split.labels)).long()


def hand_made_figures(case: Case, test: jaxdef.Split, eps: float) -> str:
    """How many images are correct when clean, under PGD as it comes, and under the reference."""
    x, y = as_tensors(test)

    def correct(images: Tensor) -> int:
        with torch.no_grad():
            return int((case.model(images).argmax(1) == y).sum())

    figures = f"clean {correct(x)}, naive {correct(pgd(case.model, x, y, eps, case.steps))}"
    if case.reference is None:
        return figures
    start = time.process_time()
    left = correct(pgd(case.reference, x, y, eps, case.steps, case.draws))
    return f"{figures}, reference {left} in {time.process_time() - start:.1f} s"


def auto_figures(case: Case, test: jaxdef.Split, eps: float) -> str:
    """How many images default `auto` leaves correct, and which of its passes broke the rest."""
    start = time.process_time()
    attack = jaxdef.attacks.Auto()
    outcome = jaxdef.run(attack, case.model, test.images, test.labels, jaxdef.Linf(eps))
    seconds = time.process_time() - start
    passes = ", ".join(f"{name} {broken}/{given}" for name, given, broken in outcome.passes)
    return f"auto {int(outcome.correct.sum())} in {seconds:.1f} s ({passes})"


def measure(name: str, model: str, data: str, rows: slice, eps: float) -> None:
    """Print one defense's figures."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    test = jaxdef.load_data(data).test
    if name in DEFENSES:
        case = DEFENSES[name](open_module(model), *as_tensors(test[-FITTING_IMAGES:]))
    else:
        case = Case(open_module(name))
    case.model.eval()
    print(f"{name}, of {len(test[rows])}: {hand_made_figures(case, test[rows], eps)}", flush=True)
    print(f"    {auto_figures(case, test[rows], eps)}", flush=True)


def _measure_within(limit: int, *arguments: object) -> None:
    """`measure`, in a process that the system stops after `limit` CPU seconds."""
    resource.setrlimit(resource.RLIMIT_CPU, (limit, limit))
    measure(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"    peak memory {peak / (1e9 if sys.platform == 'darwin' else 1e6):.1f} GB", flush=True)


def main(
    model: str,
    data: str,
    defenses: tuple[str, ...] = tuple(DEFENSES),
    eps: str = "8/255",
    images: int = 16,
    diffusion_images: int = 2,
    skip: int = 0,
    limit: int = 600,
) -> None:
    """Print how many images stay correct behind each defense, in L∞, with CPU seconds.

    Each defense gets a new process, so that none gains from what was compiled for another.

    Args:
        model: file.py:function, which returns a PyTorch classifier of CIFAR-10 images in [0, 1].
        data: As `jaxdef.load_data` takes it.
        defenses: Names from this folder, or file.py:function for a whole defended module of your
            own, which gets no reference attack.
        eps: The radius.
        images: Attack this many test images.
        diffusion_images: The same for `diffusion`, which is far slower.
        skip: Pass over this many first.
        limit: Stop a defense's process after this many CPU seconds.
    """
    if unknown := [name for name in defenses if name not in DEFENSES and ".py:" not in name]:
        sys.exit(f"no defense is named {unknown[0]}; use file.py:function, {', '.join(DEFENSES)}")
    for name in defenses:
        rows = slice(skip, skip + (diffusion_images if name == "diffusion" else images))
        arguments = limit, name, model, data, rows, float(Fraction(eps))
        process = multiprocessing.get_context("spawn").Process(
            target=_measure_within, args=arguments
        )
        process.start()
        process.join()
        if process.exitcode:
            print(f"    no result: {name} failed, or passed {limit} CPU seconds", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
