"""Passes each of PyTorch's calls to a handler while a module runs.

Two of PyTorch's modes are needed. One sees the ATen operators. The other sees the Python functions
that run none, such as `.numpy()`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from jaxdef.adapters.pytorch.dispatch import DispatchMode

Handler = Callable[[Any, Any, dict[str, Any]], Any]
"""Takes the operator or function, its arguments and its options, and must make the call."""


class _Operators(DispatchMode):
    def __init__(self, handle: Handler) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self._handle(operator, arguments, options or {})


class _Functions(TorchFunctionMode):
    def __init__(self, handle: Handler) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        return self._handle(function, arguments, options or {})


class Listener:
    """Turns both modes on for a block, and off again for parts of it."""

    is_paused = False

    @contextlib.contextmanager
    def listening(self, on_function: Handler, on_operator: Handler) -> Iterator[None]:
        with _Functions(on_function), _Operators(on_operator):
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                yield
        finally:
            self.is_paused = was_paused
