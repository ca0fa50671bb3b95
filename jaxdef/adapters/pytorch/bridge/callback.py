"""The JAX side of the bridge: a differentiable function that calls the module on the host."""

import math
from collections.abc import Callable
from functools import partial

import jax
from jax import Array

from jaxdef.adapters.hosted import NoGradientError, on_host
from jaxdef.adapters.pytorch.bridge.calling import first_weight
from jaxdef.adapters.pytorch.bridge.dlpack import dlpack_callback, shares_memory
from jaxdef.adapters.pytorch.bridge.runner import Bridge


def exchange_for(bridge: Bridge) -> Callable[..., Array] | None:
    """DLPack if the module is on JAX's GPU, or None to pass arrays through host memory."""
    return dlpack_callback if shares_memory(first_weight(bridge.module).device) else None


def _outputs(bridge: Bridge, key_data: Array, images: Array, keep_graph: bool) -> Array:
    shape = len(images), *bridge.traits(images.shape[1:]).output
    run = partial(bridge.outputs, images.shape[1:], keep_graph=keep_graph)
    return on_host(bridge.host, run, shape, key_data, images, exchange=exchange_for(bridge))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def call_module(bridge: Bridge, key_data: Array, images: Array) -> Array:
    """The module's output. The key seeds the global random generators."""
    return _outputs(bridge, key_data, images, keep_graph=False)


def _forward(bridge: Bridge, key_data: Array, images: Array) -> tuple[Array, tuple[Array, Array]]:
    if cause := bridge.why_no_gradient(images.shape[1:]):
        raise NoGradientError(
            f"the module gives no gradients ({cause}); use auto or a query attack"
        )
    return _outputs(bridge, key_data, images, keep_graph=True), (key_data, images)


def _backward(bridge: Bridge, saved: tuple[Array, Array], cotangent: Array) -> tuple[None, Array]:
    key_data, images = saved
    rows = cotangent.reshape(len(images), math.prod(cotangent.shape[1:]))
    # With `expand_dims`, a Jacobian's many cotangents do not make copies of the images.
    return None, on_host(
        bridge.host,
        partial(bridge.gradient, images.shape[1:]),
        images.shape,
        key_data,
        images,
        rows,
        vmap_method="expand_dims",
        exchange=exchange_for(bridge),
    )


call_module.defvjp(_forward, _backward)
