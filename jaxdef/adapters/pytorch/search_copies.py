"""Replacing the PyTorch modules in a tree by their compiled twins, for the search."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

T = TypeVar("T")


class ModulePath(NamedTuple):
    """How a module is run during the search."""

    name: str
    compiled: bool
    reason: str
    """Why it stays on the bridge; empty if it is compiled."""


def compile_modules(
    tree: T, call: Callable[[T, Array, Array], Any], images: np.ndarray
) -> tuple[T, list[ModulePath]]:
    """The tree with a twin for each `TorchModel` that can have one, and a path for each module.

    `call(tree, key, batch)` is traced on a batch of one image, to learn what each module is given.
    The twins are checked on `images`, a few in float32; if there are none, on noise of their shape.
    """
    # Until its module is imported, no tree can hold a TorchModel.
    if "jaxdef.adapters.pytorch.model" not in sys.modules:
        return tree, []
    from jaxdef.adapters.pytorch.compiler import compile_module
    from jaxdef.adapters.pytorch.graph import UntraceableError
    from jaxdef.adapters.pytorch.model import TorchModel, Watched, Watcher

    def replace(change: Callable[[TorchModel], Any]) -> T:
        return jax.tree.map(lambda x: change(x) if is_model(x) else x, tree, is_leaf=is_model)

    def is_model(node: Any) -> bool:
        return isinstance(node, TorchModel)

    models = {x._bridge: x for x in jax.tree.leaves(tree, is_leaf=is_model) if is_model(x)}
    if not models:
        return tree, []
    watchers = {bridge: Watcher() for bridge in models}
    watched = replace(lambda model: Watched(model._bridge, watchers[model._bridge]))
    batch = jax.ShapeDtypeStruct((1, *images.shape[1:]), jnp.float32)
    jax.eval_shape(lambda tree, x: call(tree, jax.random.key(0), x), watched, batch)

    twins, paths = {}, []
    for bridge, model in models.items():
        try:
            if not watchers[bridge].shapes:
                raise UntraceableError("it is not called on the images")
            twins[bridge] = compile_module(bridge, watchers[bridge].shapes, np.asarray(images))
            paths.append(ModulePath(model.name, True, ""))
        except UntraceableError as error:
            paths.append(ModulePath(model.name, False, str(error)))
    return replace(lambda model: twins.get(model._bridge, model)), paths
