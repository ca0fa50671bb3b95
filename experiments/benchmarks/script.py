"""The script that a PyTorch user would write: LIBRARY MODEL DATA ATTACK EPS STEPS BATCH OUT."""

import sys
from typing import Any

import numpy as np
import torch

from experiments.benchmarks.models import as_tensor, device, logits_of, open_module


def torchattacks_suite(module: torch.nn.Module, eps: float, batch: torch.Tensor) -> Any:
    """torchattacks' AutoAttack. It targets every wrong class, so it is told of ten at most."""
    from torchattacks import AutoAttack

    return AutoAttack(module, eps=eps, n_classes=min(module(batch[:1]).shape[1], 10), seed=0)


def main(
    library: str, model: str, data: str, attack: str, eps: str, steps: str, batch: str, out: str
) -> None:
    torch.manual_seed(0)
    module, arrays, radius, size = open_module(model), np.load(data), float(eps), int(batch)
    x, y = as_tensor(arrays["x_test"]), torch.tensor(arrays["y_test"], device=device()).long()
    if library == "autoattack":
        from autoattack import AutoAttack

        suite = AutoAttack(module, eps=radius, seed=0, verbose=False, device=device())
        found = suite.run_standard_evaluation(x, y, size)
    else:
        from torchattacks import PGD

        if attack == "auto":
            run = torchattacks_suite(module, radius, x)
        else:
            run = PGD(module, radius, radius / 4, int(steps))
        found = torch.cat([*map(run, x.split(size), y.split(size))])
    examples = found.detach().permute(0, 2, 3, 1).cpu().numpy()
    print("accuracy", np.mean(logits_of(module, examples).argmax(1) == arrays["y_test"]))
    np.savez(out, x_adv=examples)


if __name__ == "__main__":
    main(*sys.argv[1:])
