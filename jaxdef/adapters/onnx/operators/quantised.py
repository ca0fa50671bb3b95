"""The rules for quantised graphs: QDQ pairs, QLinear operators, and dynamic quantisation.

Levels are held as whole floats, and their rounding has the identity's derivative. So the copy has
the quantised model's values, and the gradient of the float model with the same weights and ranges.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx

from jaxdef.adapters.onnx.operators import elementwise, layers, reductions, shapes
from jaxdef.adapters.onnx.tensors import Tensor, UnsupportedError, call, pointwise

rounded = partial(elementwise.through, "round")


def _along(values: Any, axis: int, rank: int) -> Any:
    """Scales or zero points as floats, shaped to apply along an axis if there are several."""
    values = values.astype(np.float32)
    if values.size == 1:
        return values.reshape(())
    return values.reshape((-1,) + (1,) * (rank - 1 - axis % rank)) if values.ndim == 1 else values


def _centred(levels: Any, zero: Any, axis: int = 1) -> Any:
    """Levels less their zero point, as floats."""
    levels = levels.astype(np.float32)
    if zero is None or (isinstance(zero, np.ndarray) and not zero.astype(bool).any()):
        return levels
    return levels - _along(zero, axis, levels.ndim)


def _dequantise(
    x: Any,
    scale: Any,
    zero: Any = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    if block_size:
        raise UnsupportedError("it has a scale for each block")
    return _centred(x, zero, axis) * _along(scale, axis, x.ndim)


def _quantise(
    x: Tensor,
    scale: Any,
    zero: Any = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    declared = onnx.helper.tensor_dtype_to_np_dtype(output_dtype or onnx.TensorProto.UINT8)
    zero = np.zeros((), declared) if zero is None else zero
    if block_size or isinstance(zero, Tensor) or "int" not in zero.dtype.name:
        raise UnsupportedError("its levels are not integers on one fixed scale")
    limits, offset = jnp.iinfo(zero.dtype), _along(zero, axis, x.ndim)
    low, high = (np.asarray(float(limit) - offset) for limit in (limits.min, limits.max))
    # A quantiser drops the ReLU before a range that starts at 0, and `clip` brings it back.
    levels = rounded(elementwise.clip(x / _along(scale, axis, x.ndim), low, high))
    return levels + offset if offset.any() else levels


def _quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The levels, the scale and the zero point that spread x's range, with 0, over a byte."""
    low = call("clamp", call("amin", x), None, 0.0, 1)
    high = call("clamp", call("amax", x), 0.0, None, 1)
    scale = call("clamp", (high - low) / 255.0, 1e-20, None, 1)
    zero = call("round", call("neg", low) / scale)
    return pointwise("clamp", rounded(x / scale) + zero, 0.0, 255.0, 1), scale, zero


def _integer_convolution(
    x: Tensor, kernel: Any, x_zero: Any = None, kernel_zero: Any = None, **attributes: Any
) -> Tensor:
    return layers.convolution(_centred(x, x_zero), _centred(kernel, kernel_zero, 0), **attributes)


def _integer_product(a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Tensor:
    return call("mm", _centred(a, a_zero, -2), _centred(b, b_zero, -1))


def _convolution(*inputs: Any, **attributes: Any) -> Tensor:
    x, x_scale, x_zero, kernel, kernel_scale, kernel_zero, scale, zero, *bias = inputs
    sums = layers.convolution(
        _centred(x, x_zero), _centred(kernel, kernel_zero, 0), *bias, **attributes
    )
    return _quantise(sums * _along(x_scale * kernel_scale, 1, sums.ndim), scale, zero)


def _product(*inputs: Any) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    sums = _integer_product(a, b, a_zero, b_zero)
    return _quantise(
        sums * (_along(a_scale, -2, a.ndim) * _along(b_scale, -1, b.ndim)), scale, zero
    )


def _padded(inputs: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    """All of an operator's inputs, with None for the last ones if they are left out."""
    return inputs + (None,) * (count - len(inputs))


def _general_product(*inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = _padded(inputs, 9)
    a, b = _centred(a, a_zero), _centred(b, b_zero, 0 if transB else 1)
    y = layers.general_product(a, b, bias, transA=transA, transB=transB)
    y = y * (alpha * a_scale * b_scale)
    return y if scale is None else _quantise(y, scale, zero)


def _product_to_float(*inputs: Any) -> Tensor:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = _padded(inputs, 7)
    y = _integer_product(a, b, a_zero, b_zero) * (a_scale * b_scale)
    return y if bias is None else y + bias


def _dynamic_product(x: Tensor, b: Any, b_scale: Any, b_zero: Any = None, bias: Any = None) -> Any:
    a, a_scale, a_zero = _quantise_dynamically(x)
    return _product_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _dequantise_each(inputs: tuple[Any, ...]) -> list[Any]:
    """Floats from inputs that come in threes: levels, their scale and their zero point."""
    return [_dequantise(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]


def _between_levels(rule: Callable[..., Any], count: int = 1) -> Callable[..., Tensor]:
    """The QLinear form of a rule with `count` inputs. The result's scale and zero point follow."""

    def on_levels(*inputs: Any, channels_last: int = 0, **attributes: Any) -> Tensor:
        if channels_last:
            raise UnsupportedError("its channels are last")
        floats = _dequantise_each(inputs[: 3 * count])
        return _quantise(rule(*floats, **attributes), *inputs[3 * count :])

    return on_levels


def _concatenate(scale: Any, zero: Any, *inputs: Any, axis: int) -> Tensor:
    return _quantise(shapes.concatenate(*_dequantise_each(inputs), axis=axis), scale, zero)


def _softmax(x: Tensor, opset: int, axis: int = -1) -> Tensor:
    if opset < 13:
        return reductions.over_later_axes("_softmax", x, axis)
    return reductions.RULES["Softmax"](x, axis)


_OF_ONNX_RUNTIME: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": _quantise,
    "DequantizeLinear": _dequantise,
    "QGemm": _general_product,
    "MatMulIntegerToFloat": _product_to_float,
    "DynamicQuantizeMatMul": _dynamic_product,
    "QLinearAdd": _between_levels(elementwise.RULES["Add"], 2),
    "QLinearMul": _between_levels(elementwise.RULES["Mul"], 2),
    "QLinearSigmoid": _between_levels(elementwise.RULES["Sigmoid"]),
    "QLinearLeakyRelu": _between_levels(elementwise.RULES["LeakyRelu"]),
    "QLinearAveragePool": _between_levels(layers.average_pool),
    "QLinearGlobalAveragePool": _between_levels(reductions.RULES["GlobalAveragePool"]),
    "QLinearSoftmax": _between_levels(_softmax),
    "QLinearConcat": _concatenate,
}

RULES: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": _quantise,
    "DequantizeLinear": _dequantise,
    "DynamicQuantizeLinear": _quantise_dynamically,
    "ConvInteger": _integer_convolution,
    "MatMulInteger": _integer_product,
    "QLinearConv": _convolution,
    "QLinearMatMul": _product,
    **{f"com.microsoft.{name}": rule for name, rule in _OF_ONNX_RUNTIME.items()},
}
