"""The logits behind the final softmax of a module that has no twin, such as one in TorchScript."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from jaxdef.adapters.pytorch.bridge import Bridge, Form
from jaxdef.adapters.pytorch.calling import in_worker
from jaxdef.adapters.pytorch.notes import Shape


class _UniformSoftmax(TorchDispatchMode):
    """Keeps the input of each softmax of this shape, and answers it with equal probabilities.

    Autograd differentiates a softmax from its result. At equal probabilities that gives the
    gradient of the centred logits, divided by the number of classes, and it cannot saturate.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.logits = shape, list[Tensor]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or PyTorch imports its compiler, which takes seconds.

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = operator(*arguments, **(options or {}))
        if operator is not torch.ops.aten._softmax.default or result.shape != self.shape:
            return result
        self.logits.append(arguments[0].detach().clone())
        return torch.full_like(result, 1 / self.shape[-1])


class LogitsBridge(Bridge):
    """Calls a module whose last step is a softmax, and gives that softmax's input."""

    def __init__(self, given: Bridge, classes: int) -> None:
        super().__init__(given.module)
        self._given, self._classes = given, classes

    def form(self, shape: Shape) -> Form:
        return self._given.form(shape)

    def _logits(self, inputs: Tensor, channels_last: bool) -> Tensor:
        softmax = _UniformSoftmax((len(inputs), self._classes))
        with torch.jit.optimized_execution(False), softmax:  # Fused operators could not be seen.
            uniform = super()._logits(inputs, channels_last)
        if len(softmax.logits) != 1:
            return uniform
        return softmax.logits[0] + self._classes * (uniform - uniform.detach())

    @in_worker
    def stands_for_the_module(self, images: np.ndarray) -> bool:
        """Whether the softmax of these logits is what the module itself returns."""
        shape, key_data = images.shape[1:], np.zeros(2, np.uint32)
        given, logits = (x.outputs(shape, key_data, images) for x in (self._given, self))
        found = torch.from_numpy(logits).softmax(-1).numpy()
        return bool(np.ptp(logits) > 0 and np.allclose(found, given, rtol=0.02, atol=1e-6))
