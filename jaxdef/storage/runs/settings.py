"""Turning attacks, threats and other dataclasses into the JSON that `run.json` records."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxdef.core.attack import Attack


def recorded(node: Any) -> Any:
    """A dataclass as JSON values, field by field.

    Anything that is not a plain setting, such as an array of weights, is replaced by the name of
    its type.
    """
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {x.name: recorded(getattr(node, x.name)) for x in dataclasses.fields(node)}
    if isinstance(node, tuple | list) and all(
        isinstance(x, Attack | str | int | float) for x in node
    ):
        return [*map(recorded, node)]
    if isinstance(node, np.generic | np.ndarray | jax.Array) and not node.ndim:
        return node.item() if node.dtype.kind in "biuf" else type(node).__name__
    return node if isinstance(node, str | int | float | None) else type(node).__name__
