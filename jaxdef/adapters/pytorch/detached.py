"""Gradients through `no_grad` and `detach`, in a module that has no twin."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jaxdef.adapters.pytorch.bridge import Bridge, Form
from jaxdef.adapters.pytorch.calling import in_worker
from jaxdef.adapters.pytorch.notes import Shape


class _IgnoringCuts(TorchFunctionMode):
    """Keeps gradients on, and answers `detach` with the tensor itself."""

    found_any = False

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is torch._C._set_grad_enabled and not arguments[0]:
            self.found_any = True
            return None
        if function in (Tensor.detach, torch.detach) and arguments[0].requires_grad:
            self.found_any = True
            return arguments[0]
        return function(*arguments, **(options or {}))


class ReattachedBridge(Bridge):
    """Gives what the bridge `given` does, with gradients through the module's cuts."""

    def __init__(self, given: Bridge) -> None:
        super().__init__(given.module)
        self._given = given
        self._backward_faults = {}  # Its backward pass is not the module's.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReattachedBridge) and other._given == self._given

    __hash__ = Bridge.__hash__

    def form(self, shape: Shape) -> Form:
        return self._given.form(shape)

    def _logits(self, inputs: Tensor, channels_last: bool) -> Tensor:
        if not inputs.requires_grad:
            return self._given._logits(inputs, channels_last)
        with _IgnoringCuts():
            return self._given._logits(inputs, channels_last)


@in_worker
def can_be_reattached(given: Bridge, images: np.ndarray) -> bool:
    """Whether the module has a cut, and can be differentiated without it."""
    try:
        inputs, outputs = given._call((0,), images, True, False, mode := _IgnoringCuts())
        if mode.found_any:
            torch.autograd.grad(outputs.sum(), inputs)
    except RuntimeError:  # As when it detaches a tensor to give it to NumPy.
        return False
    return mode.found_any
