"""The classifiers that a watched module called: what they were given, and what followed them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jaxdef.adapters.pytorch.bridge.calling import to_numpy
from jaxdef.adapters.pytorch.mending.calls import Call
from jaxdef.adapters.pytorch.mending.scores import agreement
from jaxdef.adapters.pytorch.mending.watching import Pass, Watched

# The most classes for which the step after a network is measured, at a backward pass each.
_MOST_CLASSES = 200


class InnerNetwork(NamedTuple):
    """A classifier whose output leads to the module's scores, or at least predicts its labels."""

    module: nn.Module
    alone: nn.Module
    """The same, as a function from one input to the output that is used."""
    images: np.ndarray
    """(images, height, width, channels): those that the module was watched on."""
    given: np.ndarray
    """(images, copies, height, width, channels): its inputs for each image, in order."""
    is_final: np.ndarray
    """(copies,) whether the copy leads to the scores, and is not only a purifier's iterate."""
    is_flat: bool
    """Whether it takes each image as one row."""
    head: tuple[np.ndarray, np.ndarray] | None
    """A matrix and a bias from its output to the scores, or None if they are the scores."""
    flops: float
    """Of one image's forward pass."""


def as_images(given: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A network's input as NCHW images, reshaped or resized to (channels, height, width)."""
    if given.ndim == 2:
        return given.reshape(len(given), *shape)
    if given.shape[2:] != shape[1:]:
        return F.interpolate(given.float(), shape[1:], mode="bilinear")
    return given


def copies_of(inputs: list[Tensor], images: int, shape: tuple[int, ...]) -> Tensor:
    """A network's inputs as (images, copies, channels, height, width).

    With one image, every row is a copy of it. With several, each call has a row for each image.
    """
    return torch.cat([as_images(x, shape).reshape(images, -1, *shape) for x in inputs], 1)


def _linear_head(each: Pass, calls: list[Call]) -> tuple[np.ndarray, np.ndarray] | None:
    """The scores' derivative by the calls' outputs, if it is much the same for every image."""
    scores = each.scores.values().reshape(len(each.images), -1)
    if scores.shape[1] > _MOST_CLASSES:
        return None
    shape = each.scores.values().shape
    jacobian = scores.new_zeros(len(scores), calls[0].output.shape[1], scores.shape[1])
    for label in range(scores.shape[1]):
        cotangent = torch.zeros_like(scores)
        cotangent[:, label] = 1
        stops = {call.step for call in each.taping.calls.classifiers}
        with torch.enable_grad():
            seeds = each.scores.seeds(cotangent.reshape(shape))
            found = each.taping.tape.backward(seeds, stops.__contains__)
        for gradient in (found[x.step][x.position] for x in calls if x.step in found):
            if gradient is not None:
                jacobian[..., label] += gradient.reshape(len(scores), -1, jacobian.shape[1]).sum(1)
    # Adding one number to all the scores, as a log-softmax does, changes nothing.
    jacobian -= jacobian.mean(2, keepdim=True)
    # An ensemble's stand-in takes the mean of its members' scores, and not their sum.
    jacobian *= len({call.step.module for call in each.final_calls()})
    matrix = jacobian.mean(0)
    if not matrix.any() or (jacobian - matrix).norm() > 0.5 * jacobian.norm():
        return None
    outputs = torch.cat([x.output.reshape(len(scores), -1, len(matrix)) for x in calls], 1).mean(1)
    bias = (scores - outputs.float() @ matrix).mean(0)
    return matrix.cpu().numpy(), bias.cpu().numpy()


def _gives_the_scores(each: Pass, calls: list[Call]) -> bool:
    """Whether the calls' outputs are logits of the module's classes, in the module's order."""
    scores = each.scores.values().reshape(len(each.images), -1)
    if calls[0].output.shape[1] != scores.shape[1]:
        return False
    outputs = torch.cat([x.output.reshape(len(scores), -1, scores.shape[1]) for x in calls], 1)
    return agreement(outputs.float().mean(1), scores) > 0.5


def _inner_network(module: nn.Module, passes: list[Pass]) -> InnerNetwork | None:
    """None if its output reaches the scores through a step that no linear map can stand for."""
    first = passes[0]
    finals = [call for call in first.final_calls() if call.step.module is module]
    head = None
    if not _gives_the_scores(first, finals):
        head = _linear_head(first, finals)
        if head is None:
            return None
    is_flat = finals[0].given.ndim == 2
    shape = tuple((first.images if is_flat else finals[0].given).shape[1:])

    def calls_in(each: Pass) -> list[Call]:
        count = len(each.images)
        own = [call for call in each.taping.calls.classifiers if call.step.module is module]
        return [call for call in own if count in (1, len(call.given))]

    stacks = [
        copies_of([x.given for x in calls_in(each)], len(each.images), shape) for each in passes
    ]
    count = min(x.shape[1] for x in stacks)
    given = torch.cat([x[:, :count] for x in stacks]).float().movedim(2, -1).cpu().numpy()
    rows = [len(call.given) // len(first.images) for call in calls_in(first)]
    is_final = np.repeat([any(call is x for x in finals) for call in calls_in(first)], rows)[:count]
    images = np.concatenate([to_numpy(each.images) for each in passes])
    flops = finals[0].work.flops / len(finals[0].given)
    return InnerNetwork(module, finals[0].alone, images, given, is_final, is_flat, head, flops)


def _agreeing_network(each: Pass) -> InnerNetwork | None:
    """A classifier that mostly gives the module's labels, though no taped step connects the two.

    That is so when the decision is made outside PyTorch, as by the nearest neighbours of a hidden
    layer's features. None of its inputs counts as final, so it is only attacked alone.
    """
    labels = each.outputs.argmax(1)
    for call in reversed(each.taping.calls.classifiers):
        if call.step.module is None or call.output.shape != each.outputs.shape:
            continue
        if (call.output.argmax(1) == labels).float().mean() > 0.5:
            is_flat = call.given.ndim == 2
            shape = tuple((each.images if is_flat else call.given).shape[1:])
            given = copies_of([call.given], len(labels), shape).float().movedim(2, -1)
            return InnerNetwork(
                module=call.step.module,
                alone=call.alone,
                images=to_numpy(each.images),
                given=given.cpu().numpy(),
                is_final=np.zeros(1, bool),
                is_flat=is_flat,
                head=None,
                flops=call.work.flops / len(call.given),
            )
    return None


def inner_networks(watched: Watched) -> list[InnerNetwork]:
    """Each classifier that leads to the scores, or else one that agrees with them.

    The list is empty unless the module takes images.
    """
    if watched.passes[0].images.ndim != 4:
        return []
    passes: dict[nn.Module, list[Pass]] = {}
    for each in watched.passes:
        for module in dict.fromkeys(call.step.module for call in each.final_calls()):
            if module is not None:
                passes.setdefault(module, []).append(each)
    found = [_inner_network(module, own) for module, own in passes.items()]
    if not any(found):
        found = [_agreeing_network(watched.passes[0])]
    return [network for network in found if network is not None]
