"""Runs JAX's random primitives through the Threefry kernel, which gives the same bits."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxdef.compiler.kernels import threefry
from jaxdef.compiler.kernels.epilogue import Epilogue
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.limits import supports_size


def _draw(machine: Machine, result: Any, count: int, keys: Array, starts: Any = 0) -> list[Array]:
    """Hash `count` counters with each key, giving bits or new keys as the aval `result` asks.

    The counters begin at `starts`, which is the data of a `fold_in`, and otherwise 0.
    """
    makes_keys = result.dtype != np.uint32
    key_data = jax.random.key_data(keys)
    shape = jnp.broadcast_shapes(keys.shape, jnp.shape(starts))
    sources = jnp.broadcast_to(key_data, (*shape, 2)), jnp.broadcast_to(jnp.uint32(starts), shape)
    plan = threefry.plan(machine, math.prod(shape), count, makes_keys)
    settings = plan.settings(machine, [], len(sources), count)
    output = (*result.shape, 2) if makes_keys else result.shape
    bits = plan.run(machine, Epilogue(), [(output, np.uint32)], settings, plan.table(), *sources)[0]
    return [jax.random.wrap_key_data(bits, impl="threefry2x32") if makes_keys else bits]


def as_kernel(equation: JaxprEqn, machine: Machine) -> Callable[..., list[Array]] | None:
    """A function that evaluates the equation with the kernel, or None if the kernel cannot."""
    if equation.primitive.name not in ("random_bits", "random_split", "random_fold_in"):
        return None
    keys: Any = equation.invars[0].aval
    result: Any = equation.outvars[0].aval
    is_default = jax.config.values["jax_threefry_partitionable"] and str(keys.dtype) == "key<fry>"
    if is_default and equation.params.get("bit_width", 32) == 32 and supports_size(result.size):
        return partial(_draw, machine, result, math.prod(equation.params.get("shape", ())))
    return None
