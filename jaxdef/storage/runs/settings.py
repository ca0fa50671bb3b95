"""Turning attacks, threats and other dataclasses into the JSON that `run.json` records."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxdef.core.attack import Attack
from jaxdef.core.masked import Masked, unmasked
from jaxdef.core.pytree import digest_of_leaves


def recorded(node: Any) -> Any:
    """A dataclass as JSON values, field by field.

    Anything that is not a plain setting, such as an array of weights, is replaced by the name of
    its type.
    """
    if isinstance(node, Masked):
        digest = digest_of_leaves((np.array(node.mask.shape), node.mask))[:16]
        return recorded(unmasked(node)) | {"masked_to": {"extent": node._extent, "digest": digest}}
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {x.name: recorded(getattr(node, x.name)) for x in dataclasses.fields(node)}
    if isinstance(node, tuple | list) and all(
        isinstance(x, Attack | str | int | float) for x in node
    ):
        return [*map(recorded, node)]
    if isinstance(node, np.generic | np.ndarray | jax.Array) and not node.ndim:
        return node.item() if node.dtype.kind in "biuf" else type(node).__name__
    return node if isinstance(node, str | int | float | None) else type(node).__name__
