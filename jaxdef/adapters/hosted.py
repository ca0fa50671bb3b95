"""The base of models that run outside JAX, such as a `BlackBox` or a PyTorch module.

A compiled program calls such a "hosted" model through a host callback, with all of its lanes as one
batch. This module makes that call, and carries the model's exceptions back to the caller.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.defense import Defense
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.errors import InputError
from jaxdef.core.runtime.backend import on_cpu
from jaxdef.core.runtime.cpu_backend import start_cpu_backend


class NoGradientError(InputError):
    """The model cannot be differentiated."""


class ModelMemoryError(InputError):
    """Even the smallest batch does not fit in the memory of the model's device."""


class Host:
    """Passes one hosted model's errors to each `raising_host_errors` block that is running it."""

    def __init__(self) -> None:
        # The list of errors of each active block, by the list's id.
        self.watchers: dict[int, list[BaseException]] = {}


class Hosted(Defense):
    """A defense that calls out of JAX. Subclasses override the hooks that apply to them."""

    if TYPE_CHECKING:

        @property
        def _host(self) -> Host: ...

    def _diagnostics(self) -> list[Diagnostic]:
        """The problems that were found in the model when it was traced."""
        return []

    def _without_softmax(self) -> "Hosted | None":
        """The same model with the logits behind its final softmax as output, if it has one."""
        return None

    def _batch_function(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray] | None:
        """What gives its logits for a batch's key data and images without JAX, if anything can."""
        return None

    def _normalisation(self) -> Any:
        """The `Normalisation` that `normalised` has put inside it, if any."""
        return None

    def _weights(self) -> list[np.ndarray]:
        """The weights that it reads from a file, by which a checkpoint can recognise it."""
        return []

    def _is_published(self) -> bool:
        """Whether it was opened by name, and so normalises as its publisher says."""
        return False


def hosted_parts(tree: Any) -> list[Hosted]:
    """The hosted models anywhere inside a tree."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Hosted))
    return [leaf for leaf in leaves if isinstance(leaf, Hosted)]


def with_hosted_replaced(
    defense: Defense, change: Callable[[Hosted], Hosted | None]
) -> Defense | None:
    """Replace each hosted part for which `change` returns one. None if no part is replaced."""
    replacements = {id(part): change(part) for part in hosted_parts(defense)}
    changed = {address: new for address, new in replacements.items() if new is not None}
    if not changed:
        return None
    return jax.tree.map(
        lambda x: changed.get(id(x), x), defense, is_leaf=lambda x: isinstance(x, Hosted)
    )


def _buffer_callback(
    call: Callable[..., np.ndarray], result: Any, *arguments: Array, vmap_method: str
) -> Array:
    """A substitute for `jax.pure_callback`, which on one core deadlocks on large inputs.

    In JAX 0.10 it waits for a second thread to copy them.
    """
    from jax.experimental.buffer_callback import buffer_callback

    def fill(_: Any, output: Any, *inputs: Any) -> None:
        np.asarray(output)[...] = call(*(np.asarray(x).copy() for x in inputs))

    return buffer_callback(fill, result, vmap_method=vmap_method)(*arguments)


def on_host(
    host: Host,
    function: Callable[..., Any],
    shape: tuple[int, ...],
    *arguments: Array,
    vmap_method: str = "broadcast_all",
    exchange: Callable[..., Array] | None = None,
) -> Array:
    """Call a Python function from inside a JAX program, and return its float32 result.

    If the function fails inside `raising_host_errors`, the result is NaN and that block raises the
    error. Anywhere else, JAX raises an error of its own.

    Args:
        host: where the function's errors go.
        function: takes the arguments as NumPy arrays, with any vmapped axes in front.
        shape: of the result, without the vmapped axes.
        arguments: the arrays to pass.
        vmap_method: as in `jax.pure_callback`.
        exchange: a replacement for `jax.pure_callback`, which may pass arrays other than NumPy's.
    """
    ranks = [argument.ndim for argument in arguments]

    def answer(function: Callable[..., Any], arrays: list[Any]) -> Any:
        mapped = (x.shape[: x.ndim - rank] for x, rank in zip(arrays, ranks, strict=True))
        batched_shape = *np.broadcast_shapes(*mapped), *shape
        watchers = list(host.watchers.values())
        try:
            # Once every watcher has an error, the results will be discarded, so skip the call.
            if not (watchers and all(watchers)):
                return function(*arrays).reshape(batched_shape)
        except BaseException as error:
            if not watchers:
                raise
            for errors in watchers:
                errors.append(error)
        return np.full(batched_shape, np.nan, np.float32)

    def call(*inputs: Array) -> np.ndarray:
        arrays = [np.asarray(x) for x in inputs]
        return answer(lambda *x: np.asarray(function(*x), np.float32), arrays)

    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    if exchange:
        return exchange(
            lambda *x: answer(function, [*x]), result, *arguments, vmap_method=vmap_method
        )
    start_cpu_backend()
    callback = (
        _buffer_callback if on_cpu() and jax.__version_info__ < (0, 12) else jax.pure_callback
    )
    return callback(call, result, *arguments, vmap_method=vmap_method)


@contextlib.contextmanager
def raising_host_errors(tree: Any) -> Iterator[None]:
    """When the block ends, re-raise the first error of any hosted model in `tree`.

    JAX would only log an error from a callback, and raise a RuntimeError in its place. Since JAX
    runs programs asynchronously, the block must wait for its results before it ends.
    """
    errors: list[BaseException] = []
    hosts = {part._host for part in hosted_parts(tree)}
    for host in hosts:
        host.watchers[id(errors)] = errors
    try:
        yield
    finally:
        for host in hosts:
            del host.watchers[id(errors)]
        if errors:
            raise errors[0]
