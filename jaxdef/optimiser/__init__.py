"""One optimiser for every traced model."""

from collections.abc import Callable
from typing import Any

from jaxdef.core.backend import compiled


def optimised(function: Callable[..., Any], *, rewrite: bool = True) -> Callable[..., Any]:
    return compiled(function)
