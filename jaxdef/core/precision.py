"""Mixed precision for any JAX function: products in bfloat16, and all else in float32."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.rewrite import interpret, perform

T = TypeVar("T")

Precision = Literal["float32", "bfloat16"]


def check_precision(name: str) -> None:
    if name not in get_args(Precision):
        raise InputError(f"no precision is named {name!r}; use float32 or bfloat16")


def _lowered(operation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    is_product = operation.primitive.name in ("dot_general", "conv_general_dilated")
    if not is_product or any(jnp.result_type(x) != jnp.float32 for x in inputs):
        return perform(operation, inputs)
    halves = [jnp.asarray(x, jnp.bfloat16) for x in inputs]
    (product,) = perform(operation, halves, precision=None, preferred_element_type=None)
    return [product.astype(operation.outvars[0].aval.dtype)]  # type: ignore[attr-defined]


def in_bfloat16(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, with its convolutions and matrix products in bfloat16."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    outputs = interpret(program, jax.tree.leaves(arguments), _lowered, lambda x: x)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


class InBfloat16(Defense):
    defense: Defense

    def __call__(self, key: Array, images: Array) -> Verdict:
        return in_bfloat16(type(self.defense).__call__, self.defense, key, images)
