"""Finds on a tape the last smooth scores behind a vote, a rank, a softmax or nearest neighbours.

Such an output is flat almost everywhere, so it neither gives a gradient nor shows an attack's
progress. Where several sets of scores lead to it, as in a vote, their mean is taken.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from jaxdef.adapters.pytorch.mending.derivatives import ROUNDINGS, as_leaf, gradients_of
from jaxdef.adapters.pytorch.mending.tape import Gradients, Operand, Step, Tape, upstream

_CHOICES = {"argmax", "argmin", "max", "min", "sort", "argsort", "topk", "kthvalue"}
SATURATIONS = {"softmax", "_softmax", "sigmoid"}
_DECISIONS = {
    *(*_CHOICES, *SATURATIONS, *ROUNDINGS),
    *("eq", "ne", "gt", "ge", "lt", "le", "exit", "crossing"),
}
# The soft vote of nearest neighbours gives weight to about this many.
_NEIGHBOURS = 20


class Scores(NamedTuple):
    """Scores that are a smooth function of what some steps read."""

    steps: list[Step]
    operands: list[Operand]
    function: Callable[[list[Tensor]], Tensor]
    """From the operands' values to (images, classes)."""

    def values(self) -> Tensor:
        return self.function([x.value.float() for x in self.operands])

    def seeds(self, cotangent: Tensor) -> dict[Step, Gradients]:
        """The gradients with which the tape's backward pass starts."""
        with torch.enable_grad():
            leaves = [as_leaf(x.value.float()) for x in self.operands]
            gradients = gradients_of(self.function(leaves), [cotangent], leaves)
        by_operand = dict(zip(map(id, self.operands), gradients, strict=False))
        return {step: [by_operand.get(id(x)) for x in step.inputs] for step in self.steps}

    def has_row_for_each(self, images: int) -> bool:
        """Whether each operand has one row for each image, so that rows can be told apart."""
        return all(x.value.shape[:-1] == (images,) for x in self.operands)


def own_output(tape: Tape) -> Scores:
    last = tape.steps[-1]
    return Scores([last], last.inputs, lambda values: values[0])


def _mean(values: list[Tensor], images: int) -> Tensor:
    """The mean of each image's rows. With several images, the last axis but one must be theirs."""
    return torch.cat([x.reshape(-1, images, x.shape[-1]) for x in values]).mean(0)


def _rows_read(step: Step, width: int) -> list[Operand]:
    """The step's operands that hold rows of floats of this width."""
    return [
        x
        for x in step.inputs
        if x.value.is_floating_point() and 1 <= x.value.ndim <= 3 and x.value.shape[-1] == width
    ]


def agreement(scores: Tensor, outputs: Tensor) -> float:
    """The mean correlation between the rows of two sets of scores."""
    one, other = (x.float() - x.float().mean(1, keepdim=True) for x in (scores, outputs))
    return float(torch.cosine_similarity(one, other).nan_to_num().mean())


def _signed(make: Callable[[int], Scores], outputs: Tensor) -> Scores:
    """`make(1)`, or `make(-1)` if the scores are distances, of which the least wins."""
    return max(map(make, (1, -1)), key=lambda scores: agreement(scores.values(), outputs))


def _reference_labels(steps: set[Step], count: int, classes: int) -> Tensor | None:
    """The classes of `count` reference points, if a step reads a table of them."""
    for table in (x for step in steps for x in step.constants):
        if table.shape == (count, classes):
            return table.float().argmax(1)
        is_list = table.shape[-1:] == (count,) and not table.is_floating_point()
        if is_list and 0 <= table.min() <= table.max() < classes:
            return table.reshape(-1, count)[0]
    return None


def _soft_neighbours(closeness: Tensor, labels: Tensor, classes: int) -> Tensor:
    """For each class, a soft maximum of the closeness of its reference points."""
    nearest = closeness.detach().topk(min(_NEIGHBOURS, closeness.shape[1])).values
    scaled = (closeness - nearest[:, :1]) / (nearest.std(1, keepdim=True) + 1e-12)
    absent = scaled.detach().amin(1) - 1
    columns = [scaled[:, labels == label] for label in range(classes)]
    return torch.stack([x.logsumexp(1) if x.shape[1] else absent for x in columns], 1)


def _behind_neighbours(tape: Tape, outputs: Tensor) -> Scores | None:
    images, classes = outputs.shape
    reached = upstream(tape.steps[-1:], lambda step: step.module is not None)
    choices = [step for step in tape.steps if step.name in _CHOICES and step in reached]
    for step in reversed(choices):
        distances = step.inputs[0].value
        if distances.ndim != 2 or len(distances) != images or not distances.is_floating_point():
            continue
        labels = _reference_labels(reached - upstream([step]), distances.shape[1], classes)
        if labels is not None:
            break
    else:
        return None

    def make(sign: int) -> Scores:
        return Scores(
            [step], step.inputs[:1], lambda x: _soft_neighbours(sign * x[0], labels, classes)
        )

    return _signed(make, outputs)


def behind_decisions(tape: Tape, images: int) -> Scores | None:
    """The scores from which the module's output was decided, or None if it was not decided so.

    With several `images`, check `has_row_for_each` before using them.
    """
    outputs = tape.steps[-1].inputs[0].value
    outputs = outputs.reshape(images, -1)
    classes = outputs.shape[1]

    def is_decision(step: Step) -> bool:
        return step.name in _DECISIONS and bool(_rows_read(step, classes))

    reached = upstream(tape.steps[-1:], lambda step: is_decision(step) or step.module is not None)
    # An output that was put together in Python has no link with the tape.
    is_linked = bool(tape.steps[-1].inputs[0].sources)
    steps = [
        step for step in tape.steps if is_decision(step) and (step in reached or not is_linked)
    ]
    if not steps:
        return _behind_neighbours(tape, outputs)
    operands = [x for step in steps for x in _rows_read(step, classes)]

    def make(sign: int) -> Scores:
        return Scores(steps, operands, lambda values: sign * _mean(values, images))

    if images > 1 and not make(1).has_row_for_each(images):
        return make(1)
    return _signed(make, outputs)


def has_smooth_path(tape: Tape, scores: Scores) -> bool:
    """Whether the output also depends on a network or the image other than through `scores`."""
    reached = upstream(tape.steps[-1:], lambda x: x in scores.steps or x.module is not None)
    return any(x is tape.start or x.module is not None for x in reached)
