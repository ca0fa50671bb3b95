"""Lets a recording skip the arithmetic of a module's layers.

A module that can be recorded runs the same operators whatever its tensors hold, so a recording
needs no true values. Verification, which uses them, catches a module that only seems to be such. A
costly operator is therefore run once for each form of its arguments, and after that gives zeros
that are laid out as its results were.

Only a CPU's work is skipped. Zeros can lead to an index that is out of range, after which
`tracing` records with true values. On a GPU, that error would spoil every later call.
"""

from typing import Any

import torch
from torch import Tensor

Layouts = dict[str, Any]
"""For each call of a costly operator, by a description of the call, the form of its results."""

_COSTLY = {
    *("convolution", "addmm", "mm", "bmm", "native_batch_norm", "native_layer_norm", "gelu"),
    *("max_pool2d_with_indices", "_softmax", "_scaled_dot_product_flash_attention_for_cpu"),
}


def _form(item: Any) -> Any:
    """A tensor's shape, strides and type. Anything else is kept."""
    if isinstance(item, Tensor):
        return tuple(item.shape), item.stride(), item.dtype
    return item


def run_or_skip(
    layouts: Layouts | None, operator: Any, arguments: Any, options: dict[str, Any]
) -> Any:
    """Zeros for a call that is in `layouts`. Any other is run, and noted there if it is costly."""
    is_costly = operator.overloadpacket.__name__ in _COSTLY and operator._overloadname == "default"
    if layouts is None or not (is_costly and arguments[0].is_cpu):
        return operator(*arguments, **options)
    call = repr((str(operator), *map(_form, (*arguments, *options, *options.values()))))
    if call in layouts:
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device="cpu").zero_()
            for shape, strides, dtype in layouts[call]
        ]
        return results[0] if len(results) == 1 else tuple(results)
    outputs = operator(*arguments, **options)
    each = outputs if isinstance(outputs, tuple) else (outputs,)
    if all(isinstance(x, Tensor) for x in each):
        layouts[call] = [*map(_form, each)]
    return outputs
