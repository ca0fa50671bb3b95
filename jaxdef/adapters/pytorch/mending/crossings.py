"""Links an array that comes back into PyTorch with the one that left, as through Pillow's JPEG.

Outside PyTorch a batch may be split or joined, transposed, rescaled or resized, or have its
channels reordered. So both arrays are cut into planes, one for each image and channel. Each plane
that returns is matched with one that left, and its derivative is the slope of a line between them.

A look-up in a codebook loses the link with the image in a like way, and is mended here too.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from jaxdef.adapters.pytorch.mending.derivatives import as_leaf, gradients_of
from jaxdef.adapters.pytorch.mending.tape import Gradients, Operand, Region, Step, upstream

# Below this mean correlation, an array is taken not to come from those that left.
_RELATED = 0.3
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


def _match(sent: Tensor, returned: Tensor, first: int) -> tuple[Tensor, Tensor, float]:
    """For each returned row, the index of its source and the slope; and the mean correlation.

    Rows are expected in the order in which they were sent, starting at `first`.
    """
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
        return chosen, torch.zeros_like(slopes), 0.0
    slopes = torch.where(is_flat, slopes[~is_flat].median(), slopes)
    return chosen, slopes, float(correlations[best, order][~is_flat].abs().mean())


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
        chosen, slopes, correlation = _match(rows, returned.flatten(1), self._used)
        if correlation < _RELATED:
            return None
        self._used += len(returned)

        def pull_back(cotangents: Gradients) -> Gradients:
            leaves = [as_leaf(x.value) for x in sent]
            linear = _rows(leaves, size).to(slopes.device)[chosen] * slopes[:, None]
            planes = [_planes(x).flatten(1) for x in cotangents if x is not None]
            return gradients_of(linear, planes, leaves)

        return Step("crossing", sent, [Region.of(tensor)], pull_back)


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
