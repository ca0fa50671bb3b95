"""The rules for arithmetic, comparisons and activations."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdef.core.straight_through import with_gradient_of, with_smoothed_step


def _times(x: Any, factor: Any) -> Any:
    """`x * factor`, with no operation at all for PyTorch's default factor of 1."""
    return x if factor == 1 else x * factor


def _divide(x: Array, y: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return jnp.true_divide(x, y)
    if rounding_mode == "floor":  # Flooring the rounded quotient would sometimes be one too high.
        return jnp.floor_divide(x, y)
    if jnp.issubdtype(dtype := jnp.result_type(x, y), jnp.integer):
        return lax.div(*(z.astype(dtype) for z in jnp.broadcast_arrays(x, y)))
    return _truncate(jnp.true_divide(x, y))


def cast(x: Array, dtype: Any) -> Array:
    """Convert as PyTorch does: a float beyond a narrow integer's range wraps, where XLA clips."""
    if x.dtype == dtype:
        return x
    if jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(dtype, jnp.integer):
        x = jnp.asarray(x, jnp.int32)
    return jnp.asarray(x, dtype)


def _sign(x: Array) -> Array:
    """PyTorch's sign, which is 0 for NaN, as after 0 / 0 on a black pixel."""
    return jnp.sign(jnp.where(jnp.isnan(x), jnp.zeros_like(x), x))


def _lerp(x: Array, y: Array, weight: Any) -> Array:
    """Interpolate from the nearer end, as PyTorch does, so that both ends are exact."""
    return jnp.where(abs(weight) < 0.5, x + weight * (y - x), y - (y - x) * (1 - weight))


def _truncate(x: Array) -> Array:
    return jnp.where(x < 0, jnp.ceil(x), jnp.floor(x))


def absolute(x: Array) -> Array:
    """|x| with PyTorch's gradient of 0 at 0, where JAX's is 1."""
    return jax.nn.relu(x) + jax.nn.relu(-x) if x.dtype == jnp.float32 else jnp.abs(x)


def _clamp(x: Array, low: Any, high: Any, slope_at_bounds: float) -> Array:
    """Clamp, with the given gradient (0, 0.5 or 1) for inputs that lie exactly on a bound."""
    if slope_at_bounds == 0.5:
        return jnp.clip(x, low, high)
    beyond = jnp.greater if slope_at_bounds else jnp.greater_equal
    x = x if low is None else jnp.where(beyond(low, x), low, x)
    return x if high is None else jnp.where(beyond(x, high), high, x)


def _hardtanh(x: Array, low: float = -1, high: float = 1) -> Array:
    return _clamp(x, low, high, slope_at_bounds=0)


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    below = _times(jnp.expm1(_times(jnp.where(x > 0, 0, x), input_scale)), alpha)
    return _times(jnp.where(x > 0, x, below), scale)


def _gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    scaled = _times(x, beta)
    return jnp.where(scaled > threshold, x, _times(jax.nn.softplus(scaled), 1 / beta))


def _power(x: Any, exponent: Any) -> Array:
    """A whole exponent is passed as an integer, so that JAX multiplies instead of calling `pow`."""
    whole = isinstance(exponent, float) and exponent.is_integer()
    return jnp.power(x, int(exponent) if whole and x.dtype == jnp.float32 else exponent)


def _round(x: Array, decimals: int = 0) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    to_even, scale = lax.RoundingMethod.TO_NEAREST_EVEN, 10.0 ** abs(decimals)
    if decimals < 0:
        return lax.round(x / scale, to_even) * scale
    return lax.round(x * scale, to_even) / scale if decimals else lax.round(x, to_even)


def _filled(x: Array, value: Any) -> Array:
    return jnp.broadcast_to(cast(jnp.asarray(value), x.dtype), x.shape)


def _fill_where(x: Array, mask: Array, value: Array) -> Array:
    """`x[mask] = value` for a single value. The mask covers the leading axes."""
    return jnp.where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), value.reshape(()), x)


_AS_IN_NUMPY = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "sin", "sinh"),
    *("tan", "tanh", "exp", "exp2", "expm1", "log", "log10", "log1p", "log2", "logaddexp", "sqrt"),
    *("ceil", "floor", "fmod", "remainder", "floor_divide", "maximum", "minimum", "hypot"),
    *("isinf", "isnan", "logical_and", "logical_not", "logical_or", "logical_xor", "where"),
    *("bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "bitwise_left_shift"),
    *("bitwise_right_shift", "reciprocal", "angle"),
)

RULES: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY},
    "add": lambda x, y, alpha=1: jnp.add(x, _times(y, alpha)),
    "sub": lambda x, y, alpha=1: jnp.subtract(x, _times(y, alpha)),
    "rsub": lambda x, y, alpha=1: jnp.subtract(y, _times(x, alpha)),
    "mul": jnp.multiply,
    "div": _divide,
    "neg": jnp.negative,
    "abs": absolute,
    "sign": _sign,
    "sgn": _sign,
    "pow": _power,
    "rsqrt": lambda x: lax.rsqrt(x.astype(jnp.float32)),
    "erf": lambda x: lax.erf(x.astype(jnp.float32)),
    "erfc": lambda x: lax.erfc(x.astype(jnp.float32)),
    "addcmul": lambda x, a, b, value=1: x + _times(a, value) * b,
    "addcdiv": lambda x, a, b, value=1: x + _times(a, value) / b,
    "lerp": _lerp,
    "round": _round,
    "trunc": _truncate,
    "frac": lambda x: x - _truncate(x),
    "nan_to_num": lambda x, nan=None, high=None, low=None: jnp.nan_to_num(
        x, nan=nan or 0.0, posinf=high, neginf=low
    ),
    "__lshift__": jnp.left_shift,
    "__rshift__": jnp.right_shift,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "clamp": _clamp,
    "masked_fill": lambda x, mask, value: jnp.where(mask, value, x),
    "fill_where": _fill_where,
    "fill": _filled,
    "zero": jnp.zeros_like,
    "copy": lambda x, source, non_blocking=False: _filled(x, source),
    "_to_copy": lambda x, dtype=None: x,
    "detach": lax.stop_gradient,
    "with_gradient_of": with_gradient_of,
    "with_smoothed_step": with_smoothed_step,
    "complex": lax.complex,
    "polar": lambda size, angle: lax.complex(size * jnp.cos(angle), size * jnp.sin(angle)),
    "relu": jax.nn.relu,
    "leaky_relu": lambda x, slope=0.01: jnp.where(x > 0, x, x * slope),
    "_prelu_kernel": lambda x, slope: jnp.where(x > 0, x, x * slope),
    "threshold": lambda x, threshold, value: jnp.where(x <= threshold, value, x),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "hardshrink": lambda x, size=0.5: jnp.where(jnp.abs(x) <= size, 0, x),
    "softshrink": lambda x, size=0.5: x - _clamp(x, -size, size, slope_at_bounds=1),
    "sigmoid": lambda x: lax.logistic(x.astype(jnp.float32)),
    "log_sigmoid_forward": jax.nn.log_sigmoid,
    "silu": lambda x: x * lax.logistic(x),
    "gelu": _gelu,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "mish": lambda x: x * jnp.tanh(jax.nn.softplus(x)),
    "glu": lambda x, axis=-1: jax.nn.glu(x, axis),
}
