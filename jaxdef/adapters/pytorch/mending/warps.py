"""Estimates how images were flipped, turned, shifted or scaled outside PyTorch.

The identity's derivative would then send each pixel's gradient to the wrong place. An affine warp
is fitted to each pair of images, by Gauss-Newton steps from coarse to fine (Lucas-Kanade).
"""

import torch
from torch import Tensor
from torch.nn import functional as F

# The sides at which images are compared, and the number of steps at each.
_SIDES, _STEPS = (8, 16, 32), 4
# A corner's colour is a fill if at least this many pixels have it.
_LEAST_FILL = 8
# The warps to start from: none, the two flips, a transposition and the three quarter turns.
_STARTS = (
    *((1, 0, 0, 1), (-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, 1, 0)),
    *((0, -1, 1, 0), (-1, 0, 0, -1), (0, 1, -1, 0)),
)


def warped(images: Tensor, warps: Tensor) -> tuple[Tensor, Tensor]:
    """NCHW images under (images, 2, 3) warps, and which pixels come from inside them."""
    grid = F.affine_grid(warps, [*images.shape], align_corners=False)
    inside = (grid.abs() <= 1).all(-1)[:, None]
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False), inside


def without_fill(images: Tensor) -> Tensor:
    """The images with their mean in place of any flat colour that fills a corner, and its edge."""
    corners = images[:, :, [0, 0, -1, -1], [0, -1, 0, -1]]
    matches = (images[..., None] == corners[:, :, None, None]).all(1, keepdim=True)
    is_fill = (matches & (matches.sum((2, 3), keepdim=True) >= _LEAST_FILL)).any(-1)
    kept = 1 - F.max_pool2d(is_fill.float(), 3, 1, 1)
    mean = (images * kept).sum((2, 3), keepdim=True) / kept.sum((2, 3), keepdim=True).clamp_min(1)
    return kept * images + (1 - kept) * mean


def _standardised(images: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
    """Images with mean 0 and length 1 over the pixels inside, and the lengths that they had."""
    axes = 2, 3
    mean = (images * inside).sum(axes, keepdim=True) / inside.sum(axes, keepdim=True).clamp_min(1)
    centred = (images - mean) * inside
    length = centred.square().sum((1, 2, 3), keepdim=True).sqrt() + 1e-12
    return centred / length, length


def _misfits(sources: Tensor, targets: Tensor, warps: Tensor) -> Tensor:
    """One less the correlation, with a penalty for a warp that leaves little to compare."""
    moved, inside = warped(sources, warps)
    products = _standardised(moved, inside)[0] * _standardised(targets, inside)[0]
    return 1 - products.sum((1, 2, 3)) + (0.5 - inside.float().mean((1, 2, 3))).clamp_min(0) * 4


def _refined(sources: Tensor, targets: Tensor, warps: Tensor) -> Tensor:
    side, channels = sources.shape[-1], sources.shape[1]
    down, across = torch.gradient(sources, spacing=2 / side, dim=(2, 3))
    stacked = torch.cat([sources, across, down], 1)
    axis = (2 * torch.arange(side, device=sources.device) + 1) / side - 1
    places = torch.stack(torch.broadcast_tensors(axis, axis[:, None], torch.ones_like(axis)), -1)
    for _ in range(_STEPS):
        moved, inside = warped(stacked, warps)
        values, length = _standardised(moved[:, :channels], inside)
        errors = (_standardised(targets, inside)[0] - values).flatten(1)
        slopes = torch.stack((moved[:, channels:] * inside / length).chunk(2, 1), -1)
        jacobian = (slopes[..., None] * places[:, :, None]).reshape(len(warps), -1, 6)
        gram = jacobian.mT @ jacobian + 1e-2 * torch.eye(6, device=sources.device)
        change = torch.linalg.solve_ex(gram, jacobian.mT @ errors[..., None]).result
        warps = warps + change.nan_to_num().clamp(-0.3, 0.3).reshape(-1, 2, 3)
    return warps


def fit_warps(sources: Tensor, targets: Tensor) -> Tensor:
    """For each source image, the warp that makes it most like its target."""
    count = len(sources)
    linear = torch.tensor(_STARTS, dtype=sources.dtype, device=sources.device).view(-1, 2, 2)
    warps = F.pad(linear, (0, 1)).repeat(count, 1, 1)
    for side in _SIDES:
        tries = len(warps) // count
        small = [
            F.adaptive_avg_pool2d(x, side).repeat_interleave(tries, 0) for x in (sources, targets)
        ]
        warps = _refined(small[0], small[1], warps)
        # Only the best two starts go on from the coarsest side, and the best one from the next.
        misfits = _misfits(small[0], small[1], warps).view(count, tries)
        best = misfits.topk(2 if tries > 2 else 1, largest=False).indices
        warps = warps[(best + tries * torch.arange(count, device=best.device)[:, None]).flatten()]
    return warps
