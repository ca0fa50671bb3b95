"""Recovers the logits behind a model's final softmax or sigmoid, for a search to follow.

A confident model's probabilities round to 0 and 1, and their gradients to 0. So the model's jaxpr
is interpreted again in log space: the logarithm of its scores is computed from the input of the
last `exp`, through any sums, means and products that follow. The result equals the logits minus one
number for each image. No attack's loss depends on that number, and the classes keep their order.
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
from jaxdef.core.interpreter import interpret, perform

_REARRANGING = {
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "transpose",
    "slice",
    "rev",
    "stop_gradient",
}
_INDEXING = {"gather", "dynamic_slice"}
_JOINING = {"concatenate", "stack"}
_COPYING = {"convert_element_type", "copy", "copy_p"}
_IN_LOG_SPACE = {"mul": jnp.add, "div": jnp.subtract, "add": jnp.logaddexp}
# A constant this close to 0 or 1, as in `p + 1e-7` or a clip, is taken for a numerical safeguard.
# Log space needs none, so it is dropped.
_LARGEST_EPSILON = 1e-3
_SMALLEST_PROBABILITY = 1e-37
# Below any logit, yet finite, so that a difference of two scores is never NaN.
_LOG_OF_ZERO = -1e9

Lazy = Callable[[], Array]


class _Value(NamedTuple):
    """A value of the traced program. Logarithms are lazy, since only the scores' is wanted."""

    exact: Any = None
    """The value itself. It is None when the program is only inspected, and not run."""
    log: Lazy | None = None
    """Its logarithm, if that can be had without underflow."""
    log_of_complement: Lazy | None = None
    """For a sigmoid p: the logarithm of 1 − p."""
    ranking: Lazy | None = None
    """Logits that it is an increasing function of within each row, as a sigmoid is of its input."""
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
    def is_epsilon(self) -> bool:
        return (
            self.constant is not None
            and 0 < min(self.constant, 1 - self.constant) <= _LARGEST_EPSILON
        )

    def logarithm(self) -> Array:
        """The logarithm of a probability, or of a constant that is not negative."""
        if self.log is not None:
            return self.log()
        assert self.constant is not None
        log = math.log(self.constant) if self.constant else _LOG_OF_ZERO
        return jnp.full(jnp.shape(self.exact), log, jnp.float32)


def _input(value: Any) -> _Value:
    """Wrap one of the program's inputs or constants, noting its value if it is a known scalar."""
    is_known = not isinstance(value, jax.core.Tracer) and np.ndim(value) == 0
    if is_known and jnp.issubdtype(jnp.result_type(value), jnp.number) and np.isrealobj(value):
        return _Value(value, constant=float(value))
    return _Value(value)


def _rearranged(operation: JaxprEqn, inputs: list[_Value]) -> _Value:
    """The result of an operation that only rearranges its first input."""
    first, *indices = inputs
    if operation.primitive.name in _COPYING:
        stays_float = jnp.issubdtype(operation.outvars[0].aval.dtype, jnp.floating)  # type: ignore[attr-defined]
        return first if stays_float else _Value()

    def move(log: Lazy | None) -> Lazy | None:
        return log and (lambda: perform(operation, [log(), *(x.exact for x in indices)])[0])

    return _Value(
        None, move(first.log), move(first.log_of_complement), move(first.ranking), first.constant
    )


def _combined_log(operation: JaxprEqn, inputs: list[_Value]) -> Lazy | None:
    """The logarithm of an operation on probabilities and constants that are not negative."""
    name = operation.primitive.name
    operands = inputs[1:] if name == "select_n" else inputs
    probabilities = [x for x in operands if x.is_probability]
    constants = [x for x in operands if x.constant is not None and x.constant >= 0]
    if not probabilities or len(probabilities) + len(constants) < len(operands):
        return None

    def logs() -> list[Array]:
        return [x.logarithm() for x in operands]

    only_adds_epsilon = len(probabilities) == 1 and all(x.is_epsilon for x in constants)
    if name in ("add", "max", "min", "clamp", "select_n") and only_adds_epsilon:
        shape = operation.outvars[0].aval.shape  # type: ignore[attr-defined]
        return lambda: jnp.broadcast_to(probabilities[0].logarithm(), shape)
    if name in _IN_LOG_SPACE:
        return lambda: _IN_LOG_SPACE[name](*logs())
    if name == "reduce_sum":
        return lambda: jax.nn.logsumexp(logs()[0], axis=operation.params["axes"])
    if name == "select_n":
        return lambda: perform(operation, [inputs[0].exact, *logs()])[0]
    if name in _JOINING | {"max", "min", "clamp", "reduce_max"}:
        return lambda: perform(operation, logs())[0]
    if name == "sub" and inputs[0].constant == 1:
        return inputs[1].log_of_complement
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
    # The second operand must be one number for each row, such as a softmax's maximum or sum.
    own, other = (x.aval.shape[-1:] for x in operation.invars)  # type: ignore[attr-defined]
    if other not in ((), (1,)) or own in ((), (1,)):
        return None
    if name == "sub":
        return first.logits
    is_positive = inputs[1].is_probability or (inputs[1].constant or 0) > 0
    return first.ranking if is_positive else None


