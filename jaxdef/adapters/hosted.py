"""What models that run outside JAX share. They get all lanes as one batch, on the host."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.backend import on_cpu
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError

# JAX would log an error in a callback, and raise a RuntimeError of its own in its place.
_errors: list[BaseException] = []


class NoGradientError(InputError):
    """The model cannot be differentiated."""


class Hosted(Defense):
    def _identity(self) -> Any:
        """Arrays or text that change whenever the model does."""
        raise NotImplementedError

    def _faults(self, image_shape: tuple[int, ...]) -> list[str]:
        """Warnings about what it was seen to do."""
        return []


def hosted_parts(tree: Any) -> list[Hosted]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Hosted))
    return [leaf for leaf in leaves if isinstance(leaf, Hosted)]


def _with_buffers(
    call: Callable[..., np.ndarray], result: Any, *arguments: Array, vmap_method: str
) -> Array:
    """On one core, JAX 0.10's `pure_callback` waits for ever for a thread to copy large inputs."""
    from jax.experimental.buffer_callback import buffer_callback

    def fill(_: Any, output: Any, *inputs: Any) -> None:
        np.asarray(output)[...] = call(*(np.asarray(x).copy() for x in inputs))

    return buffer_callback(fill, result, vmap_method=vmap_method)(*arguments)


def on_host(
    function: Callable[..., np.ndarray],
    shape: tuple[int, ...],
    *arguments: Array,
    vmap_method: str = "broadcast_all",
) -> Array:
    """A float32 array of `shape` from `function`, which gets any vmapped axes in front.

    If it fails, the array is NaN until `raise_from_host` is called.
    """
    ranks = [argument.ndim for argument in arguments]

    def call(*inputs: Array) -> np.ndarray:
        arrays = [np.asarray(x) for x in inputs]
        mapped = (x.shape[: x.ndim - rank] for x, rank in zip(arrays, ranks, strict=True))
        whole = *np.broadcast_shapes(*mapped), *shape
        try:
            if not _errors:
                return np.asarray(function(*arrays), np.float32).reshape(whole)
        except BaseException as error:
            _errors.append(error)
        return np.full(whole, np.nan, np.float32)

    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    callback = _with_buffers if on_cpu() and jax.__version_info__ < (0, 12) else jax.pure_callback
    return callback(call, result, *arguments, vmap_method=vmap_method)


def raise_from_host() -> None:
    """Raise, as itself, whatever a hosted model has raised."""
    if _errors:
        raise _errors.pop()
