"""Recovers the logits behind a final softmax, in a module that cannot be compiled.

A confident softmax, sigmoid or tanh has almost no gradient, so the search needs what goes into it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaxdef.adapters.pytorch.bridge.calling import on_worker_thread, to_numpy
from jaxdef.adapters.pytorch.bridge.probing import ModuleTraits
from jaxdef.adapters.pytorch.bridge.runner import Bridge
from jaxdef.adapters.pytorch.dispatch import DispatchMode
from jaxdef.adapters.pytorch.graph import Shape

_aten = torch.ops.aten
# The operators that saturate. Each has a stable way to get its result's log from its arguments.
_LOGARITHMS: dict[Any, Callable[..., Tensor]] = {
    _aten._softmax.default: lambda x, axis, _: x.log_softmax(axis),
    _aten.sigmoid.default: torch.nn.functional.logsigmoid,
    _aten.tanh.default: lambda x: torch.nn.functional.logsigmoid(2 * x),  # Of (1 + tanh) / 2.
    _aten.exp.default: lambda x: x,
}
# The slices of a module's saturating calls that its output may rest on: all of them, as in a mean
# over flipped copies of the image; the first, if a second softmax follows it; or the last.
_CHOICES = (None, None), (0, 1), (-1, None)
Choice = tuple[int | None, int | None]


class _SaturationWatcher(DispatchMode):
    """Lists the calls of saturating operators that give a value for each image and class.

    `replacements` holds results to return in place of the true ones, by the call's position in that
    list.
    """

    def __init__(self, images: int, classes: int, replacements: dict[int, Tensor]) -> None:
        super().__init__()
        self.shape, self.replacements = (images, classes), replacements
        self.calls: list[tuple[Any, Any]] = []

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = operator(*arguments, **(options or {}))
        if operator not in _LOGARITHMS or result.shape[:2] != self.shape:
            return result
        if result.numel() != self.shape[0] * self.shape[1]:
            return result
        replacement = self.replacements.get(len(self.calls))
        self.calls.append((operator, arguments))
        return result if replacement is None else replacement.to(result).reshape(result.shape)


class LogitsBridge(Bridge):
    """Calls a module that ends in a saturating operator, and gives the logits that go into it."""

    def __init__(self, given: Bridge, classes: int, choice: Choice) -> None:
        super().__init__(given.module, probe_again=False)
        self._given, self._classes, self._choice = given, classes, choice
        self._backward_errors = {}  # Not shared, since this backward pass is not the module's.

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) and other._choice == self._choice  # type: ignore[attr-defined]

    __hash__ = Bridge.__hash__

    def known_traits(self) -> dict[Shape, ModuleTraits]:
        return self._given.known_traits()

    def traits(self, shape: Shape) -> ModuleTraits:
        return self._given.traits(shape)

    def logits(self, inputs: Tensor, channels_last: bool) -> Tensor:
        watcher = _SaturationWatcher(len(inputs), self._classes, {})
        # Turn off TorchScript's fusion, which would hide the operators from the watcher.
        with torch.jit.optimized_execution(False), watcher:
            outputs = super().logits(inputs, channels_last)
        calls = watcher.calls[slice(*self._choice)]
        if not calls:  # The module took another branch.
            return outputs
        if len(calls) == 1:
            _, (logits, *_) = calls[0]
            return logits.reshape(outputs.shape)
        # Several calls are averaged: return the log of the sum of their results.
        logs = [_LOGARITHMS[operator](*arguments) for operator, arguments in calls]
        return torch.stack([x.reshape(outputs.shape) for x in logs]).logsumexp(0)


@on_worker_thread
def behind_softmax(given: Bridge, images: np.ndarray, classes: int) -> LogitsBridge | None:
    """A bridge to the logits, or None unless the output ranks the classes just as they do.

    The module's own probabilities may all be 0 or 1, and so show no order. They are therefore
    replaced by random ones, to see whether the output follows those.
    """

    def call(replacements: dict[int, Tensor]) -> tuple[np.ndarray, int]:
        watcher = _SaturationWatcher(len(images), classes, replacements)
        with torch.jit.optimized_execution(False):
            _, outputs = given.call(images, watcher=watcher)
        return to_numpy(outputs), len(watcher.calls)

    def keeps_order(positions: range, seed: int) -> bool:
        draws = np.random.default_rng(seed).dirichlet(
            np.ones(classes), (len(positions), len(images))
        )
        outputs, _ = call(dict(zip(positions, torch.from_numpy(draws), strict=True)))
        ordered = np.take_along_axis(outputs, draws.mean(0).argsort(1), 1)
        return bool((np.diff(ordered) >= 0).all() and np.ptp(ordered, 1).all())

    _, count = call({})
    if not count:
        return None
    # With few classes, one order may agree by chance.
    seeds = range(1 if classes > 4 else 4)
    choices = _CHOICES if count > 1 else _CHOICES[:1]
    for choice in choices:
        if all(keeps_order(range(count)[slice(*choice)], seed) for seed in seeds):
            return LogitsBridge(given, classes, choice)
    return None
