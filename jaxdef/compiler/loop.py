"""A loop whose step is rewritten even inside a user's own `jit`, `vmap` or `shard_map`.

It is a primitive, because only its lowering knows the platform and sees the batched step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray, eval_jaxpr
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import batching, mlir

from jaxdef.compiler.layers import perform_channels_last
from jaxdef.compiler.program import Program, type_of
from jaxdef.core.rewrite import interpret

T = TypeVar("T")
# Its operands are the weights, the other arguments and the carry, which starts with `finished`.
_loop = Primitive("until_finished")
_loop.multiple_results = True


def _repeat(step: Callable[[list[Array]], Sequence[Array]], carry: Any, once: bool) -> list[Array]:
    if once:
        return list(step(carry))
    return jax.lax.while_loop(lambda x: ~x[0].all(), lambda x: list(step(x)), list(carry))


def _as_traced(*operands: Array, body: ClosedJaxpr, once: bool, **_: Any) -> list[Array]:
    start = len(operands) - len(body.out_avals)
    step = partial(eval_jaxpr, body.jaxpr, body.consts, *operands[:start])
    return _repeat(lambda carry: step(*carry), operands[start:], once)


def _on_any_cpu(*operands: Array, body: ClosedJaxpr, once: bool, **_: Any) -> list[Array]:
    def step(carry: list[Array]) -> list[Array]:
        return interpret(body, [*operands[:start], *carry], perform_channels_last, lambda x: x)

    start = len(operands) - len(body.out_avals)
    return _repeat(step, operands[start:], once)


def _rewritten(program: Program, *operands: Array, weights: int, once: bool, **_: Any) -> Any:
    start = len(operands) - len(program.result_types)
    step = partial(program, program.prepare_in_trace(operands[:weights]), operands[weights:start])
    return _repeat(step, operands[start:], once)


def _lower(function: Callable[..., Any], context: Any, *operands: Any, **params: Any) -> Any:
    """The step was traced on bare shapes, as if outside any `shard_map`."""
    bare = [
        [ShapedArray(x.shape, x.dtype) for x in xs] for xs in (context.avals_in, context.avals_out)
    ]
    context = context.replace(avals_in=bare[0], avals_out=bare[1])
    return mlir.lower_fun(partial(function, **params))(context, *operands)


def _is_partitioned(axes: Any) -> bool:
    """XLA cannot split a kernel's call, so each device would compute all of it."""
    if isinstance(axes, mlir.SPMDAxisContext):
        return any(n > 1 and x not in axes.manual_axes for x, n in axes.mesh.shape.items())
    return getattr(axes, "num_devices", 1) > 1


def _lower_for_cpu(context: Any, *operands: Any, **params: Any) -> Any:
    module, body = context.module_context, params["body"]
    # Kernels exist only in the process that generated them.
    leaves_process = module.lowering_parameters.for_export
    if not params["rewrite"] or leaves_process or _is_partitioned(module.axis_context):
        return _lower(_on_any_cpu, context, *operands, **params)
    program = Program(body, params["weights"], [*map(type_of, body.out_avals)], rewrite=True)
    return _lower(partial(_rewritten, program), context, *operands, **params)


def _batched(_: Any, operands: Any, axes: Any, *, body: ClosedJaxpr, **params: Any) -> Any:
    """Finished rows keep their state, so all may go on until the last has finished."""
    if all(axis is None for axis in axes):
        return _loop.bind(*operands, body=body, **params), [None] * len(body.out_avals)
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    start = len(operands) - len(body.out_avals)
    mapped = [None if axis is None and i < start else 0 for i, axis in enumerate(axes)]
    operands = [
        x if wanted is None else batching.bdim_at_front(x, axis, size)
        for x, axis, wanted in zip(operands, axes, mapped, strict=True)
    ]
    step = jax.vmap(partial(eval_jaxpr, body.jaxpr, body.consts), tuple(mapped))
    body = jax.make_jaxpr(step)(*map(type_of, operands))
    return _loop.bind(*operands, body=body, **params), [0] * len(body.out_avals)


_loop.def_impl(_as_traced)
_loop.def_abstract_eval(lambda *operands, body, **_: operands[-len(body.out_avals) :])
batching.fancy_primitive_batchers[_loop] = _batched
mlir.register_lowering(_loop, partial(_lower, _as_traced))
mlir.register_lowering(_loop, _lower_for_cpu, "cpu")


def _varying(values: Any) -> frozenset[Any]:
    """The axes of a surrounding `shard_map` along which any of these differ."""
    types = (jax.typeof(x) for x in jax.tree.leaves(values))
    return frozenset().union(*(x.manual_axis_type.varying for x in types if hasattr(x, "mat")))


def _vary(axes: frozenset[Any], x: Array) -> Array:
    missing = axes - _varying(x)
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x


def until_finished(
    step: Callable[[Any, Any, T], tuple[T, Array]],
    weights: Any,
    arguments: Any,
    state: T,
    finished: Array,
    *,
    once: bool = False,
    rewrite: bool = True,
) -> T:
    """Repeat `state, finished = step(weights, arguments, state)` until all have finished.

    A step must leave finished rows as they are. No gradient flows through the loop. `once` says
    that one step is known to finish them all.
    """
    given, given_form = jax.tree.flatten((weights, arguments))
    carry, form = jax.tree.flatten((finished, state))

    def flat_step(given: list[Array], carry: list[Array]) -> list[Array]:
        weights, arguments = jax.tree.unflatten(given_form, given)
        state = jax.tree.unflatten(form, carry)[1]
        return jax.tree.leaves(step(weights, arguments, state)[::-1])

    while True:  # A step may widen a type, as when a count turns float.
        traced = jax.make_jaxpr(flat_step)(*jax.tree.map(type_of, (given, carry)))
        pairs = list(zip(carry, traced.out_avals, strict=True))
        if all(x.dtype == after.dtype for x, after in pairs):
            break
        carry = [x if x.dtype == after.dtype else x.astype(after.dtype) for x, after in pairs]

    axes = _varying((given, carry, traced.consts))
    carry = [_vary(axes, x) for x in carry]
    if traced.effects or _varying(traced.consts):  # Only JAX's own loop can keep track of these.
        carry = _repeat(lambda x: jax.lax.stop_gradient(flat_step(given, x)), carry, once)
        return jax.tree.unflatten(form, carry)[1]

    # What the model closes over joins its weights.
    count = len(traced.consts)
    operands = jax.lax.stop_gradient([*map(jnp.asarray, traced.consts), *given, *carry])
    body = jax.make_jaxpr(lambda *x: eval_jaxpr(traced.jaxpr, x[:count], *x[count:]))(
        *map(type_of, operands)
    )
    count += len(jax.tree.leaves(weights))
    carry = _loop.bind(*operands, body=body, weights=count, once=once, rewrite=rewrite)
    return jax.tree.unflatten(form, carry)[1]
