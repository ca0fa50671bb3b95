"""What models that run outside JAX share. They get all lanes as one batch, on the host."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.backend import on_cpu
from jaxdef.core.defense import Defense
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.errors import InputError


class NoGradientError(InputError):
    """The model cannot be differentiated."""


class ModelMemoryError(InputError):
    """The least that the model can be given does not fit its device."""


class Host:
    """Where one model's errors go: to each `raising_host_errors` block that is running it."""

    def __init__(self) -> None:
        self.watchers: dict[int, list[BaseException]] = {}


class Hosted(Defense):
    if TYPE_CHECKING:

        @property
        def _host(self) -> Host: ...

    def _diagnostics(self) -> list[Diagnostic]:
        """What it was seen to do when it was traced."""
        return []

    def _without_softmax(self) -> "Hosted | None":
        """The same model with the logits behind its final softmax as output, if it has one."""
        return None

    def _reattached(self) -> "Hosted | None":
        """The same model with gradients through its `no_grad` and `detach`, if it has any."""
        return None

    def _normalisation(self) -> Any:
        """The `Normalisation` that `normalised` has put inside it, if any."""
        return None

    def _is_published(self) -> bool:
        """Whether it was opened by name, and so normalises as its publisher says."""
        return False


def hosted_parts(tree: Any) -> list[Hosted]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Hosted))
    return [leaf for leaf in leaves if isinstance(leaf, Hosted)]


def with_hosted_replaced(
    defense: Defense, change: Callable[[Hosted], Hosted | None]
) -> Defense | None:
    """The defense with what `change` gives for each hosted part, or None if it gives nothing."""
    changed = {id(part): new for part in hosted_parts(defense) if (new := change(part))}
    if not changed:
        return None
    return jax.tree.map(
        lambda x: changed.get(id(x), x), defense, is_leaf=lambda x: isinstance(x, Hosted)
    )


def _with_buffers(
    call: Callable[..., np.ndarray], result: Any, *arguments: Array, vmap_method: str
) -> Array:
    """On one core, JAX 0.10's `pure_callback` waits for ever for a thread to copy large inputs."""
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
    """A float32 array of `shape` from `function`, which gets any vmapped axes in front.

    If it fails within `raising_host_errors`, the array is NaN. Elsewhere, JAX raises.
    An `exchange` takes the place of `jax.pure_callback`, and chooses the kind of the arrays.
    """
    ranks = [argument.ndim for argument in arguments]

    def answer(function: Callable[..., Any], arrays: list[Any]) -> Any:
        mapped = (x.shape[: x.ndim - rank] for x, rank in zip(arrays, ranks, strict=True))
        whole = *np.broadcast_shapes(*mapped), *shape
        watchers = list(host.watchers.values())
        try:
            if not (watchers and all(watchers)):
                return function(*arrays).reshape(whole)
        except BaseException as error:
            if not watchers:
                raise
            for errors in watchers:
                errors.append(error)
        return np.full(whole, np.nan, np.float32)

    def call(*inputs: Array) -> np.ndarray:
        arrays = [np.asarray(x) for x in inputs]
        return answer(lambda *x: np.asarray(function(*x), np.float32), arrays)

    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    if exchange:
        return exchange(
            lambda *x: answer(function, [*x]), result, *arguments, vmap_method=vmap_method
        )
    callback = _with_buffers if on_cpu() and jax.__version_info__ < (0, 12) else jax.pure_callback
    return callback(call, result, *arguments, vmap_method=vmap_method)


@contextlib.contextmanager
def raising_host_errors(tree: Any) -> Iterator[None]:
    """Raise, as itself, the first error of a hosted model in `tree`. Wait for results inside.

    JAX would log an error in a callback, and raise a RuntimeError of its own in its place.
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
