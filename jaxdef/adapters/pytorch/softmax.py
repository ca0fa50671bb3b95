"""The logits behind the final softmax of a module that has no twin, such as one in TorchScript."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from jaxdef.adapters.pytorch.bridge import Bridge, Form
from jaxdef.adapters.pytorch.calling import in_worker, to_numpy
from jaxdef.adapters.pytorch.notes import Shape

_aten = torch.ops.aten
# The operators that saturate, each with the logarithm of its result, from its arguments.
_LOGARITHMS: dict[Any, Callable[..., Tensor]] = {
    _aten._softmax.default: lambda x, axis, _: x.log_softmax(axis),
    _aten.sigmoid.default: torch.nn.functional.logsigmoid,
    _aten.tanh.default: lambda x: torch.nn.functional.logsigmoid(2 * x),  # Of (1 + tanh) / 2.
    _aten.exp.default: lambda x: x,
}
# Which of those the output may rest on: the mean of all, as over flipped copies of the image; the
# first, if a second softmax follows it; or the last.
_CHOICES = (None, None), (0, 1), (-1, None)
Choice = tuple[int | None, int | None]


class _Saturating(TorchDispatchMode):
    """Notes each saturating operator that gives a value for each image and class."""

    def __init__(self, images: int, classes: int, stand_ins: dict[int, Tensor]) -> None:
        """`stand_ins` replace the results of some, by their place in the order of calls."""
        super().__init__()
        self.shape, self.stand_ins = (images, classes), stand_ins
        self.calls: list[tuple[Any, Any]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or PyTorch imports its compiler, which takes seconds.

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = operator(*arguments, **(options or {}))
        if operator not in _LOGARITHMS or result.shape[:2] != self.shape:
            return result
        if result.numel() != self.shape[0] * self.shape[1]:
            return result
        stand_in = self.stand_ins.get(len(self.calls))
        self.calls.append((operator, arguments))
        return result if stand_in is None else stand_in.to(result).reshape(result.shape)


class LogitsBridge(Bridge):
    """Calls a module that ends in a softmax or the like, and gives the logits behind that."""

    def __init__(self, given: Bridge, classes: int, choice: Choice) -> None:
        super().__init__(given.module)
        self._given, self._classes, self._choice = given, classes, choice
        self._backward_faults = {}  # Its backward pass is not the module's.

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) and other._choice == self._choice  # type: ignore[attr-defined]

    __hash__ = Bridge.__hash__

    def known_forms(self) -> dict[Shape, Form]:
        return self._given.known_forms()

    def form(self, shape: Shape) -> Form:
        return self._given.form(shape)

    def _logits(self, inputs: Tensor, channels_last: bool) -> Tensor:
        watch = _Saturating(len(inputs), self._classes, {})
        with torch.jit.optimized_execution(False), watch:  # Fused operators could not be seen.
            outputs = super()._logits(inputs, channels_last)
        calls = watch.calls[slice(*self._choice)]
        if not calls:  # The module took another branch.
            return outputs
        if len(calls) == 1:
            _, (logits, *_) = calls[0]
            return logits.reshape(outputs.shape)
        logs = [_LOGARITHMS[operator](*arguments) for operator, arguments in calls]
        return torch.stack([x.reshape(outputs.shape) for x in logs]).logsumexp(0)


@in_worker
def behind_softmax(given: Bridge, images: np.ndarray, classes: int) -> LogitsBridge | None:
    """A bridge to the logits, if the module's output only ranks the classes as they do.

    That is tested by giving the module random probabilities in place of its own, which may be all
    0 and 1 and so show no order.
    """

    def call(stand_ins: dict[int, Tensor]) -> tuple[np.ndarray, int]:
        watch = _Saturating(len(images), classes, stand_ins)
        with torch.jit.optimized_execution(False):
            _, outputs = given._call((0,), images, False, False, watch)
        return to_numpy(outputs), len(watch.calls)

    def keeps_order(places: range, seed: int) -> bool:
        draws = np.random.default_rng(seed).dirichlet(np.ones(classes), (len(places), len(images)))
        outputs, _ = call(dict(zip(places, torch.from_numpy(draws), strict=True)))
        ordered = np.take_along_axis(outputs, draws.mean(0).argsort(1), 1)
        return bool((np.diff(ordered) >= 0).all() and np.ptp(ordered, 1).all())

    _, count = call({})
    if not count:
        return None
    # With few classes, one order may agree by chance.
    seeds = range(1 if classes > 4 else 4)
    for choice in _CHOICES if count > 1 else _CHOICES[:1]:
        if all(keeps_order(range(count)[slice(*choice)], seed) for seed in seeds):
            return LogitsBridge(given, classes, choice)
    return None
