"""`until_finished`, a `while_loop` whose body goes through the compiler.

`jaxdef.perturb` runs inside a user's own `jit`, `vmap` or `shard_map`, and a compiled `Program`
cannot be vmapped. So the loop is a JAX primitive that holds its body as a jaxpr, and compiles it
only when it is lowered. By then the platform is known and every `vmap` has been applied. The
weights may be tracers, so they are folded and packed at each call, ahead of the loop.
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

from jaxdef.compiler.channels_last import perform_channels_last
from jaxdef.compiler.program import Program, type_of
from jaxdef.core.interpreter import interpret

T = TypeVar("T")
# The primitive's operands are the weights, the other arguments, and the carry, whose first array is
# `finished`. Its `body` takes them all, and returns the next carry.
_loop = Primitive("until_finished")
_loop.multiple_results = True


def _repeat(step: Callable[[list[Array]], Sequence[Array]], carry: Any, once: bool) -> list[Array]:
    """Apply `step` until the first array of the carry is all true, or just once."""
    if once:
        return list(step(carry))
    return jax.lax.while_loop(lambda x: ~x[0].all(), lambda x: list(step(x)), list(carry))


def _run_as_traced(*operands: Array, body: ClosedJaxpr, once: bool, **_: Any) -> list[Array]:
    """The loop with its body unchanged, for accelerators and for eager calls."""
    start = len(operands) - len(body.out_avals)
    step = partial(eval_jaxpr, body.jaxpr, body.consts, *operands[:start])
    return _repeat(lambda carry: step(*carry), operands[start:], once)


def _run_channels_last(*operands: Array, body: ClosedJaxpr, once: bool, **_: Any) -> list[Array]:
    """The loop on a CPU without kernels, with convolutions in XLA's fast layout."""

    def step(carry: list[Array]) -> list[Array]:
        return interpret(body, [*operands[:start], *carry], perform_channels_last, lambda x: x)

    start = len(operands) - len(body.out_avals)
    return _repeat(step, operands[start:], once)


def _run_compiled(program: Program, *operands: Array, weights: int, once: bool, **_: Any) -> Any:
    """The loop on a CPU, with the compiled program as its body."""
    start = len(operands) - len(program.result_types)
    step = partial(program, program.prepare_in_trace(operands[:weights]), operands[weights:start])
    return _repeat(step, operands[start:], once)


def _lower(function: Callable[..., Any], context: Any, *operands: Any, **params: Any) -> Any:
    """Lower the primitive as one of the `_run_*` functions.

    The types are stripped of `shard_map`'s axes, because the body was traced without them.
    """
    context = context.replace(
        avals_in=[ShapedArray(x.shape, x.dtype) for x in context.avals_in],
        avals_out=[ShapedArray(x.shape, x.dtype) for x in context.avals_out],
    )
    return mlir.lower_fun(partial(function, **params))(context, *operands)


def _is_partitioned(axes: Any) -> bool:
    """Whether XLA will split the program over devices. It cannot split a kernel call."""
    if isinstance(axes, mlir.SPMDAxisContext):
        return any(n > 1 and x not in axes.manual_axes for x, n in axes.mesh.shape.items())
    return getattr(axes, "num_devices", 1) > 1


def _lower_for_cpu(context: Any, *operands: Any, **params: Any) -> Any:
    """Compile the body, unless kernels cannot be used in this program."""
    module, body = context.module_context, params["body"]
    # An exported program cannot call kernels, which exist only in the process that generated them.
    leaves_process = module.lowering_parameters.for_export
    if not params["rewrite"] or leaves_process or _is_partitioned(module.axis_context):
        return _lower(_run_channels_last, context, *operands, **params)
    results = [*map(type_of, body.out_avals)]
    program = Program(body, params["weights"], results, rewrite=True, bfloat16=params["bfloat16"])
    return _lower(partial(_run_compiled, program), context, *operands, **params)


def _batched(_: Any, operands: Any, axes: Any, *, body: ClosedJaxpr, **params: Any) -> Any:
    """The `vmap` rule: one loop over the batched body.

    It runs until the last row has finished, which is safe since a step leaves finished rows alone.
    """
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


_loop.def_impl(_run_as_traced)
_loop.def_abstract_eval(lambda *operands, body, **_: operands[-len(body.out_avals) :])
batching.fancy_primitive_batchers[_loop] = _batched
mlir.register_lowering(_loop, partial(_lower, _run_as_traced))
mlir.register_lowering(_loop, _lower_for_cpu, "cpu")


def _varying_axes(values: Any) -> frozenset[Any]:
    """The axes of a surrounding `shard_map` along which any of these differ."""
    types = (jax.typeof(x) for x in jax.tree.leaves(values))
    return frozenset().union(*(x.manual_axis_type.varying for x in types if hasattr(x, "mat")))


def _mark_varying(axes: frozenset[Any], x: Array) -> Array:
    """Mark `x` as varying along these axes, as `shard_map` requires of a loop's carry."""
    missing = axes - _varying_axes(x)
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
    bfloat16: bool = False,
) -> T:
    """Repeat `state, finished = step(weights, arguments, state)` until `finished` is all true.

    No gradient flows through the loop.

    Args:
        step: it must leave the rows that have finished unchanged.
        weights: a pytree. Work that depends only on it is done once, before the loop.
        arguments: any other pytree that the step reads.
        state: the first state.
        finished: which rows have finished at the start.
        once: true if one step is known to finish them all, so that no loop is needed.
        rewrite: if false, the step runs as it was traced.
        bfloat16: whether the kernels, where they run, multiply in bfloat16.

    Returns:
        The last state.
    """
    given, given_structure = jax.tree.flatten((weights, arguments))
    carry, structure = jax.tree.flatten((finished, state))

    def flat_step(given: list[Array], carry: list[Array]) -> list[Array]:
        weights, arguments = jax.tree.unflatten(given_structure, given)
        state = jax.tree.unflatten(structure, carry)[1]
        state, finished = step(weights, arguments, state)
        return jax.tree.leaves((finished, state))

    # A step may widen a type, as from int to float. Cast the carry until its types stay the same.
    while True:
        traced = jax.make_jaxpr(flat_step)(*jax.tree.map(type_of, (given, carry)))
        pairs = list(zip(carry, traced.out_avals, strict=True))
        if all(x.dtype == after.dtype for x, after in pairs):
            break
        carry = [x if x.dtype == after.dtype else x.astype(after.dtype) for x, after in pairs]

    axes = _varying_axes((given, carry, traced.consts))
    carry = [_mark_varying(axes, x) for x in carry]
    # The primitive does not track side effects or closed-over shards, so use a plain loop for them.
    if traced.effects or _varying_axes(traced.consts):
        carry = _repeat(lambda x: jax.lax.stop_gradient(flat_step(given, x)), carry, once)
        return jax.tree.unflatten(structure, carry)[1]

    # Pass the arrays that the step closes over as further weights.
    count = len(traced.consts)
    operands = jax.lax.stop_gradient([*map(jnp.asarray, traced.consts), *given, *carry])
    body = jax.make_jaxpr(lambda *x: eval_jaxpr(traced.jaxpr, x[:count], *x[count:]))(
        *map(type_of, operands)
    )
    count += len(jax.tree.leaves(weights))
    carry = _loop.bind(
        *operands, body=body, weights=count, once=once, rewrite=rewrite, bfloat16=bfloat16
    )
    return jax.tree.unflatten(structure, carry)[1]
