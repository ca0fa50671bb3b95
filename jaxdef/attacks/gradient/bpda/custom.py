"""Chooses between a function's custom derivative and the derivative of its forward pass.

A custom derivative may mislead an attack, as one that is zero or blurred does. It may also help,
as a straight-through estimator does, or avoid an overflow. So the backward pass computes both,
takes a trial step along each, and keeps the custom one only if its step gains more.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxdef.adapters.access import NO_GRADIENT
from jaxdef.attacks.gradient.bpda.values import Run, Value, derived, is_float
from jaxdef.core.interpreter import perform

# The trial step, as a share of the input's standard deviation. On images it is about 6/255.
_TRIAL_STEP = 0.1
_LIBRARIES = Path(jax.__file__).parent, Path(__file__).parents[3]

Function = Callable[[list[Array], list[Value]], list[Array]]


def _is_from_library(operation: JaxprEqn) -> bool:
    """Whether JAX or jaxdef defines both the function and its derivative, as for `relu`."""
    rule = operation.params.get("jvp_jaxpr_fun") or operation.params.get("bwd")
    parts: list[Any] = [operation.params["call_jaxpr"].jaxpr, rule]
    files = [x.debug_info.func_filename for x in parts if hasattr(x, "debug_info")]
    return all(file and any(map(Path(file).is_relative_to, _LIBRARIES)) for file in files)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_better_derivative(
    custom: Function, opened: Function, varied: list[Array], inputs: list[Value]
) -> list[Array]:
    """`custom(varied, inputs)`, with the better of its own derivative and `opened`'s."""
    return custom(varied, inputs)


def _forward(custom: Function, opened: Function, *arguments: Any) -> tuple[list[Array], Any]:
    return custom(*arguments), arguments


def _backward(
    custom: Function, opened: Function, saved: Any, cotangents: list[Array]
) -> tuple[list[Array], None]:
    varied, inputs = saved

    def gradient(function: Function) -> list[Array]:
        return jax.vjp(lambda x: function(x, inputs), varied)[1](cotangents)[0]

    def height(gradients: list[Array]) -> Array:
        """The linearised loss after a trial step along the gradient's signs."""
        stepped = [
            x + _TRIAL_STEP * jnp.where(x.std() > 0, x.std(), 1) * jnp.sign(slope)
            for x, slope in zip(varied, gradients, strict=True)
        ]
        return jnp.stack([*map(jnp.vdot, cotangents, custom(stepped, inputs))]).sum()

    given, own = gradient(custom), gradient(opened)
    size = jnp.stack([jnp.abs(x).sum() for x in own]).sum()
    keeps_given = ~jnp.isfinite(size) | (size == 0) | (height(given) > height(own))
    return [jnp.where(keeps_given, *pair) for pair in zip(given, own, strict=True)], None


_with_better_derivative.defvjp(_forward, _backward)


def _is_differentiable(function: Function, varied: list[Array], inputs: list[Value]) -> bool:
    def pull_back(varied: list[Array]) -> Any:
        outputs, backward = jax.vjp(lambda x: function(x, inputs), varied)
        return backward(outputs)

    try:
        jax.eval_shape(pull_back, varied)
    except NO_GRADIENT:
        return False
    return True


def through_custom(operation: JaxprEqn, inputs: list[Value], run: Run) -> list[Value] | None:
    """The outputs of a `custom_jvp` or `custom_vjp` call; None if it can run as it is."""
    if _is_from_library(operation):
        return None
    body = operation.params["call_jaxpr"]
    places = [i for i, x in enumerate(inputs) if x.from_image and is_float(x.exact)]
    varied = [inputs[i].exact for i in places]
    gives_float = [jnp.issubdtype(x.dtype, jnp.floating) for x in body.out_avals]

    def merged(varied: list[Array], inputs: list[Value]) -> list[Value]:
        changed = dict(zip(places, varied, strict=True))
        return [x.replace(exact=changed.get(i, x.exact)) for i, x in enumerate(inputs)]

    def custom(varied: list[Array], inputs: list[Value]) -> list[Array]:
        return [*filter(is_float, perform(operation, [x.exact for x in merged(varied, inputs)]))]

    def opened(varied: list[Array], inputs: list[Value]) -> list[Array]:
        return [x.exact for x in run(body, merged(varied, inputs)) if is_float(x.exact)]

    if not _is_differentiable(opened, varied, inputs):
        return None
    # A custom derivative has nothing to offer to integers, or if JAX cannot use it in reverse.
    if not (varied and any(gives_float)):
        return run(body, inputs)
    if not _is_differentiable(custom, varied, inputs):
        return [x.replace(softened=is_float(x.exact)) for x in run(body, inputs)]
    floats = iter(_with_better_derivative(custom, opened, varied, inputs))
    others = [] if all(gives_float) else run(body, inputs)
    return [
        derived(next(floats), inputs).replace(customised=True) if is_float_output else others[i]
        for i, is_float_output in enumerate(gives_float)
    ]
