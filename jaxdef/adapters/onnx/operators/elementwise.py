"""The rules for arithmetic, comparisons, casts and activations."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

from jaxdef.adapters.onnx.tensors import Tensor, UnsupportedError, call, pointwise, stored_as

_COMPARISON_SIGNS = {"gt": 1.0, "ge": 1.0, "lt": -1.0, "le": -1.0}


def through(operator: str, x: Tensor) -> Tensor:
    """Round in the operator's way, with the identity's derivative."""
    return call("with_gradient_of", call(operator, x), x)


def _sign(x: Tensor) -> Tensor:
    """The sign, with the derivative of a smoothed step."""
    if x.dtype != np.float32:
        return call("sign", x)
    # Larq writes a step with no zero as sign(sign(z) + 0.1), which must be smoothed only once.
    inner = x.arguments[0] if x.operator == "add" else None
    if isinstance(inner, Tensor) and inner.operator == "with_smoothed_step":
        return call("with_gradient_of", call("sign", x), inner)
    return call("with_smoothed_step", call("sign", x), x)


def _where(condition: Any, chosen: Any, other: Any) -> Tensor:
    """A choice between two numbers by a comparison is a step, as in `where(z >= 0, 1, -1)`."""
    result = pointwise("where", condition, chosen, other)
    _, high, low = result.arguments
    if not (isinstance(high, float) and isinstance(low, float) and math.isfinite(high - low)):
        return result
    if condition.operator not in _COMPARISON_SIGNS or condition.shape != result.shape:
        return result
    difference = pointwise("sub", *condition.arguments).astype(np.float32)
    height = _COMPARISON_SIGNS[condition.operator] * (high - low) / 2
    return call("with_gradient_of", result, _sign(difference) * height)


def cast(x: Any, dtype: Any) -> Any:
    """Convert to one of ONNX's types. A float that becomes a quantised level keeps its gradient."""
    dtype = np.dtype(dtype)
    if isinstance(x, np.ndarray):
        return x.astype(dtype)
    if dtype.kind not in "fiub" and dtype.name != "bfloat16":
        raise UnsupportedError(f"it casts to {dtype}")
    if dtype.kind in "iu" and x.dtype == stored_as(dtype) == np.float32:
        return through("trunc", x)
    return x.astype(dtype)


def _divide(x: Any, y: Any) -> Tensor:
    are_integers = stored_as(x.dtype) == stored_as(y.dtype) == np.int32
    return call("div", x, y, "trunc") if are_integers else x / y


def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """A lower bound of 0 is written as a ReLU, which `Anneal` can soften."""
    if not isinstance(min, Tensor | None) and np.size(min) == 1 and min == 0:
        x, min = call("relu", x), None
    return x if min is None and max is None else pointwise("clamp", x, min, max, 1)


def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return call("hardtanh", x * alpha + beta, 0, 1)


def _dropout(
    x: Any, ratio: Any = None, training_mode: Any = False, seed: int | None = None
) -> Tensor:
    if training_mode and ratio != 0:
        raise UnsupportedError("in training mode it draws random numbers")
    return x


def _constant(**attributes: Any) -> np.ndarray:
    ((name, value),) = attributes.items()
    if name == "sparse_value":
        raise UnsupportedError("it is sparse")
    return np.asarray(value, np.float32 if name.startswith("value_float") else None)


def _folding(operator: str) -> Callable[..., Any]:
    """The rule that joins any number of inputs by a binary operator."""
    return lambda *inputs: functools.reduce(partial(pointwise, operator), inputs)


_AS_IN_ATEN = (
    *("Abs", "Acos", "Acosh", "Add", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Erf", "Exp"),
    *("IsNaN", "Log", "Mish", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Sigmoid", "Sin", "Sinh"),
    *("Softplus", "Sqrt", "Sub", "Tan", "Tanh", "HardSwish"),
)
_RENAMED = {
    **{"Equal": "eq", "Greater": "gt", "GreaterOrEqual": "ge", "Less": "lt", "LessOrEqual": "le"},
    **{"And": "logical_and", "Or": "logical_or", "Xor": "logical_xor", "Not": "logical_not"},
}

RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(pointwise, name.lower()) for name in _AS_IN_ATEN},
    **{name: partial(pointwise, operator) for name, operator in _RENAMED.items()},
    **{name: partial(through, name.lower()) for name in ("Round", "Floor", "Ceil")},
    "Constant": _constant,
    "Identity": lambda x: x,
    "Dropout": _dropout,
    "Cast": lambda x, to, saturate=1: cast(x, onnx.helper.tensor_dtype_to_np_dtype(to)),
    "CastLike": lambda x, like, saturate=1: cast(x, like.dtype),
    "Div": _divide,
    "Mod": lambda x, y, fmod=0: pointwise("fmod" if fmod else "remainder", x, y),
    "Sum": _folding("add"),
    "Max": _folding("maximum"),
    "Min": _folding("minimum"),
    "Mean": lambda *inputs: _folding("add")(*inputs) / float(len(inputs)),
    "Sign": _sign,
    "Where": _where,
    "Clip": clip,
    "LeakyRelu": lambda x, alpha=0.01: call("leaky_relu", x, alpha),
    "PRelu": partial(call, "_prelu_kernel"),
    "ThresholdedRelu": lambda x, alpha=1.0: call("threshold", x, alpha, 0.0),
    "Elu": lambda x, alpha=1.0: call("elu", x, alpha),
    "Celu": lambda x, alpha=1.0: call("celu", x, alpha),
    "Selu": lambda x, alpha=1.67326324, gamma=1.05070099: call("elu", x, alpha, gamma),
    "Gelu": lambda x, approximate="none": call("gelu", x, approximate),
    "HardSigmoid": hard_sigmoid,
    "Softsign": lambda x: x / (call("abs", x) + 1.0),
}
