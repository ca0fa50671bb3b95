"""Detects whether a module draws random numbers while it runs."""

import random
from typing import Any, Self

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from jaxdef.adapters.pytorch.python_state import generator_state, generators_of


class RandomnessWatcher(TorchFunctionMode):
    """Compares the states of all generators before and after its `with` block.

    That shows a draw even if the draw happens not to change the output.
    """

    drew = False
    unseeded = False
    """Whether it drew from a generator of its own, which the seed does not control."""
    dropped_out = False
    """Whether a dropout function drew, as one does if it ignores evaluation mode."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._generators = torch.default_generator, *on_gpus, np.random, *generators_of(module)
        self._seeded_count = 3 + len(on_gpus)

    def _states(self) -> list[Any]:
        return [random.getstate(), *map(generator_state, self._generators)]

    def __enter__(self) -> Self:
        self._before = self._states()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        changed = [a != b for a, b in zip(self._states(), self._before, strict=True)]
        self.drew, self.unseeded = any(changed), any(changed[self._seeded_count :])

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if "dropout" not in getattr(function, "__name__", ""):
            return function(*arguments, **(options or {}))
        before = self._states()
        result = function(*arguments, **(options or {}))
        self.dropped_out |= self._states() != before
        return result
