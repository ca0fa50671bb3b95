"""The rules for the fused operators in a graph that ONNX Runtime has optimised and saved."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxdef.adapters.onnx.operators import elementwise, layers
from jaxdef.adapters.onnx.tensors import Tensor, call


def _plus(x: Tensor, bias: Any) -> Tensor:
    return x if bias is None else x + bias


def _convolution(
    x: Tensor,
    kernel: Any,
    bias: Any = None,
    shortcut: Any = None,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = _plus(layers.convolution(x, kernel, bias, **attributes), shortcut)
    return elementwise.RULES[activation](y, *activation_params)


def _general_product(*inputs: Any, activation: str, **attributes: Any) -> Tensor:
    prefixed = [name for name in attributes if name.startswith("activation_")]
    settings = {name.removeprefix("activation_"): attributes.pop(name) for name in prefixed}
    return elementwise.RULES[activation](layers.general_product(*inputs, **attributes), **settings)


def _product(a: Any, b: Any, transBatchA: int = 0, transBatchB: int = 0, **attributes: Any) -> Any:
    """`transBatch` moves an operand's first axis to the last but one."""
    a, b = (
        x.transpose([*range(1, x.ndim - 1), 0, x.ndim - 1]) if moves else x
        for x, moves in ((a, transBatchA), (b, transBatchB))
    )
    return layers.general_product(a, b, **attributes)


def _layer_norm_of_sum(
    x: Tensor,
    shortcut: Any,
    scale: Any,
    shift: Any = None,
    bias: Any = None,
    epsilon: float = 1e-12,
) -> tuple[Tensor, None, None, Tensor]:
    total = _plus(x + shortcut, bias)
    return layers.layer_norm(total, scale, shift, epsilon=epsilon), None, None, total


_OF_ONNX_RUNTIME: dict[str, Callable[..., Any]] = {
    "FusedConv": _convolution,
    "FusedGemm": _general_product,
    "FusedMatMul": _product,
    "SkipLayerNormalization": _layer_norm_of_sum,
    "Gelu": lambda x: call("gelu", x),
    "BiasGelu": lambda x, bias: call("gelu", x + bias),
    "FastGelu": lambda x, bias=None: call("gelu", _plus(x, bias), "tanh"),
    "QuickGelu": lambda x, alpha=1.702: x * call("sigmoid", x * alpha),
}

RULES = {f"com.microsoft.{name}": rule for name, rule in _OF_ONNX_RUNTIME.items()}
