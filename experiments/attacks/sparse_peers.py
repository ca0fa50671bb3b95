"""`auto` beside Sparse-RS and σ-zero, in L0 or for a patch: the rows left correct, and the seconds.

    python experiments/attacks/sparse_peers.py MODEL DATA --norm l0 --eps 3 --limit 150

MODEL is `timm:NAME`, or `file.py:function` for a function that returns a PyTorch module. DATA is an
.npz file with `x_test` and `y_test`. `--attacks` runs only some of the three. For the peers,
PYTHONPATH must hold fra31/sparse-rs, sigma0-advx/sigma-zero and the package adv-lib. Pin the
process to one core. `auto`'s time includes importing JAX, and compiling if XDG_CACHE_HOME is empty.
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


class Normalised(Module):
    """A pretrained network of timm's, over pixels in [0, 1]."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.network = importlib.import_module("timm").create_model(name, pretrained=True)
        self.mean, self.std = (
            torch.tensor(self.network.pretrained_cfg[x]).view(-1, 1, 1) for x in ("mean", "std")
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.network((images - self.mean) / self.std)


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
    return attack(model, images, labels, steps=1000, epsilon_budget=options.eps)


def auto(model: Module, images: Tensor, labels: Tensor, options: Namespace) -> Tensor:
    threat = (jaxdef.L0 if options.norm == "l0" else jaxdef.Patch)(options.eps)
    pixels = images.permute(0, 2, 3, 1).numpy()
    outcome = jaxdef.run(jaxdef.attacks.Auto(), model, pixels, labels.numpy(), threat)
    return torch.tensor(outcome.x_adv).permute(0, 3, 1, 2)


ATTACKS = {"auto": auto, "sparse-rs": sparse_rs, "sigma-zero": sigma_zero}


def size_of(change: Tensor, norm: str) -> int:
    """The pixels that one image's change touches, or the side of the square that holds them."""
    places = change.any(0).nonzero()
    if norm == "l0" or not len(places):
        return len(places)
    return int((places.amax(0) - places.amin(0)).max()) + 1


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--norm", choices=["l0", "patch"], required=True)
    parser.add_argument("--eps", type=int, required=True)
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--queries", type=int, default=10_000, help="for Sparse-RS")
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=list(ATTACKS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    source, _, name = options.model.rpartition(":")
    model = Normalised(name) if source == "timm" else runpy.run_path(source)[name]()
    model = model.eval().requires_grad_(False)
    with np.load(options.data) as data:
        pixels, labels = data["x_test"][: options.limit], data["y_test"][: options.limit]
    images = torch.tensor(pixels.reshape(*pixels.shape[:3], -1)).permute(0, 3, 1, 2) / 255
    images, labels = images.contiguous(), torch.tensor(labels).long()
    rows = (model(images).argmax(1) == labels).nonzero()[:, 0]
    images, labels = images[rows], labels[rows]
    for name in options.attacks:
        if name == "sigma-zero" and options.norm == "patch":  # It has no form for patches.
            continue
        start = time.perf_counter()
        found = ATTACKS[name](model, images, labels, options)
        seconds = time.perf_counter() - start
        sizes = torch.tensor([size_of(x, options.norm) for x in found != images])
        left = rows[(model(found).argmax(1) == labels) | (sizes > options.eps)].tolist()
        print(f"{name}: {len(left)} of {len(rows)} left, {seconds:.1f} s: {left}", flush=True)


if __name__ == "__main__":
    main()
