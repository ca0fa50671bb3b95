"""Searching on the logits behind a model's final softmax or sigmoid.

A confident model's probabilities round to 0 and 1, and their gradients to 0. So the model is
traced, and the logarithm of its scores is computed from what went into the last `exp`, through any
sums, means and products that follow. It equals the logits less one number for each image, which no
attack's loss depends on, and it ranks the classes as the scores do.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.rewrite import interpret, perform

_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev", "stop_gradient"}
_PICKS = {"gather", "dynamic_slice"}
_JOINS = {"concatenate", "stack"}
_COPIES = {"convert_element_type", "copy", "copy_p"}
_ARITHMETIC = {"mul": jnp.add, "div": jnp.subtract, "add": jnp.logaddexp}
# A constant this close to 0 or 1 only keeps a probability away from them.
_GUARD = 1e-3
_SMALLEST = 1e-37
# Below any logit, yet finite, so that differences of scores stay numbers.
_LOG_OF_ZERO = -1e9

Lazy = Callable[[], Array]


class _Value(NamedTuple):
    """A value of the traced program. Logarithms are lazy, since only the scores' is wanted."""

    exact: Any = None
    """None while the program is only inspected."""
    log: Lazy | None = None
    """Its logarithm, if that can be had without underflow."""
    log_of_rest: Lazy | None = None
    """For a sigmoid p: the logarithm of 1 − p."""
    ranking: Lazy | None = None
    """If it only keeps the order within each row of some logits, as a sigmoid does: those."""
    constant: float | None = None
    """The number that it is filled with, if that is known."""

    @property
    def is_probability(self) -> bool:
        return self.log is not None

    @property
    def logits(self) -> Lazy | None:
        """What a search should follow in this value's place."""
        return self.ranking or self.log

    @property
    def is_guard(self) -> bool:
        return self.constant is not None and 0 < min(self.constant, 1 - self.constant) <= _GUARD

    def logarithm(self) -> Array:
        if self.log is not None:
            return self.log()
        assert self.constant is not None
        log = math.log(self.constant) if self.constant else _LOG_OF_ZERO
        return jnp.full(jnp.shape(self.exact), log, jnp.float32)


def _given(value: Any) -> _Value:
    is_known = not isinstance(value, jax.core.Tracer) and np.ndim(value) == 0
    if is_known and jnp.issubdtype(jnp.result_type(value), jnp.number) and np.isrealobj(value):
        return _Value(value, constant=float(value))
    return _Value(value)


def _moved(operation: JaxprEqn, inputs: list[_Value]) -> _Value:
    """The result of an operation that only rearranges its first input."""
    first, *indices = inputs
    if operation.primitive.name in _COPIES:
        stays_float = jnp.issubdtype(operation.outvars[0].aval.dtype, jnp.floating)  # type: ignore[attr-defined]
        return first if stays_float else _Value()

    def move(log: Lazy | None) -> Lazy | None:
        return log and (lambda: perform(operation, [log(), *(x.exact for x in indices)])[0])

    return _Value(
        None, move(first.log), move(first.log_of_rest), move(first.ranking), first.constant
    )


def _combined(operation: JaxprEqn, inputs: list[_Value]) -> Lazy | None:
    """The logarithm of an operation on probabilities and constants that are not negative."""
    name = operation.primitive.name
    operands = inputs[1:] if name == "select_n" else inputs
    probabilities = [x for x in operands if x.is_probability]
    constants = [x for x in operands if x.constant is not None and x.constant >= 0]
    if not probabilities or len(probabilities) + len(constants) < len(operands):
        return None

    def logs() -> list[Array]:
        return [x.logarithm() for x in operands]

    only_guards = len(probabilities) == 1 and all(x.is_guard for x in constants)
    if name in ("add", "max", "min", "clamp", "select_n") and only_guards:
        shape = operation.outvars[0].aval.shape  # type: ignore[attr-defined]
        return lambda: jnp.broadcast_to(probabilities[0].logarithm(), shape)
    if name in _ARITHMETIC:
        return lambda: _ARITHMETIC[name](*logs())
    if name == "reduce_sum":
        return lambda: jax.nn.logsumexp(logs()[0], axis=operation.params["axes"])
    if name == "select_n":
        return lambda: perform(operation, [inputs[0].exact, *logs()])[0]
    if name in _JOINS | {"max", "min", "clamp", "reduce_max"}:
        return lambda: perform(operation, logs())[0]
    if name == "sub" and inputs[0].constant == 1:
        return inputs[1].log_of_rest
    return None


