"""Replaces each PyTorch module inside a defense by its compiled form, for the search.

This file is imported whether or not PyTorch is installed, so it imports the rest only when needed.
"""

import collections
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

T = TypeVar("T")


class ModulePath(NamedTuple):
    """Whether the search runs a module compiled to JAX, or in PyTorch over the bridge."""

    name: str
    compiled: bool
    reason: str
    """Why it could not be compiled, or an empty string."""
    runtime: str = "PyTorch"
    """What runs the model as it was given. An ONNX model has a path too."""
    drawback: str = "is slower"
    """Of a search in that runtime."""
    is_approximate: bool = False
    """Whether the copy rounds unlike the model anyway, so that no rewrite can spoil it."""
    has_fragile_gradient: bool = False
    """Whether the rounding in a bfloat16 search's backward pass would turn its gradient."""


def _is_model(node: Any) -> bool:
    return isinstance(node, sys.modules["jaxdef.adapters.pytorch.model"].TorchModel)


def _replaced(tree: T, change: Callable[[Any], Any]) -> T:
    return jax.tree.map(lambda x: change(x) if _is_model(x) else x, tree, is_leaf=_is_model)


def input_shapes(
    tree: T, call: Callable[[T, Array, Array], Any], image_shape: tuple[int, ...]
) -> dict[Any, set[tuple[int, ...]]]:
    """The shapes of input that `call(tree, key, batch)` gives to each module, by its bridge."""
    from jaxdef.adapters.pytorch.model import ShapeLog, ShapeRecordingModel

    logs: dict[Any, ShapeLog] = collections.defaultdict(ShapeLog)
    logging_tree = _replaced(tree, lambda x: ShapeRecordingModel(x._bridge, logs[x._bridge]))
    batch = jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
    jax.eval_shape(lambda tree, x: call(tree, jax.random.key(0), x), logging_tree, batch)
    return {bridge: log.shapes for bridge, log in logs.items()}


def compile_modules(
    tree: T, call: Callable[[T, Array, Array], Any], images: np.ndarray, once_a_run: bool = False
) -> tuple[T, list[ModulePath]]:
    """Compile each wrapped PyTorch module in a pytree, where that is possible.

    Args:
        tree: a defense, a detector, or any other pytree.
        call: `call(tree, key, batch)` is traced on a batch of one image, to learn the shapes of the
            inputs that each module is given.
        images: a few float32 images on which to verify the compiled modules. If the array is empty,
            noise of the images' shape is used.
        once_a_run: trust a recording that was made since the latest `refresh_model`.

    Returns:
        The tree with the modules replaced, and a `ModulePath` for each module.
    """
    # Until its module is imported, no tree can hold a TorchModel.
    if "jaxdef.adapters.pytorch.model" not in sys.modules:
        return tree, []
    from jaxdef.adapters.pytorch.graph import UntraceableError
    from jaxdef.adapters.pytorch.pipeline import compile_module, has_fragile_gradient

    models = {x._bridge: x for x in jax.tree.leaves(tree, is_leaf=_is_model) if _is_model(x)}
    if not models:
        return tree, []
    shapes = input_shapes(tree, call, images.shape[1:])
    compiled, paths = {}, []
    for bridge, model in models.items():
        try:
            if not shapes[bridge]:
                raise UntraceableError("it is not called on the images")
            compiled[bridge] = compile_module(
                bridge, shapes[bridge], np.asarray(images), once_a_run
            )
            is_fragile = has_fragile_gradient(bridge, shapes[bridge])
            paths.append(ModulePath(model.name, True, "", has_fragile_gradient=is_fragile))
        except UntraceableError as error:
            paths.append(ModulePath(model.name, False, str(error)))
    return _replaced(tree, lambda model: compiled.get(model._bridge, model)), paths