def _through_custom_jvp(operation: JaxprEqn, inputs: list[_Value]) -> _Value:
    """Analyse the body of a `custom_jvp` function, which `jax.nn.softmax` can be."""
    body = operation.params["call_jaxpr"]
    known = interpret(body, inputs, _inspect, _input)[0]

    def evaluate_body() -> Any:
        return interpret(body, inputs, _evaluate, _input)[0]

    return _Value(
        log=known.log and (lambda: evaluate_body().log()),
        ranking=known.ranking and (lambda: evaluate_body().ranking()),
    )


def _analyse(operation: JaxprEqn, inputs: list[_Value]) -> _Value:
    """What is known about the logarithm of the operation's only output."""
    name, first = operation.primitive.name, inputs[0]
    operand = partial(jnp.asarray, first.exact, jnp.float32)
    if name == "exp":
        return _Value(log=operand, ranking=_ranking(operation, inputs))
    if name == "logistic":
        return _Value(
            log=lambda: jax.nn.log_sigmoid(operand()),
            log_of_complement=lambda: jax.nn.log_sigmoid(-operand()),
            ranking=first.logits or operand,
        )
    if name == "tanh":
        return _Value(ranking=first.logits or operand)
    if name in _REARRANGING | _INDEXING | _COPYING:
        return _rearranged(operation, inputs)
    if name == "custom_jvp_call":
        return _through_custom_jvp(operation, inputs)
    return _Value(log=_combined_log(operation, inputs), ranking=_ranking(operation, inputs))


def _inspect(operation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    """What is known about an operation's outputs, without computing them."""
    if len(operation.outvars) == 1 and inputs:
        return [_analyse(operation, inputs)]
    return [_Value() for _ in operation.outvars]


def _evaluate(operation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    """As `_inspect`, but also compute the outputs."""
    outputs = perform(operation, [x.exact for x in inputs])
    return [x._replace(exact=y) for x, y in zip(_inspect(operation, inputs), outputs, strict=True)]


def ends_in_softmax(traced: ClosedJaxpr) -> bool:
    """Whether `BehindSoftmax` can recover logits, given the jaxpr of a defense's verdict."""
    _, scores, _ = interpret(traced, [_Value()] * len(traced.jaxpr.invars), _inspect, _input)
    return scores.logits is not None


class _WithOtherScores(Defense):
    """Base of wrappers that keep a defense's labels and margins, and replace only its scores."""

    defense: Defense

    def _label_of(self, key: Array, image: Array) -> Array:
        return self.defense._label_of(key, image)


class BehindSoftmax(_WithOtherScores):
    """Replaces a JAX defense's probabilities with the logits that they were computed from."""

    def __call__(self, key: Array, images: Array) -> Verdict:
        arguments = self.defense, key, images
        traced = jax.make_jaxpr(lambda defense, key, x: defense(key, x))(*arguments)
        given = [_Value(x) for x in jax.tree.leaves(arguments)]
        label, scores, margins = interpret(traced, given, _evaluate, _input)
        # A defense may compute otherwise for another size of batch.
        logits = scores.logits() if scores.logits else scores.exact
        return Verdict(label.exact, logits, margins.exact)


class ScoredBy(_WithOtherScores):
    """Takes the scores from a copy of the defense in which some parts give their logits."""

    on_logits: Defense

    def __call__(self, key: Array, images: Array) -> Verdict:
        return self.defense(key, images)._replace(scores=self.on_logits(key, images).scores)


class Logarithms(_WithOtherScores):
    """Takes the logarithm of probabilities whose softmax cannot be traced, as behind a callback."""

    def __call__(self, key: Array, images: Array) -> Verdict:
        verdict = self.defense(key, images)
        return verdict._replace(scores=jnp.log(jnp.maximum(verdict.scores, _SMALLEST_PROBABILITY)))
