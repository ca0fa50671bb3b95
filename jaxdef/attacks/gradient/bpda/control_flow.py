"""Runs the bodies of `scan`, `while_loop` and `cond` with surrogate derivatives.

JAX needs a loop's state, and the results of all branches, to have one structure. So the bodies are
first traced to learn which values get stand-ins, and the others are padded to match. A function
here returns None for an operation that it cannot open.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxdef.attacks.gradient.bpda.reversible_while import reversible_while
from jaxdef.attacks.gradient.bpda.values import Choice, Run, Value, is_float
from jaxdef.core.interpreter import perform


def _padded(value: Value, others: Sequence[Value]) -> Value:
    """`value`, with each flag and stand-in that any of `others` has."""
    every = value, *others
    choices = [x.choice for x in every if x.choice is not None]
    choice = None
    if len({x.weights.shape for x in choices}) == 1:
        choice = value.choice or Choice(jnp.zeros(choices[0].weights.shape, jnp.float32))
        if any(x.candidates is not None for x in choices):
            choice = Choice(choice.weights, choice.integers().astype(jnp.float32))
    return Value(
        # Strip weak types, which a loop's state may not change.
        lax.convert_element_type(value.exact, jnp.result_type(value.exact))
        if is_float(value.exact)
        else value.exact,
        value.as_float() if any(x.smooth is not None for x in every) else None,
        choice,
        from_image=any(x.from_image for x in every),
        softened=any(x.softened for x in every),
        customised=any(x.customised for x in every),
    )


def _padded_like(values: Sequence[Value], *others: Sequence[Value]) -> list[Value]:
    return [_padded(value, rest) for value, *rest in zip(values, *others, strict=True)]


def _steady_state(step: Callable[[list[Value]], list[Value]], state: list[Value]) -> list[Value]:
    """A loop's first state, padded with all that any number of steps would add to it."""
    state = _padded_like(state)
    while True:
        padded = _padded_like(state, jax.eval_shape(step, state))
        before: Any = jax.tree.structure(state)
        if before == jax.tree.structure(padded):
            return state
        state = padded


def _has_stand_ins(values: Sequence[Value]) -> bool:
    return any(
        x.softened or x.customised or x.smooth is not None or x.choice is not None for x in values
    )


def _unchanged(operation: JaxprEqn, inputs: list[Value], *results: list[Value]) -> list[Value]:
    """Run the operation as it is. `results` are its bodies' outputs, as traced."""
    outputs = perform(operation, [x.exact for x in inputs])
    return [
        Value(exact, from_image=any(x.from_image for x in traced))
        for exact, *traced in zip(outputs, *results, strict=True)
    ]


def _count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """How many of a scan's inputs or outputs have no axis for the steps. They come first."""
    return sum(x.aval.ndim == y.ndim for x, y in zip(outer, inner, strict=True))


def through_scan(operation: JaxprEqn, inputs: list[Value], run: Run) -> list[Value] | None:
    body = operation.params["jaxpr"]
    carried = _count_unstacked(operation.outvars, body.out_avals)
    whole = _count_unstacked(operation.invars, body.in_avals)
    constants, state = inputs[: whole - carried], inputs[whole - carried : whole]
    # A choice's candidates have no axis for the steps, so such a choice cannot be sliced.
    stacked = [
        x.replace(choice=None) if x.choice and x.choice.candidates is not None else x
        for x in inputs[whole:]
    ]
    if not operation.params["length"]:
        return None

    def step(state: list[Value], sliced: list[Value]) -> tuple[list[Value], list[Value]]:
        outputs = run(body, [*constants, *state, *sliced])
        return outputs[:carried], outputs[carried:]

    first = jax.tree.map(lambda x: x[0], stacked)
    start = _steady_state(lambda x: step(x, first)[0], state) if state else []
    results = [*start, *jax.eval_shape(step, start, first)[1]]
    if not _has_stand_ins(results):
        return _unchanged(operation, inputs, results)

    # Recompute each step in the backward pass, so that only the states are kept.
    @partial(jax.checkpoint, prevent_cse=False)
    def padded_step(state: list[Value], sliced: list[Value]) -> tuple[list[Value], list[Value]]:
        state, outputs = step(state, sliced)
        return _padded_like(state, start), outputs

    settings = {name: operation.params[name] for name in ("length", "reverse", "unroll")}
    end, outputs = lax.scan(padded_step, start, stacked, **settings)
    return [*end, *map(_with_shared_candidates, outputs)]


def _with_shared_candidates(stacked: Value) -> Value:
    """A scan's output, with the first step's candidates in place of those of every step."""
    if stacked.choice is None or stacked.choice.candidates is None:
        return stacked
    return stacked.replace(choice=Choice(stacked.choice.weights, stacked.choice.candidates[0]))


def through_while(operation: JaxprEqn, inputs: list[Value], run: Run) -> list[Value] | None:
    tested = operation.params["cond_nconsts"]
    fixed = tested + operation.params["body_nconsts"]
    constants = inputs[:fixed]

    def goes_on(constants: list[Value], state: list[Value]) -> Array:
        return run(operation.params["cond_jaxpr"], [*constants[:tested], *state])[0].exact

    def step(constants: list[Value], state: list[Value]) -> list[Value]:
        return run(operation.params["body_jaxpr"], [*constants[tested:], *state])

    # Under `vmap`, the condition has one answer for each lane, which `while_loop` does not accept.
    if operation.params["cond_jaxpr"].out_avals[0].shape:
        return _through_batched_while(goes_on, step, constants, inputs[fixed:])
    return _reversible(goes_on, step, constants, inputs[fixed:])


def _reversible(goes_on: Any, step: Any, constants: list[Value], state: list[Value]) -> list[Value]:
    """The loop's last state, with a reverse derivative."""
    start = _steady_state(partial(step, constants), state)
    end = reversible_while(
        goes_on, lambda fixed, x: _padded_like(step(fixed, x), x), constants, start
    )
    return [x.replace(softened=x.from_image and is_float(x.exact)) for x in end]


def _through_batched_while(
    goes_on: Any, step: Any, constants: list[Value], state: list[Value]
) -> list[Value]:
    """Run until every lane has stopped, and hold each lane's state still once it has."""

    def masked_step(constants: list[Value], state: list[Value]) -> list[Value]:
        active = goes_on(constants, state)

        def select(new: Array, old: Array) -> Array:
            return jnp.where(jnp.expand_dims(active, range(active.ndim, new.ndim)), new, old)

        old = [x.replace(choice=None) for x in state]
        new = _padded_like([x.replace(choice=None) for x in step(constants, state)], old)
        return jax.tree.map(select, new, _padded_like(old, new))

    return _reversible(lambda *x: goes_on(*x).any(), masked_step, constants, state)


def through_cond(operation: JaxprEqn, inputs: list[Value], run: Run) -> list[Value] | None:
    if operation.params.get("branches_platforms"):  # Each branch compiles only on its own platform.
        return None
    index, operands = inputs[0], inputs[1:]
    branches = [partial(run, branch) for branch in operation.params["branches"]]
    results = [jax.eval_shape(branch, operands) for branch in branches]
    if not any(map(_has_stand_ins, results)):
        return _unchanged(operation, inputs, *results)
    padded = [lambda x, branch=branch: _padded_like(branch(x), *results) for branch in branches]
    outputs = lax.switch(index.exact, padded, operands)
    return [x.replace(from_image=x.from_image or index.from_image) for x in outputs]
