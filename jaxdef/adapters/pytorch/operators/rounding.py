"""Running a rule so that it rounds as PyTorch does, after each operation.

XLA multiplies by a divisor's reciprocal, merges constant factors, and fuses products with sums.
That changes only the last bit, but 8-bit pixels lie exactly on the edges of `floor`, of casts and
of comparisons, where the last bit decides a whole level.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxdef.core.rewrite import interpret, perform

_ROUNDED = {"add", "sub", "mul", "div", "sqrt", "integer_pow", "square", "pow", "exp", "log"}


def _rounded_alone(operation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    result: Any = operation.outvars[0].aval
    if operation.primitive.name not in _ROUNDED or result.dtype != jnp.float32:
        return perform(operation, inputs)
    if operation.primitive.name == "div":
        # XLA must see neither a constant nor a broadcast. Adding to the divisor a zero that
        # depends on the dividend gives it the dividend's shape, under `vmap` too.
        dividend = lax.stop_gradient(inputs[0])
        zero = lax.convert_element_type(lax.lt(dividend, dividend), jnp.float32)
        inputs = [inputs[0], lax.optimization_barrier(inputs[1] - zero)]
    (y,) = perform(operation, inputs)
    # The barrier is gone by the time that LLVM fuses products with sums, but a selection stays.
    return [lax.optimization_barrier(jnp.where(jnp.isnan(y), jnp.float32(jnp.nan), y))]


def rounding_each_operation(compute: Callable[[], Any]) -> Any:
    """`compute()`, with barriers that keep XLA from merging or restating its arithmetic."""
    program, shapes = jax.make_jaxpr(compute, return_shape=True)()
    return jax.tree.unflatten(
        jax.tree.structure(shapes), interpret(program, [], _rounded_alone, lambda x: x)
    )
