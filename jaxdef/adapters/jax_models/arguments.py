"""Fills in the arguments that a model's call takes beside the images, going by their names."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

# The usual names of the argument that selects training mode, each with its value in that mode.
_MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "enable_dropout": True,
    "deterministic": False,
    "inference": False,
    "use_running_average": False,
}
KEY_NAMES = "key", "rng", "rng_key", "prng_key"


def mode_flags(names: Collection[str], train: bool) -> dict[str, bool]:
    """The values for those of `names` that select the mode."""
    return {name: value == train for name, value in _MODE_FLAGS.items() if name in names}


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def call_in_evaluation_mode(function: Callable[..., Any], *others: Any, **offered: Any) -> Any:
    """Call a function with its mode's flags, and the `offered` values whose names it takes.

    `others` go to its remaining parameters, in order.
    """
    parameters = parameters_of(function)
    named = {name: value for name, value in offered.items() if name in parameters}
    named |= mode_flags(parameters, train=False)
    positional, waiting = [], list(others)
    for name, parameter in parameters.items():
        if not waiting or parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
            break
        positional.append(named.pop(name) if name in named else waiting.pop(0))
    return function(*positional, *waiting, **named)
