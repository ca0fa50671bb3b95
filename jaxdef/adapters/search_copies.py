"""Replaces the PyTorch modules and ONNX models in a defense by their JAX forms, for a search."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from jaxdef.adapters.onnx import convert_graphs
from jaxdef.adapters.pytorch import ModulePath, compile_modules

T = TypeVar("T")


def compile_hosted(
    tree: T, call: Callable[..., Any], images: np.ndarray, once_a_run: bool = False
) -> tuple[T, list[ModulePath]]:
    """As `compile_modules`, for ONNX models too."""
    tree, of_graphs = convert_graphs(tree, call, images.shape[1:])
    tree, of_modules = compile_modules(tree, call, images, once_a_run)
    return tree, of_graphs + of_modules
