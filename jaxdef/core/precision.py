"""Mixed precision for any JAX function: products in bfloat16 or TF32, and all else in float32.

This serves training, and searches on an accelerator. On a CPU a search uses the compiler's own
bfloat16 kernels. `search.reduced_precision` decides when a search does either.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.interpreter import interpret, perform
from jaxdef.core.pytree import static

T = TypeVar("T")

TrainingPrecision = Literal["float32", "tensorfloat32", "bfloat16"]
Precision = Literal["auto", TrainingPrecision]

# By default, a model with a cheaper forward pass is searched in float32. Its layers are thin, so
# less precision gains little, which the near misses and the longer compiling would take back.
LEAST_ROUNDED_FLOPS = 3e8
# So is a model whose gradient the backward pass changes by more than this share of its length. The
# cosine with the true gradient is then below about 0.96.
MOST_GRADIENT_ERROR = 0.3
# A convolution of no more channels than this is taken to read the image.
_IMAGE_CHANNELS = 4


def check_precision(name: str, among: Any = Precision) -> None:
    """Refuse a name that the `Literal` type `among` does not list."""
    names = get_args(among)
    if name not in names:
        *others, last = names
        raise InputError(f"no precision is named {name!r}; use {', '.join(others)} or {last}")


def _reads_image(operation: JaxprEqn) -> bool:
    """Whether this is a first convolution. Rounding its pixels would erase a small change."""
    if operation.primitive.name != "conv_general_dilated":
        return False
    images: Any = operation.invars[0].aval
    return images.shape[operation.params["dimension_numbers"].lhs_spec[1]] <= _IMAGE_CHANNELS


def _rounded(precision: Precision, operation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """Compute one operation: in this precision if it is a float32 product, and else unchanged."""
    is_product = operation.primitive.name in ("dot_general", "conv_general_dilated")
    is_float32 = is_product and all(jnp.result_type(x) == jnp.float32 for x in inputs)
    if not is_float32 or _reads_image(operation):
        return perform(operation, inputs)
    # State the precision, or the product's gradient would inherit the surrounding program's.
    if precision == "tensorfloat32":
        return perform(operation, inputs, precision=(jax.lax.Precision.HIGH,) * 2)
    halves = [jnp.asarray(x, jnp.bfloat16) for x in inputs]
    quickest = (jax.lax.Precision.DEFAULT,) * 2
    (product,) = perform(operation, halves, precision=quickest, preferred_element_type=None)
    return [product.astype(operation.outvars[0].aval.dtype)]  # type: ignore[attr-defined]


def with_products_in(precision: Precision, function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, with its convolutions and matrix products in bfloat16 or TF32."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    leaves = jax.tree.leaves(arguments)
    outputs = interpret(program, leaves, partial(_rounded, precision), lambda x: x)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


class Rounded(Defense):
    """A defense with its products in bfloat16 or TF32. It serves a search, and never the judge."""

    defense: Defense
    precision: Precision = static()

    def __call__(self, key: Array, images: Array) -> Verdict:
        call = type(self.defense).__call__
        return with_products_in(self.precision, call, self.defense, key, images)
