"""Mixed precision for any JAX function: products in bfloat16, and all else in float32.

This serves training, and searches on an accelerator. On a CPU a search uses the compiler's own
bfloat16 kernels, and `search.bfloat16` decides when.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.interpreter import interpret, perform

T = TypeVar("T")

Precision = Literal["auto", "float32", "bfloat16"]
TrainingPrecision = Literal["float32", "tensorfloat32", "bfloat16"]

# By default, a model with a cheaper forward pass is searched in float32. Its layers are thin, so
# bfloat16 gains only a fifth or so, which the near misses and their program would take back.
LEAST_BFLOAT16_FLOPS = 3e8
# So is a model whose gradient the backward pass changes by more than this share of its length. The
# cosine with the true gradient is then below about 0.96.
MOST_GRADIENT_ERROR = 0.3


def check_precision(name: str, among: Any = Precision) -> None:
    """Refuse a name that the `Literal` type `among` does not list."""
    names = get_args(among)
    if name not in names:
        *others, last = names
        cause = f"no precision is named {name!r}"
        if name in get_args(TrainingPrecision):
            cause = f"{name} is only for training"
        raise InputError(f"{cause}; use {', '.join(others)} or {last}")


def search_precision(training: TrainingPrecision) -> Precision:
    """The precision for an attack inside a training step of this precision."""
    return "float32" if training == "tensorfloat32" else training


def _lowered(operation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """Compute one operation: in bfloat16 if it is a float32 product, and else unchanged."""
    is_product = operation.primitive.name in ("dot_general", "conv_general_dilated")
    if not is_product or any(jnp.result_type(x) != jnp.float32 for x in inputs):
        return perform(operation, inputs)
    halves = [jnp.asarray(x, jnp.bfloat16) for x in inputs]
    # State the precision, or the product's gradient would inherit the surrounding program's.
    quickest = (jax.lax.Precision.DEFAULT,) * 2
    (product,) = perform(operation, halves, precision=quickest, preferred_element_type=None)
    return [product.astype(operation.outvars[0].aval.dtype)]  # type: ignore[attr-defined]


def in_bfloat16(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, with its convolutions and matrix products in bfloat16."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    outputs = interpret(program, jax.tree.leaves(arguments), _lowered, lambda x: x)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


class InBfloat16(Defense):
    """A defense with its products in bfloat16. It serves a search, and never the judge."""

    defense: Defense

    def __call__(self, key: Array, images: Array) -> Verdict:
        return in_bfloat16(type(self.defense).__call__, self.defense, key, images)
