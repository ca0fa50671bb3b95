"""Seeing whether a module draws random numbers as it runs."""

import random
from typing import Any, Self

import numpy as np
import torch
from torch.overrides import TorchFunctionMode


def _states() -> list[Any]:
    on_cards = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    torchs = [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_cards)]
    numpys: Any = np.random.get_state()
    return [*torchs, random.getstate(), numpys[1].tobytes(), numpys[2]]


class Draws(TorchFunctionMode):
    """A draw shows in a generator's state, even where two draws happen to give one output."""

    drew = dropped_out = False

    def __enter__(self) -> Self:
        self._before = _states()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.drew = _states() != self._before

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if "dropout" not in getattr(function, "__name__", ""):
            return function(*arguments, **(options or {}))
        before = _states()
        result = function(*arguments, **(options or {}))
        self.dropped_out |= _states() != before
        return result
