"""Links an array that comes back into PyTorch with the one that left, as through Pillow's JPEG.

Outside PyTorch a batch may be split or joined, transposed, rescaled or resized, or have its
channels reordered. So both arrays are cut into planes, one for each image and channel. Each plane
that returns is matched with one that left, and its derivative is the slope of a line between them.

A look-up in a codebook loses the link with the image in a like way, and is mended here too.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from jaxdef.adapters.pytorch.mending.derivatives import as_leaf, gradients_of
from jaxdef.adapters.pytorch.mending.tape import Gradients, Operand, Region, Step, upstream
from jaxdef.adapters.pytorch.mending.warps import fit_warps, warped, without_fill

# Below this mean correlation, an array is taken not to come from those that left.
_RELATED = 0.3
# Above this one, the pixels are taken to have stayed in their places.
_IN_PLACE = 0.95
# How many planes on either side of the expected one may match instead, as when RGB becomes BGR.
_REACH = 2


def _planes(array: Tensor) -> Tensor:
    """The array as (planes, height, width). A short last axis is taken to be the channels."""
    if array.ndim >= 3 and array.shape[-1] <= 4 < array.shape[-3]:
        array = array.movedim(-1, -3)
    array = torch.atleast_2d(array)
    return array.reshape(-1, *array.shape[-2:]).float()


def _rows(arrays: list[Tensor], size: torch.Size) -> Tensor:
    """The planes of all the arrays, each resized to `size` and flattened."""
    parts = []
    for planes in map(_planes, arrays):
        if planes.shape[1:] != size:
            planes = F.interpolate(planes[None], size, mode="bilinear", antialias=True)[0]
        parts.append(planes.flatten(1))
    return torch.cat(parts)


def _centred(rows: Tensor) -> Tensor:
    return rows - rows.mean(-1, keepdim=True)


class _Link(NamedTuple):
    """How each returned plane is made from those that were sent."""

    sources: Tensor
    slopes: Tensor
    correlation: float
    """The mean over the planes, which says how well this explains them."""
    warps: Tensor | None = None
    """One for each image, if the pixels were moved."""

    def apply(self, sent: Tensor, size: torch.Size) -> Tensor:
        rows = sent[self.sources]
        if self.warps is not None:
            moved, inside = warped(rows.view(len(self.warps), -1, *size), self.warps)
            rows = (moved * inside).view_as(rows)
        return rows * self.slopes[:, None]


def _match(sent: Tensor, returned: Tensor, first: int) -> _Link:
    """Match rows, which are expected in the order in which they were sent, starting at `first`."""
    sent, returned = _centred(sent), _centred(returned)
    order = torch.arange(len(returned), device=sent.device)
    offsets = sorted(range(-_REACH, _REACH + 1), key=abs)
    candidates = torch.stack([(first + order + offset) % len(sent) for offset in offsets])
    correlations = torch.stack([F.cosine_similarity(sent[x], returned) for x in candidates])
    # A neighbour must fit clearly better, since an image's channels resemble one another.
    misfits = 1.001 - correlations.abs()
    misfits[1:] *= 2
    best = misfits.argmin(0)
    chosen = candidates[best, order]
    slopes = (sent[chosen] * returned).sum(1) / sent[chosen].square().sum(1)
    # A flat plane shows no slope, so it takes that of the others.
    is_flat = ~slopes.isfinite() | (slopes == 0)
    if is_flat.all():
        return _Link(chosen, torch.zeros_like(slopes), 0.0)
    slopes = torch.where(is_flat, slopes[~is_flat].median(), slopes)
    return _Link(chosen, slopes, float(correlations[best, order][~is_flat].abs().mean()))


def _link(sent: Tensor, returned: Tensor, first: int, channels: int) -> _Link:
    """The match with every pixel in its place, unless a warp explains the planes much better."""
    in_place = _match(sent, returned.flatten(1), first)
    if in_place.correlation > _IN_PLACE or min(returned.shape[1:]) < 16 or len(returned) % channels:
        return in_place
    sources = (first + torch.arange(len(returned), device=sent.device)) % len(sent)
    targets = returned.reshape(-1, channels, *returned.shape[1:])
    images = sent[sources].view_as(targets)
    # A flat background is no fill if the image had it before.
    had_fill = (without_fill(images) != images).float().mean((1, 2, 3), keepdim=True) > 0.2
    targets = torch.where(had_fill, targets, without_fill(targets))
    warps = fit_warps(images, targets)
    moved, inside = warped(images, warps)

    def rows_inside(planes: Tensor) -> Tensor:
        mean = (planes * inside).mean((2, 3), keepdim=True) / inside.float().mean((2, 3), True)
        return ((planes - mean.nan_to_num()) * inside).reshape(len(returned), -1)

    _, slopes, correlation, _ = _match(rows_inside(moved), rows_inside(targets), 0)
    is_better = 1 - correlation < (1 - in_place.correlation) / 2
    return _Link(sources, slopes, correlation, warps) if is_better else in_place


class Crossings:
    """Remembers the arrays that have left PyTorch, and links those that return with them."""

    def __init__(self) -> None:
        self._sent: list[Operand] = []
        self._used = 0
        """How many of their planes have returned."""

    def leave(self, operand: Operand) -> None:
        if operand.value.numel() < 2 or operand.value.is_complex():
            return
        if self._used:
            self._sent, self._used = [], 0
        self._sent.append(operand)

    def enter(self, tensor: Tensor) -> Step | None:
        """The step that makes `tensor` from the arrays that left, if it resembles them."""
        if not self._sent or tensor.numel() < 2 or tensor.is_complex():
            return None
        returned = _planes(tensor.detach())
        size = returned.shape[1:]
        # Leave out what was sent for another purpose, such as labels beside the images.
        sent = [x for x in self._sent if (x.value.ndim > 1) == (tensor.ndim > 1)]
        sent = [x for x in sent if _planes(x.value).shape[1:] == size] or sent
        if not sent:
            return None
        rows = _rows([x.value for x in sent], size).to(returned.device)
        link = _link(rows, returned, self._used, channels=3 if 3 in tensor.shape[-3:] else 1)
        if link.correlation < _RELATED:
            return None
        self._used += len(returned)

        def pull_back(cotangents: Gradients) -> Gradients:
            leaves = [as_leaf(x.value) for x in sent]
            linear = link.apply(_rows(leaves, size).to(returned.device), size)
            planes = [_planes(x).flatten(1) for x in cotangents if x is not None]
            return gradients_of(linear, planes, leaves)

        return Step(
            "crossing", sent, [Region.of(tensor)], pull_back, is_warped=link.warps is not None
        )


def link_with_query(lookup: Step, result: Tensor) -> None:
    """Give a codebook's nearest entries the identity's derivative by the vectors that they replace.

    Those vectors are taken to be the earlier tensor of the same size that is most like the result.
    """
    earlier = [
        x for step in upstream([lookup], lambda x: x.module is not None) for x in step.inputs
    ]
    queries = [x for x in earlier if x.value.numel() == result.numel()]
    queries = [x for x in queries if x.value.is_floating_point()]

    def distance(query: Operand) -> float:
        return float((query.value.flatten() - result.flatten()).square().mean())

    query = min(queries, key=distance, default=None)
    if query is not None and distance(query) < result.var():
        lookup.inputs = [query, *lookup.inputs]
        shape = query.value.shape
        lookup.pull_back = lambda cotangents: [
            x.reshape(shape) for x in cotangents if x is not None
        ]
