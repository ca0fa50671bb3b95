"""What the recorder knows of particular ATen operators.

Some make a module untraceable, some are recorded in a simpler form than they are called in, and the
unsupported ones may have a decomposition. A tensor is "live" if it depends on the module's input.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jaxdef.adapters.pytorch.graph import UntraceableError

_RESAMPLING = {
    *("upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d"),
    *("_upsample_nearest_exact2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    *("_upsample_lanczos2d_aa", "_adaptive_avg_pool2d"),
}
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
# An operator that is tagged as random draws nothing if one of these arguments is 0 or False.
_RANDOMNESS_SWITCHES = "dropout_p", "train", "training"


def _slope_at_bounds(bound: Any) -> float:
    """Measure `clamp`'s gradient on a bound, for bounds that are made by `bound`."""
    with torch.inference_mode(False), torch.enable_grad():
        pixel = torch.zeros((), device="cpu", requires_grad=True)
        return float(torch.autograd.grad(pixel.clamp(bound(0.0), bound(1.0)), pixel)[0])


# Pixels often lie on a clamp's bounds, and releases of PyTorch differ on the slope there.
_CLAMP_SLOPES = {"default": _slope_at_bounds(float), "Tensor": _slope_at_bounds(torch.tensor)}


def _arguments_by_name(operator: Any, arguments: Any, options: dict[str, Any]) -> dict[str, Any]:
    """All of a call's arguments by name, including the defaults."""
    slots = operator._schema.arguments
    given = {slot.name: x for slot, x in zip(slots, arguments, strict=False)}
    return {slot.name: slot.default_value for slot in slots} | given | options


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _is_integer_scalar(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.ndim and not (x.is_floating_point() or x.is_complex())


def refusal_reason(
    operator: Any, name: str, arguments: Any, options: dict[str, Any], live: bool
) -> str | None:
    """Why a recording of this call would not hold for other calls, or None if it would.

    `live` says whether the operator reads a live tensor.
    """
    if torch.Tag.nondeterministic_seeded in operator.tags:
        named = _arguments_by_name(operator, arguments, options)
        if all(named[x] or named[x] is None for x in _RANDOMNESS_SWITCHES if x in named):
            return f"it draws random numbers ({name})"
    if not live:
        return None
    if torch.Tag.data_dependent_output in operator.tags:
        return "it turns the image into a Python number or condition"
    if torch.Tag.dynamic_output_shape in operator.tags and name != "index":
        return f"a shape in it depends on the image ({name})"
    views_as_other_type = name == "view" and operator._overloadname == "dtype"
    if views_as_other_type or name in ("set", "resize", "resize_as"):
        return "it reinterprets a tensor's memory"
    return None


def _resampling_matrix(operator: Any, arguments: Any, axis: int) -> Tensor:
    """The matrix by which PyTorch resizes one axis, found by resizing an identity matrix."""
    images, size, *rest = arguments
    flags = [x for x in rest if isinstance(x, bool)]
    scales = [*rest[len(flags) :], None, None][axis]
    eye = torch.eye(images.shape[axis - 2], device=images.device)[None, :, :, None]
    eye = eye.expand(-1, -1, -1, 2).contiguous()
    return operator(eye, [size[axis], 2], *flags, *([] if scales is None else [scales]))[0, ..., 0]


def restate(
    operator: Any, name: str, arguments: Any, options: Any, is_live: Callable[[Tensor], bool]
) -> tuple[str, Any]:
    """The operator's name and positional arguments, as they are to be recorded.

    This settles, while PyTorch is at hand, what a rule could not work out from the recording.
    """
    if name in _RESAMPLING and operator._overloadname == "default":
        if not arguments[0].is_floating_point():
            raise UntraceableError("it resizes an image of integers")
        matrices = [_resampling_matrix(operator, arguments, axis) for axis in (0, 1)]
        return "resample", (arguments[0], *matrices)
    if name in ("clamp", "clamp_min", "clamp_max"):
        x, low, high = (*arguments, None, None)[:3]
        bounds = (None, low) if name == "clamp_max" else (low, high)
        slope = _CLAMP_SLOPES["Tensor" if "Tensor" in operator._overloadname else "default"]
        return "clamp", (x, *bounds, slope)
    if name == "div" and not options:
        x, divisor = arguments
        # CUDA's kernel multiplies by a number's reciprocal, which rounds differently.
        if isinstance(divisor, int | float) and divisor and x.is_cuda:
            return "mul", (x, 1 / divisor)
    if name in _COMPARISONS and _is_integer_scalar(arguments[1]) and not is_live(arguments[1]):
        # PyTorch casts a 0-d tensor to the other operand's type, where JAX would widen that.
        return name, (arguments[0], arguments[1].to(torch.result_type(*arguments)))
    if name in ("mm", "addmm") and not options:
        *bias, x, weight = arguments
        if not is_live(weight) and weight.t().is_contiguous():  # Saves a transposed copy.
            return "linear", (x, weight.t(), *bias)
    if name in ("index", "index_put") and any(map(_is_mask, arguments[1])):
        array, indices, *rest = arguments
        if not any(_is_mask(x) and is_live(x) for x in indices):
            # A constant mask becomes the integer indices that it stands for.
            spread = [x.nonzero().unbind(1) if _is_mask(x) else [x] for x in indices]
            return name, (array, [x for group in spread for x in group], *rest)
        if name == "index_put" and len(indices) == 1 and rest[0].numel() == 1 and not any(rest[1:]):
            return "fill_where", (array, indices[0], rest[0])
        raise UntraceableError("a shape in it depends on the image (indexing by a mask)")
    return name, arguments


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    """PyTorch's own definition of the operator in terms of simpler ones, if it has one."""
    if operator.namespace == "prims":
        return getattr(operator, "impl_aten", None)
    if operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return operator.decompose
    from torch._decomp import decomposition_table

    return decomposition_table.get(operator)
