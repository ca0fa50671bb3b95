"""Rewrites a graph whose batch size is fixed, so that it computes one image and not a whole batch.

The size is written into the graph's reshapes and constants. Where it lies in each is worked out
from the shapes, and may be guessed wrongly, so the caller verifies the result.
"""

import math
from typing import Any

import numpy as np

from jaxdef.adapters.onnx.tensors import Shape, Tensor, call, in_order, mapped, tensors_in

# The operators whose constant operands may be repeated for each image, as a class token is.
_COMBINING = {"cat", "add", "sub", "mul", "div", "where"}


def _shrunk_axes(old: Tensor, new: Tensor) -> list[int]:
    """The axes that hold the batch, counted from the end."""
    return [axis for axis in range(-old.ndim, 0) if old.shape[axis] != new.shape[axis]]


def _reshaped(old: Tensor, new: Tensor, target: Shape) -> Shape:
    """The shape to give `new`, where `old` was given `target`."""
    count = old.size // new.size
    if count == 1:
        return target
    (axis,) = _shrunk_axes(old, new)
    start = math.prod(old.shape[:axis])
    end = start * old.shape[axis]
    # Of the axes that are made from the batch's, prefer one that is the batch and nothing else.
    candidates = [
        place
        for place, size in enumerate(target)
        if start < math.prod(target[: place + 1]) < end * size and size % count == 0
    ]
    chosen = min(candidates, key=lambda place: target[place] != count)
    return tuple(size // count if place == chosen else size for place, size in enumerate(target))


def _narrowed(tensor: Tensor, known: dict[Tensor, Tensor]) -> Tensor:
    """The tensor, made from the narrowed forms of its arguments."""
    old = max(tensors_in(tensor.arguments), key=lambda x: x.size // known[x].size)
    new = known[old]
    if tensor.operator == "view":
        return new.reshape(_reshaped(old, new, tensor.shape))
    if tensor.operator == "_to_copy":
        return new.astype(tensor.dtype)
    if tensor.operator == "expand":
        shape = list(tensor.shape)
        for axis in _shrunk_axes(old, new):
            shape[axis] = new.shape[axis]
        return call("expand", new, shape)

    def narrow(x: Any) -> Any:
        if isinstance(x, Tensor):
            return known[x]
        for axis in _shrunk_axes(old, new) if tensor.operator in _COMBINING else ():
            if -axis <= x.ndim and x.shape[axis] == old.shape[axis]:
                x = x.take(np.arange(new.shape[axis]), axis)
        return x

    return call(tensor.operator, *mapped(narrow, tensor.arguments))


def for_one_image(output: Tensor, batch: Tensor, image: Tensor) -> Tensor:
    """`output`, computed from `image` in the place of `batch`, which is that image repeated."""
    known = {batch: image}
    for tensor in in_order(output):
        if tensor.number > batch.number:
            known[tensor] = _narrowed(tensor, known)
    return known[output]
