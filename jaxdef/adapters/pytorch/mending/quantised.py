"""Float versions of quantised operators, whose derivatives stand in for the missing ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def _float_weights(packed: Any, like: Tensor) -> tuple[Tensor, Tensor | None]:
    if hasattr(packed, "unpack"):
        weight, bias = packed.unpack()
    else:
        weight, bias = torch.ops.quantized.linear_unpack(packed)
    return weight.dequantize().to(like), bias


def _linear(x: Tensor, packed: Any, *_: Any) -> Tensor:
    return F.linear(x, *_float_weights(packed, x))


def _convolution(x: Tensor, packed: Any, *_: Any) -> Tensor:
    layout = packed.stride(), packed.padding(), packed.dilation(), packed.transpose()
    weights = _float_weights(packed, x)
    return torch.convolution(x, *weights, *layout, packed.output_padding(), packed.groups())


def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, *_: Any
) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


# By the start of the operator's name, which goes on as in `conv2d_relu` or `linear_dynamic`.
_IN_FLOATS: dict[str, Callable[..., Tensor]] = {
    "linear": _linear,
    "conv": _convolution,
    "batch_norm": _batch_norm,
    "add": lambda x, y, *_: x + y,
    "mul": lambda x, y, *_: x * y,
    "matmul": lambda x, y, *_: x @ y,
    "cat": lambda parts, axis, *_: torch.cat(parts, axis),
    "hardswish": lambda x, *_: F.hardswish(x),
    "leaky_relu": lambda x, slope, *_: F.leaky_relu(x, slope),
    "relu6": lambda x, *_: F.relu6(x),
    "sigmoid": lambda x, *_: x.sigmoid(),
    "softmax": lambda x, axis, *_: x.softmax(axis),
}


def in_floats(name: str) -> Callable[..., Tensor] | None:
    """The float version of the operator `quantized::name`, which takes dequantised inputs."""
    function = next((f for start, f in _IN_FLOATS.items() if name.startswith(start)), None)
    if function is None:
        return None

    def run(*arguments: Any, **options: Any) -> Tensor:
        result = function(*arguments, *options.values())
        return result.relu() if "_relu" in name and name != "leaky_relu" else result

    return run