def _ranking(operation: JaxprEqn, inputs: list[_Value]) -> Lazy | None:
    """The first input's logits, if the operation keeps the order within each of its rows."""
    name, first = operation.primitive.name, inputs[0]
    if name in ("exp", "log"):
        return first.logits
    if name not in ("sub", "mul", "div"):
        return None
    if name == "mul" and (first.constant or 0) > 0:
        return inputs[1].ranking
    own, other = (x.aval.shape[-1:] for x in operation.invars)  # type: ignore[attr-defined]
    if other not in ((), (1,)) or own in ((), (1,)):
        return None
    if name == "sub":
        return first.logits
    is_positive = inputs[1].is_probability or (inputs[1].constant or 0) > 0
    return first.ranking if is_positive else None


def _inside_call(operation: JaxprEqn, inputs: list[_Value]) -> _Value:
    """A function with a derivative of its own, as `jax.nn.softmax` can be, is opened at need."""
    body = operation.params["call_jaxpr"]
    known = interpret(body, inputs, _inspect, _given)[0]

    def opened() -> Any:
        return interpret(body, inputs, _evaluate, _given)[0]

    return _Value(
        log=known.log and (lambda: opened().log()),
        ranking=known.ranking and (lambda: opened().ranking()),
    )


def _knowledge(operation: JaxprEqn, inputs: list[_Value]) -> _Value:
    """What is known of the operation's one output."""
    name, first = operation.primitive.name, inputs[0]
    operand = partial(jnp.asarray, first.exact, jnp.float32)
    if name == "exp":
        return _Value(log=operand, ranking=_ranking(operation, inputs))
    if name == "logistic":
        return _Value(
            log=lambda: jax.nn.log_sigmoid(operand()),
            log_of_rest=lambda: jax.nn.log_sigmoid(-operand()),
            ranking=first.logits or operand,
        )
    if name == "tanh":
        return _Value(ranking=first.logits or operand)
    if name in _MOVES | _PICKS | _COPIES:
        return _moved(operation, inputs)
    if name == "custom_jvp_call":
        return _inside_call(operation, inputs)
    return _Value(log=_combined(operation, inputs), ranking=_ranking(operation, inputs))


def _inspect(operation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    if len(operation.outvars) == 1 and inputs:
        return [_knowledge(operation, inputs)]
    return [_Value() for _ in operation.outvars]


def _evaluate(operation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    outputs = perform(operation, [x.exact for x in inputs])
    return [x._replace(exact=y) for x, y in zip(_inspect(operation, inputs), outputs, strict=True)]


def ends_in_softmax(traced: ClosedJaxpr) -> bool:
    """Whether `BehindSoftmax` applies to the defense, of which this is a trace."""
    _, scores, _ = interpret(traced, [_Value()] * len(traced.jaxpr.invars), _inspect, _given)
    return scores.logits is not None


class _WithOtherScores(Defense):
    """A defense's own labels and gates, with scores that suit a search better."""

    defense: Defense

    def _label_of(self, key: Array, image: Array) -> Array:
        return self.defense._label_of(key, image)


class BehindSoftmax(_WithOtherScores):
    def __call__(self, key: Array, images: Array) -> Verdict:
        arguments = self.defense, key, images
        traced = jax.make_jaxpr(lambda defense, key, x: defense(key, x))(*arguments)
        given = [_Value(x) for x in jax.tree.leaves(arguments)]
        label, scores, margins = interpret(traced, given, _evaluate, _given)
        # A defense may compute otherwise for another size of batch.
        logits = scores.logits() if scores.logits else scores.exact
        return Verdict(label.exact, logits, margins.exact)


class ScoredBy(_WithOtherScores):
    """Takes the scores from a copy of the defense in which some parts give their logits."""

    on_logits: Defense

    def __call__(self, key: Array, images: Array) -> Verdict:
        return self.defense(key, images)._replace(scores=self.on_logits(key, images).scores)


class Logarithms(_WithOtherScores):
    """For probabilities whose softmax cannot be seen, as behind a callback."""

    def __call__(self, key: Array, images: Array) -> Verdict:
        verdict = self.defense(key, images)
        return verdict._replace(scores=jnp.log(jnp.maximum(verdict.scores, _SMALLEST)))
