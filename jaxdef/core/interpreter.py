"""An interpreter for jaxprs, which runs a traced function one operation at a time.

The caller sees each operation and may compute it differently. That is how jaxdef changes a model's
precision, derivatives or state without touching the model's source.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

T = TypeVar("T")


def _opened(operation: JaxprEqn) -> ClosedJaxpr | Jaxpr | None:
    """The body of a `jit` or a `checkpoint`; None for any other operation."""
    if operation.primitive.name in ("jit", "remat2", "checkpoint"):
        return operation.params["jaxpr"]
    # With `jax_remat3`, a checkpoint is an object that a general primitive holds.
    held = operation.params.get("_prim")
    return held.jaxpr if type(held).__name__ == "RematTraced" else None  # type: ignore[union-attr]


def bodies(operation: JaxprEqn) -> list[Jaxpr]:
    """The programs that a call, a loop or a branch holds."""
    body = _opened(operation)
    if body is None:
        return list(jaxprs_in_params(operation.params))
    return [body.jaxpr if isinstance(body, ClosedJaxpr) else body]


def perform(operation: JaxprEqn, inputs: Sequence[Any], **changes: Any) -> list[Any]:
    """The operation's outputs for these inputs, with some of its parameters changed."""
    parameters = operation.primitive.get_bind_params(operation.params | changes)
    with operation.ctx.manager:
        outputs = operation.primitive.bind(*inputs, **parameters)
    return list(outputs) if operation.primitive.multiple_results else [outputs]


def interpret(
    program: ClosedJaxpr | Jaxpr,
    arguments: Sequence[T],
    step: Callable[[JaxprEqn, list[T]], Iterable[T]],
    constant: Callable[[Any], T],
    inside: Callable[[Any, JaxprEqn], Any] = lambda step, _: step,
) -> list[T]:
    """Run a program on values of any type, and return its outputs.

    Args:
        program: the jaxpr.
        arguments: a value for each of its inputs.
        step: computes an operation's outputs from its inputs. It is given the operations inside a
            `jit` or a `checkpoint` one by one, but a loop or a branch as a whole.
        constant: converts a constant or a literal to a value.
        inside: given `step` and a `jit` or `checkpoint`, returns the step to use within it.
    """
    jaxpr = program.jaxpr if isinstance(program, ClosedJaxpr) else program
    consts = program.consts if isinstance(program, ClosedJaxpr) else ()
    known = dict(zip(jaxpr.constvars, map(constant, consts), strict=True))
    known |= zip(jaxpr.invars, arguments, strict=True)

    def read(name: Any) -> T:
        return constant(name.val) if isinstance(name, Literal) else known[name]

    for operation in jaxpr.eqns:
        inputs = [read(name) for name in operation.invars]
        inner = _opened(operation)
        if inner is not None:
            outputs: Iterable[T] = interpret(
                inner, inputs, inside(step, operation), constant, inside
            )
        else:
            outputs = step(operation, inputs)
        known |= zip(operation.outvars, outputs, strict=True)
    return [read(name) for name in jaxpr.outvars]
