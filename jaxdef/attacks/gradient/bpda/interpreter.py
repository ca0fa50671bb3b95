"""Runs a defense's traced program, and applies the rule that suits each operation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxdef.adapters.access import NO_GRADIENT, counts_queries
from jaxdef.adapters.hosted import raising_host_errors
from jaxdef.attacks.gradient.bpda.choices import choice_of, is_negative_index_test, smooth_choice
from jaxdef.attacks.gradient.bpda.control_flow import through_cond, through_scan, through_while
from jaxdef.attacks.gradient.bpda.custom import through_custom
from jaxdef.attacks.gradient.bpda.steps import (
    extreme_of,
    is_mask,
    smooth_step,
    through_callback,
    with_masks_fixed,
)
from jaxdef.attacks.gradient.bpda.values import Value, derived, is_float, soften
from jaxdef.core.defense import Defense
from jaxdef.core.interpreter import interpret, perform

_WITH_BODIES = {
    "scan": through_scan,
    "while": through_while,
    "cond": through_cond,
    "custom_jvp_call": through_custom,
    "custom_vjp_call": through_custom,
}
# Gradients are the same if they differ by less than this share of their norm.
_SAME_GRADIENT = 1e-2


def _run_plain(operation: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """Compute an operation that depends on the image, and whose body, if any, stays closed."""
    name, inputs = operation.primitive.name, with_masks_fixed(operation, inputs)
    outputs = perform(operation, [x.exact for x in inputs])
    if is_negative_index_test(operation, inputs):
        return [Value(outputs[0], from_image=True, never=True)]
    if name == "split" and inputs[0].smooth is not None:
        return [*map(soften, outputs, perform(operation, [inputs[0].as_float()]))]
    values = [derived(exact, inputs) for exact in outputs]
    if not values:
        return []
    smooth = smooth_choice(operation, inputs)
    if smooth is None and len(outputs) == 1:
        smooth = smooth_step(operation, inputs)
    last = values[-1] if smooth is None else soften(outputs[-1], smooth)
    last = last.replace(choice=choice_of(operation, inputs), extreme=extreme_of(operation, inputs))
    return [*values[:-1], last.replace(is_mask=is_mask(operation, inputs))]


def _run_operation(reattach: bool, operation: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """Compute one operation's exact outputs, and give them surrogate derivatives if needed."""
    name, outputs = operation.primitive.name, None
    if name == "stop_gradient" and reattach and inputs[0].from_image:
        return [inputs[0].replace(softened=is_float(inputs[0].exact))]
    if name == "stop_gradient" or not any(x.from_image for x in inputs):
        extreme = extreme_of(operation, inputs)
        return [Value(x, extreme=extreme) for x in perform(operation, [x.exact for x in inputs])]
    if name == "select_n" and inputs[0].never:
        return [inputs[1]]
    if name == "pure_callback":
        outputs = through_callback(operation, inputs)
    elif name in _WITH_BODIES:
        outputs = _WITH_BODIES[name](operation, inputs, partial(_run, reattach))
    return _run_plain(operation, inputs) if outputs is None else outputs


def _run(reattach: bool, program: Any, inputs: Sequence[Value]) -> list[Value]:
    """Run a jaxpr. With `reattach`, derivatives pass through `stop_gradient`."""
    return interpret(program, inputs, partial(_run_operation, reattach), Value)


def _trace(function: Any, key: Array, images: Array, reattach: bool) -> tuple[list[Value], Any]:
    """Run `function` with surrogate derivatives. Returns its output's leaves and structure."""
    call = jax.make_jaxpr(type(function).__call__, return_shape=True)
    program, shapes = call(function, key, images)
    given = [*map(Value, jax.tree.leaves((function, key))), Value(images, from_image=True)]
    outputs = _run(False, program, given)
    # A `stop_gradient` is often deliberate, so it is respected unless it cuts every path.
    if reattach and not any(x.from_image for x in outputs):
        outputs = _run(True, program, given)
    return outputs, jax.tree.structure(shapes)


def with_surrogate_gradients(
    function: Any, key: Array, images: Array, *, reattach: bool = False
) -> Any:
    """A defense's or detector's own answer, with the derivatives in this package's table.

    Derivatives pass through `stop_gradient` only with `reattach`.
    """
    values, structure = _trace(function, key, images, reattach)
    return structure.unflatten(value.exact for value in values)


def _changes_gradient(defense: Defense, image_shape: tuple[int, ...]) -> bool:
    """Whether the surrogate gradient differs from the defense's own, at a random image."""

    @jax.jit
    def both(defense: Defense, images: Array) -> list[Array]:
        def contrast(x: Array, call: Any) -> Array:
            verdict = call(defense, jax.random.key(0), x)
            outputs = jnp.column_stack([verdict.scores, verdict.margins])
            return (outputs * np.cos(np.arange(outputs.shape[1], dtype=np.float32))).sum()

        calls = type(defense).__call__, with_surrogate_gradients
        return [jax.grad(contrast)(images, call) for call in calls]

    image = np.random.default_rng(0).random((1, *image_shape), np.float32)
    try:
        with raising_host_errors(defense):
            own, surrogate = map(np.asarray, both(defense, image))
    except NO_GRADIENT:
        return True
    return not np.linalg.norm(own - surrogate) <= _SAME_GRADIENT * np.linalg.norm(surrogate)


def has_hard_steps(defense: Defense, image_shape: tuple[int, ...]) -> bool:
    """Whether surrogate gradients would differ from the true ones.

    The trace shows this, unless the defense has custom derivatives. Those are often correct, so
    they are tried on one image.
    """
    outputs = jax.eval_shape(
        lambda defense, images: _trace(defense, jax.random.key(0), images, reattach=True)[0],
        defense,
        jax.ShapeDtypeStruct((1, *image_shape), jnp.float32),
    )
    if any(x.softened for x in outputs):
        return True
    is_customised = any(x.customised for x in outputs)
    return is_customised and not counts_queries(defense) and _changes_gradient(defense, image_shape)
