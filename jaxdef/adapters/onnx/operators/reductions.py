"""The rules for operators that work along axes: sums, extremes, norms and softmaxes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jaxdef.adapters.onnx.operators.shapes import flatten
from jaxdef.adapters.onnx.tensors import Tensor, UnsupportedError, call, whole_numbers


def _reduce(
    operator: str,
    x: Tensor,
    axes: Any = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    axes = [] if axes is None else whole_numbers(axes)
    if noop_with_empty_axes and not axes:
        return x
    if operator == "norm":
        return call("linalg_vector_norm", x, 2, axes, bool(keepdims))
    return call(operator, x, axes, bool(keepdims))


def _sum_of(change: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, *inputs, **attributes: _reduce("sum", change(x), *inputs, **attributes)


def _locate(
    operator: str, x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    if select_last_index:
        return (x.shape[axis] - 1) - _locate(operator, call("flip", x, axis), axis, keepdims)
    return call(operator, x, axis, bool(keepdims))


def over_later_axes(operator: str, x: Tensor, axis: int = 1) -> Tensor:
    """A softmax as it was before version 13: over `axis` and all the later ones together."""
    if axis % x.ndim == x.ndim - 1:
        return call(operator, x, -1, False)
    return call(operator, flatten(x, axis), -1, False).reshape(x.shape)


def _top(x: Tensor, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> Tensor:
    return call("topk", x, whole_numbers(k)[0], axis, bool(largest))


def _running_sum(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
    (axis,) = whole_numbers(axis)
    if reverse:
        return call("flip", _running_sum(call("flip", x, axis), axis, exclusive), axis)
    sums = call("cumsum", x, axis)
    return sums - x if exclusive else sums


def _normalise(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise UnsupportedError(f"its order is {p}")
    return x / call("clamp", call("linalg_vector_norm", x, p, [axis], True), 1e-30, None, 1)


_REDUCTIONS = {
    **{"Sum": "sum", "Mean": "mean", "Prod": "prod", "Max": "amax", "Min": "amin"},
    **{"LogSumExp": "logsumexp", "L2": "norm"},
}

RULES: dict[str, Callable[..., Any]] = {
    **{f"Reduce{name}": partial(_reduce, operator) for name, operator in _REDUCTIONS.items()},
    "ReduceL1": _sum_of(partial(call, "abs")),
    "ReduceSumSquare": _sum_of(lambda x: x * x),
    "ReduceLogSum": lambda *inputs, **named: call("log", _reduce("sum", *inputs, **named)),
    "GlobalAveragePool": lambda x: _reduce("mean", x, range(2, x.ndim)),
    "GlobalMaxPool": lambda x: _reduce("amax", x, range(2, x.ndim)),
    "ArgMax": partial(_locate, "argmax"),
    "ArgMin": partial(_locate, "argmin"),
    "TopK": _top,
    "CumSum": _running_sum,
    "Softmax": lambda x, axis=-1: call("_softmax", x, axis, False),
    "LogSoftmax": lambda x, axis=-1: call("_log_softmax", x, axis, False),
    "LpNormalization": _normalise,
}
