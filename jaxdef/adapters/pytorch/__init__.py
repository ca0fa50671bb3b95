"""A `torch.nn.Module` as a defense."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdef.adapters.hosted import Hosted
from jaxdef.adapters.pytorch.search_copies import ModulePath, compile_modules

__all__ = [
    "ModulePath",
    "compile_modules",
    "graphs_and_weights",
    "is_bridge",
    "is_compiled_module",
    "is_wrapped_module",
    "prepend_normalisation",
    "wrap_module",
]


def _is_instance(item: object, module: str, class_name: str) -> bool:
    """`isinstance` without an import: a class that was never imported has no instances."""
    found = getattr(sys.modules.get(f"{__name__}.{module}"), class_name, None)
    return found is not None and isinstance(item, found)


def wrap_module(module: Any) -> Hosted:
    """A `torch.nn.Module` as a defense that JAX programs can call and differentiate."""
    from jaxdef.adapters.pytorch.model import TorchModel

    return TorchModel.of(module)


def is_wrapped_module(item: object) -> bool:
    """Whether `item` is a defense that `wrap_module` made."""
    return _is_instance(item, "model", "TorchModel")


def is_compiled_module(item: object) -> bool:
    """Whether `item` is a module converted to JAX, which a search runs in the module's place."""
    return _is_instance(item, "compiled", "CompiledModule")


def prepend_normalisation(wrapped: Any, normalisation: Any) -> Hosted:
    """A wrapped module that first applies a `Normalisation`.

    The step is written in PyTorch, so that it is recorded and converted with the rest.
    """
    from jaxdef.adapters.pytorch.normalised import NormalisedModule

    return wrap_module(NormalisedModule(wrapped._bridge.module, normalisation))


def is_bridge(item: object) -> bool:
    """Whether `item` is the object through which JAX calls a module, which is its `.module`."""
    return _is_instance(item, "bridge", "Bridge")


def graphs_and_weights(
    bridge: Any, shapes: Sequence[tuple[int, ...]], images: np.ndarray
) -> tuple[list[str], Any] | None:
    """What a module computes now, for a cache key: a digest of each graph, and the weights.

    There is one graph for each shape of input in `shapes`. The result is None if the module cannot
    be converted, or if it answers otherwise when it is judged than when it is recorded.
    """
    from jaxdef.adapters.pytorch.compiler import graphs_and_weights

    return graphs_and_weights(bridge, shapes, images)


def __getattr__(name: str) -> Any:
    if name != "TorchModel":
        raise AttributeError(name)
    from jaxdef.adapters.pytorch.model import TorchModel

    return TorchModel
