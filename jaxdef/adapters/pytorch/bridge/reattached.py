"""Lets gradients through `no_grad` and `detach`, in a module that cannot be compiled."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jaxdef.adapters.pytorch.bridge.calling import on_worker_thread
from jaxdef.adapters.pytorch.bridge.probing import Traits
from jaxdef.adapters.pytorch.bridge.runner import Bridge
from jaxdef.adapters.pytorch.graph import Shape


class _KeepGradients(TorchFunctionMode):
    """Ignores requests to turn gradients off, and makes `detach` return its argument."""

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
    """Gives the outputs of the bridge `given`, with gradients through `no_grad` and `detach`."""

    def __init__(self, given: Bridge) -> None:
        super().__init__(given.module)
        self._given = given
        self._backward_errors = {}  # Not shared, since this backward pass is not the module's.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReattachedBridge) and other._given == self._given

    __hash__ = Bridge.__hash__

    def traits(self, shape: Shape) -> Traits:
        return self._given.traits(shape)

    def _logits(self, inputs: Tensor, channels_last: bool) -> Tensor:
        if not inputs.requires_grad:
            return self._given._logits(inputs, channels_last)
        with _KeepGradients():
            return self._given._logits(inputs, channels_last)


@on_worker_thread
def can_be_reattached(given: Bridge, images: np.ndarray) -> bool:
    """Whether the module cuts its gradient, and can be differentiated with the cuts ignored."""
    mode = _KeepGradients()
    try:
        inputs, outputs = given.call(images, gradient=True, watcher=mode)
        if mode.found_any:
            torch.autograd.grad(outputs.sum(), inputs)
    except RuntimeError:  # For example, it detaches a tensor to give it to NumPy.
        return False
    return mode.found_any
