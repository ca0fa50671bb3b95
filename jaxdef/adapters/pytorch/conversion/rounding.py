"""Makes the arithmetic between the image and a hard step round exactly as it does in PyTorch.

XLA multiplies by a divisor's reciprocal, merges constant factors, and fuses multiplications with
additions. That changes only the last bit. But 8-bit pixels lie exactly on the edges of `floor`, of
casts and of comparisons, where the last bit decides a whole level.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxdef.adapters.pytorch.graph import Node, Value, needed_for, values_in
from jaxdef.core.interpreter import interpret, perform
from jaxdef.core.runtime.backend import on_cpu

# The ATen operators whose float results are discontinuous.
_HARD_STEPS = {
    *("floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "fmod", "remainder"),
    *("floor_divide", "threshold", "hardshrink"),
}
_PRODUCTS = {"convolution", "linear", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"}
# The JAX primitives that XLA might merge with their neighbours.
_ROUNDED = {"add", "sub", "mul", "div", "sqrt", "integer_pow", "square", "pow", "exp", "log"}


def _is_hard_step(node: Node, used: set[Value]) -> bool:
    """Whether the node is discontinuous, as is any whose integer or boolean result is used."""
    discrete = any(x.value in used and x.dtype.kind in "biu" for x in node.results)
    rounds = dict(node.options).get("rounding_mode") is not None
    return discrete or rounds or node.operator in _HARD_STEPS


def values_to_round_exactly(nodes: Sequence[Node], used: set[Value]) -> set[Value]:
    """The results of the hard steps on the pixels, and of all the arithmetic that leads to them.

    A hard step after a convolution or matrix product is left out. No two libraries add up a product
    in the same order, so its input could not be matched anyway.
    """
    after_product: set[Value] = set()
    steps = []
    for node in nodes:
        results = [result.value for result in node.results]
        if node.operator in _PRODUCTS or not after_product.isdisjoint(values_in(node.arguments)):
            after_product.update(results)
        elif _is_hard_step(node, used):
            steps += results
    return needed_for(nodes, steps)[1]


def _halves(x: Array) -> tuple[Array, Array]:
    """Two numbers of 12 bits that add up to `x`. The product of two such numbers is exact."""
    bits = lax.bitcast_convert_type(x, jnp.uint32) & jnp.uint32(0xFFFFF000)
    high = lax.bitcast_convert_type(bits, jnp.float32)
    return high, x - high


def nearest_quotient(estimate: Array, dividend: Any, divisor: Any) -> Array:
    """The float32 that is nearest to `dividend / divisor`, from one that is a few bits off."""
    quotient, remainder, divisor = (
        lax.stop_gradient(jnp.asarray(x, jnp.float32)) for x in (estimate, dividend, divisor)
    )
    for one, other in itertools.product(_halves(quotient), _halves(divisor)):
        remainder -= one * other
    correction = remainder / divisor
    return jnp.where(jnp.isfinite(correction) & (correction != 0), estimate + correction, estimate)


def _rounded_alone(operation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """Evaluate one equation behind barriers, so that XLA rounds its result to float32."""
    result: Any = operation.outvars[0].aval
    if operation.primitive.name not in _ROUNDED or result.dtype != jnp.float32:
        return perform(operation, inputs)
    if operation.primitive.name == "div":
        # XLA would multiply by the reciprocal of a constant or a broadcast. So subtract from the
        # divisor a zero that depends on the dividend, and has its shape even under `vmap`.
        dividend = lax.stop_gradient(inputs[0])
        zero = lax.convert_element_type(lax.lt(dividend, dividend), jnp.float32)
        inputs = [inputs[0], lax.optimization_barrier(inputs[1] - zero)]
    (y,) = perform(operation, inputs)
    if operation.primitive.name == "div" and not on_cpu():  # There, XLA's division is approximate.
        y = nearest_quotient(y, *inputs)
    # XLA drops the barrier before LLVM forms fused multiply-adds. This select, which changes no
    # value, survives and prevents them.
    return [lax.optimization_barrier(jnp.where(jnp.isnan(y), jnp.float32(jnp.nan), y))]


def with_exact_rounding(compute: Callable[[], Any]) -> Any:
    """`compute()`, with barriers that keep XLA from merging or restating its arithmetic."""
    program, shapes = jax.make_jaxpr(compute, return_shape=True)()
    results = interpret(program, [], _rounded_alone, lambda x: x)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
