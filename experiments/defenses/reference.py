"""The hand-made attacks that `auto` is compared with: PGD, on gradients chosen for each defense."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Scores = Callable[[Tensor], Tensor]


class Case(NamedTuple):
    """A defended model, and what an expert who had read its code would differentiate."""

    model: nn.Module
    reference: Scores | None = None
    steps: int = 30
    draws: int = 1
    """The reference averages each gradient over this many calls (EOT)."""


def through_identity(network: Scores, transform: Scores) -> Scores:
    """BPDA: the network's scores for the transformed image, with the transform as the identity."""
    return lambda x: network(x + (transform(x.detach()) - x).detach())


def pgd(scores: Scores, x: Tensor, y: Tensor, eps: float, steps: int, draws: int = 1) -> Tensor:
    """L∞ PGD on the margin, with steps of eps/4. It stops if `scores` gives no gradient."""
    point = x
    for _ in range(steps):
        point, gradient = point.detach().requires_grad_(), torch.zeros_like(x)
        for _ in range(draws):
            z = scores(point)
            own = F.one_hot(y, z.shape[1]).bool()
            margin = z.masked_fill(own, -torch.inf).amax(1) - z[own]
            if not margin.requires_grad:
                return point.detach()
            (found,) = torch.autograd.grad(margin.sum(), point, allow_unused=True)
            if found is None:
                return point.detach()
            gradient += found.nan_to_num()
        point = (point.detach() + eps / 4 * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return point.detach()
