"""The derivative of each ATen operator on a tape: its own, or a surrogate where it has none.

    rounding, signs, casts, bit masks, random draws around a value    the identity
    a comparison that becomes a number                                that of the difference
    a look-up in a fixed table of levels                              the table's mean slope
    a one-hot code of levels                                          its central difference
    a quantised layer                                                 that of its float weights
    arithmetic on integers                                            that of the same on floats

The operator is run again under autograd, on float copies of the values that it read.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from jaxdef.adapters.pytorch.bridge.memory import is_out_of_memory
from jaxdef.adapters.pytorch.mending.quantised import in_floats
from jaxdef.adapters.pytorch.mending.results import Kind
from jaxdef.adapters.pytorch.mending.tape import Gradients, Operand, Work
from jaxdef.adapters.pytorch.recording.recorder import tensors_in

ROUNDINGS = {
    *("round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "heaviside"),
    *("floor_divide", "bucketize", "searchsorted"),
}
CASTS = {"_to_copy", "to", "type_as"}
_COMPARISON_SIGNS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_QUANTISATIONS = {"quantize_per_tensor", "quantize_per_channel", "dequantize"}
_LOOKUPS = {"index", "take", "index_select"}
# The arguments that choose elements. They keep their type, and get no gradient.
_SELECTORS = {"index", "indices", "mask", "condition", "target"}


def _identity(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x


def _product(x: Tensor, y: Tensor) -> Tensor:
    return x * y


def _union(x: Tensor, y: Tensor) -> Tensor:
    return x + y - x * y


def _bucket(x: Tensor, edges: Tensor, **_: Any) -> Tensor:
    return x * (edges.shape[-1] - 1) / (edges.max() - edges.min())


def _look_up(table: Tensor, *arguments: Any) -> Tensor:
    (index,) = tensors_in(arguments)
    return index * (table[-1].float() - table[0].float()) / max(len(table) - 1, 1)


_SMOOTH: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(ROUNDINGS | CASTS | _QUANTISATIONS, _identity),
    **dict.fromkeys(("lshift", "bitwise_left_shift"), lambda x, bits: x * 2.0**bits),
    **dict.fromkeys(("rshift", "bitwise_right_shift"), lambda x, bits: x / 2.0**bits),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: -x),
    **dict.fromkeys(("remainder", "fmod", "frac"), lambda x, *_: 0 * x),  # As in x − x % step.
    "floor_divide": lambda x, y: x / y,
    "div": lambda x, y, **_: x / y,
    "bucketize": _bucket,
    "searchsorted": lambda edges, x, **_: _bucket(x, edges),
    "logical_and": _product,
    "logical_or": _union,
}


def operator_name(operator: Any) -> str:
    """The name with no mark of working in place: `add` for `add_`, `and` for `__iand__`."""
    name = operator.overloadpacket.__name__
    if name.startswith("__"):
        return name.strip("_").removeprefix("i")
    return name.removesuffix("_")


def _operands(arguments: Any) -> list[Operand]:
    if isinstance(arguments, Operand):
        return [arguments]
    if isinstance(arguments, tuple | list):
        return [operand for item in arguments for operand in _operands(item)]
    return []


def _is_mask(argument: Any) -> bool:
    """Whether it is the result of a comparison, perhaps cast to another type."""
    if not isinstance(argument, Operand):
        return False
    last = argument.sources[-1]
    is_cast_mask = last.name in CASTS and _is_mask(last.inputs[0])
    return argument.value.dtype == torch.bool or is_cast_mask


def _is_random_mask(mask: Operand) -> bool:
    """Whether it compares probabilities with a tensor of draws, as `rand_like(p) < p` does."""
    last = mask.sources[-1]
    if last.name in CASTS:
        return _is_random_mask(last.inputs[0])
    has_draws = any(x.shape == mask.value.shape for x in last.constants)
    return last.name in _COMPARISON_SIGNS and has_draws


def _one_hot_levels(zeros: Tensor, axis: int, level: Tensor, value: float) -> Tensor:
    """A linear function of `level`, with the central difference of its one-hot code as slope."""
    exact, highest = level.detach().long(), zeros.shape[axis] - 1
    above, below = (
        torch.zeros_like(zeros).float().scatter(axis, (exact + x).clamp(0, highest), value)
        for x in (1, -1)
    )
    return level * (above - below) / 2


class Operation:
    """A call of an ATen operator, with an `Operand` for each tensor that depends on the image."""

    def __init__(self, operator: Any, arguments: Sequence[Any], options: dict[str, Any]) -> None:
        self.name = operator_name(operator)
        self.operands = _operands([*arguments, *options.values()])
        self._operator, self._arguments, self._options = operator, arguments, options

    def _is_table_lookup(self) -> bool:
        table = self._arguments[0]
        if self.name not in _LOOKUPS or not isinstance(table, Tensor) or table.ndim != 1:
            return False
        return not _is_mask(self.operands[0]) and bool((table[1:] >= table[:-1]).all())

    def _chooses_constants(self) -> bool:
        """Whether it is a choice such as `where(x < 0.5, 0, 1)`."""
        return self.name == "where" and not _operands(self._arguments[1:])

    def _is_one_hot(self) -> bool:
        """Whether it sets one element of a constant for each value, as a thermometer code does."""
        if self.name != "scatter" or len(self.operands) != 1 or self._options:
            return False
        _, axis, index, value = self._arguments
        is_number = isinstance(value, int | float)
        return is_number and isinstance(index, Operand) and index.value.shape[axis] == 1

    def _function(self) -> Callable[..., Any]:
        """The function whose derivative is used."""
        name = self.name
        if self._operator.namespace == "quantized":
            return in_floats(name) or _identity
        if name in _COMPARISON_SIGNS:
            return lambda x, y: _COMPARISON_SIGNS[name] * (x - y)
        if name in ("and", "bitwise_and", "or", "bitwise_or"):
            if not _is_mask(self.operands[0]):
                return _identity
            return _product if "and" in name else _union
        if self._is_table_lookup():
            return _look_up
        if self._is_one_hot():
            return _one_hot_levels
        if self._chooses_constants():
            return lambda condition, high, low: condition * (high - low)
        if torch.Tag.nondeterministic_seeded in self._operator.tags and "attention" not in name:
            is_refill = self._operator._schema.is_mutable and "dropout" not in name
            return (lambda x, *_, **__: 0 * x) if is_refill else _identity
        return _SMOOTH.get(name, self._operator)

    def _selectors(self) -> list[Operand]:
        """The operands that only choose among values, as the mask does in `x * (x > 0)`."""
        if self._is_table_lookup() or self._chooses_constants() or self._is_one_hot():
            return []
        masks = [x for x in self.operands if _is_mask(x)]
        if self.name == "mul" and len(masks) == 1 and len(self.operands) == 2:
            # A random mask keeps its derivative, which makes the mean over draws right.
            return [] if _is_random_mask(masks[0]) else masks
        slots = zip(self._operator._schema.arguments, self._arguments, strict=False)
        return _operands([argument for slot, argument in slots if slot.name in _SELECTORS])

    def _makes_number_of_comparison(self) -> bool:
        """Whether a comparison's result is used as a number, and not only to choose values."""
        selectors = {id(x) for x in self._selectors()}
        return any(x.value.dtype == torch.bool and id(x) not in selectors for x in self.operands)

    def reads_codebook(self, result: Tensor) -> bool:
        """Whether it picks floats from a fixed table, by indices that depend on the image."""
        if self.name not in (*_LOOKUPS, "embedding", "gather") or not result.is_floating_point():
            return False
        return isinstance(self._arguments[0], Tensor) and not self._is_table_lookup()

    def cut(self, result: Tensor) -> tuple[Kind, str] | None:
        """The kind and the name of the cut that it makes in autograd's gradient, if any."""
        if self._operator.namespace == "quantized" or result.is_quantized:
            return "quantised", "quantised layers"
        if self.name in ROUNDINGS or self._options.get("rounding_mode"):
            return "hard-step", f"`{self.name}`"
        is_cast = self.name in CASTS and self.operands[0].value.is_floating_point()
        if is_cast and not (result.is_floating_point() or result.is_complex()):
            return "hard-step", f"a cast to {str(result.dtype).removeprefix('torch.')}"
        if self.reads_codebook(result):
            return "hard-step", "a look-up in a codebook"
        if result.dtype != torch.bool and self._makes_number_of_comparison():
            return "hard-step", "a comparison"
        return None

    def work(self, results: list[Tensor]) -> Work:
        """Its results' size, and its arithmetic, which for most operators is the same number."""
        values, products = sum(x.numel() for x in results), 0
        tensors = [x.value if isinstance(x, Operand) else x for x in self._arguments]
        if self._operator.namespace == "aten" and self.name in ("convolution", "conv2d", "linear"):
            products = tensors[1][0].numel()
        elif self.name in ("mm", "bmm", "addmm", "matmul"):
            products = tensors[1 if self.name == "addmm" else 0].shape[-1]
        return Work(values, values * (1 + 2 * products))

    def pull_back(self, cotangents: Gradients) -> Gradients:
        """A gradient for each operand. If the operator has no derivative, it is the identity."""
        selectors = {id(x) for x in self._selectors()}
        leaves = {id(x): as_leaf(x.value) for x in self.operands if id(x) not in selectors}

        def prepared(item: Any) -> Any:
            if isinstance(item, Operand):  # Clone it, since the operator may work in place.
                return leaves.get(id(item), item.value).clone()
            if isinstance(item, Tensor):
                item = item.dequantize() if item.is_quantized else item
                is_written = self._operator._schema.is_mutable
                if is_written and item is self._arguments[0] and not item.is_complex():
                    item = item.float()
                return item.clone() if is_written or item.is_inference() else item
            return item

        arguments, options = tree_map(
            prepared, (self._arguments, self._options), is_leaf=lambda x: isinstance(x, Operand)
        )
        wanted = [leaves.get(id(x)) for x in self.operands]
        try:
            return gradients_of(self._function()(*arguments, **options), cotangents, wanted)
        except (RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
        first = cotangents[0]
        fits = first is not None and wanted[0] is not None and wanted[0].shape == first.shape
        return [first] if fits else []


def as_leaf(value: Tensor) -> Tensor:
    """A float copy that autograd can differentiate by."""
    is_inexact = value.is_floating_point() or value.is_complex()
    return (value.clone() if is_inexact else value.float()).requires_grad_()


def gradients_of(outputs: Any, cotangents: Gradients, leaves: Gradients) -> Gradients:
    """The vector-Jacobian product for each leaf, or None where there is none."""
    # Differentiate a weighted sum: given `grad_outputs`, PyTorch would import SymPy.
    terms = [
        (output * cotangent.conj()).sum().real
        for output, cotangent in zip(tensors_in(outputs), cotangents, strict=False)
        if cotangent is not None and output.requires_grad
    ]
    present = [leaf for leaf in leaves if leaf is not None]
    if not terms or not present:
        return []
    found = iter(torch.autograd.grad(sum(terms[1:], terms[0]), present, allow_unused=True))
    return [None if leaf is None else next(found) for leaf in leaves]
