"""`auto` beside Sparse-RS and σ-zero, in L0 or for a patch: the rows left correct, and the seconds.

    python experiments/attacks/sparse_peers.py MODEL DATA --norm l0 --eps 3 --limit 150

MODEL is `file.py:function`, which returns a PyTorch module. DATA is an .npz file with `x_test` and
`y_test`. PYTHONPATH must hold fra31/sparse-rs, sigma0-advx/sigma-zero and the package adv-lib.
Pin the process to one core.
"""

import importlib
import runpy
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

import jaxdef


def sparse_rs(model: Module, images: Tensor, labels: Tensor, options: Namespace) -> Tensor:
    class Attack(importlib.import_module("rs_attacks").RSAttack):
        def random_int(self, low: int, high: int, shape: list[int]) -> Tensor:
            """The authors draw a patch's channel from three, which fails on grey images."""
            return super().random_int(low, min(high, images.shape[1]), shape)

    # The settings of the authors' README.
    norm, eps, share = "L0", options.eps, 0.3
    if options.norm == "patch":
        norm, eps, share = "patches", options.eps**2, 0.4
    attack = Attack(model, norm, options.queries, eps, share, verbose=False)
    return attack.perturb(images, labels)[1]


def sigma_zero(model: Module, images: Tensor, labels: Tensor, options: Namespace) -> Tensor:
    """It counts values. An example with more of them still counts if they lie in few pixels."""
    attack = importlib.import_module("sigma_zero_attack").sigma_zero
    found = attack(model, images, labels, steps=1000, epsilon_budget=options.eps)
    fits = (found != images).any(1).flatten(1).sum(1) <= options.eps
    return torch.where(fits.view(-1, 1, 1, 1), found, images)


def auto(model: Module, images: Tensor, labels: Tensor, options: Namespace) -> Tensor:
    threat = (jaxdef.L0 if options.norm == "l0" else jaxdef.Patch)(options.eps)
    pixels = images.permute(0, 2, 3, 1).numpy()
    outcome = jaxdef.run(jaxdef.attacks.Auto(), model, pixels, labels.numpy(), threat)
    return torch.tensor(outcome.x_adv).permute(0, 3, 1, 2)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--norm", choices=["l0", "patch"], required=True)
    parser.add_argument("--eps", type=int, required=True)
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--queries", type=int, default=10_000, help="for Sparse-RS")
    options = parser.parse_args()
    torch.set_num_threads(1)
    file, _, name = options.model.rpartition(":")
    model = runpy.run_path(file)[name]().eval().requires_grad_(False)
    with np.load(options.data) as data:
        pixels, labels = data["x_test"][: options.limit], data["y_test"][: options.limit]
    images = torch.tensor(pixels.reshape(*pixels.shape[:3], -1)).permute(0, 3, 1, 2) / 255
    images, labels = images.contiguous(), torch.tensor(labels).long()
    rows = (model(images).argmax(1) == labels).nonzero()[:, 0]
    for attack in [auto, sparse_rs, sigma_zero] if options.norm == "l0" else [auto, sparse_rs]:
        start = time.perf_counter()
        found = attack(model, images[rows], labels[rows], options)
        seconds = time.perf_counter() - start
        left = rows[model(found).argmax(1) == labels[rows]].tolist()
        print(f"{attack.__name__}: {len(left)} of {len(rows)} left, {seconds:.0f} s: {left}")


if __name__ == "__main__":
    main()
