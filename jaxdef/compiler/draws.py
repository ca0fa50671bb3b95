"""Random draws through our kernel. They equal JAX's own."""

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
from jaxdef.compiler.limits import takes_size

_KIND = "threefry2x32"


def _draw(machine: Machine, result: Any, count: int, keys: Array, starts: Any = 0) -> list[Array]:
    """`count` results for each key, from the counter `starts` on."""
    new_keys, data = result.dtype != np.uint32, jax.random.key_data(keys)
    shape = jnp.broadcast_shapes(keys.shape, jnp.shape(starts))
    sources = jnp.broadcast_to(data, (*shape, 2)), jnp.broadcast_to(jnp.uint32(starts), shape)
    layer = threefry.plan(machine, math.prod(shape), count, new_keys)
    tables = layer.settings(machine, [], len(sources), count), layer.table()
    output = (*result.shape, 2) if new_keys else result.shape
    bits = layer.run(machine, Epilogue(), [(output, np.uint32)], *tables, *sources)[0]
    return [jax.random.wrap_key_data(bits, impl=_KIND) if new_keys else bits]


def as_kernel(operation: JaxprEqn, machine: Machine) -> Callable[..., list[Array]] | None:
    name, params = operation.primitive.name, operation.params
    if name not in ("random_bits", "random_split", "random_fold_in"):
        return None
    keys: Any = operation.invars[0].aval
    result: Any = operation.outvars[0].aval
    usual = jax.config.values["jax_threefry_partitionable"] and str(keys.dtype) == "key<fry>"
    if not usual or params.get("bit_width", 32) != 32 or not takes_size(result.size):
        return None
    return partial(_draw, machine, result, math.prod(params.get("shape", ())))
