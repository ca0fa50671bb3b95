"""Writing down the ATen operators that a real forward pass applies to its input.

Work that does not depend on the input is left to PyTorch, and its results become weights. A write
in place becomes a new value, which other views of that memory take up when they are next read.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from jaxdef.adapters.pytorch.graph import INPUT, Node, Result, UntraceableError, Value
from jaxdef.adapters.pytorch.lowering import decomposition_of, lowered, why_refused
from jaxdef.adapters.pytorch.operators import OPERATORS
from jaxdef.adapters.pytorch.operators.views import Layout

DTYPES = {
    torch.float32: np.dtype(np.float32),
    torch.complex64: np.dtype(np.complex64),
    torch.bool: np.dtype(bool),
    torch.uint8: np.dtype(np.uint8),
    torch.int8: np.dtype(np.int8),
    torch.int16: np.dtype(np.int16),
    torch.int32: np.dtype(np.int32),
    torch.int64: np.dtype(np.int32),
}
_PLACEMENT = {"device", "layout", "memory_format", "non_blocking", "pin_memory"}
# These read only the shape and the type of their tensor.
_FACTORIES = {"empty_like", "full_like", "ones_like", "zeros_like"} | {
    f"new_{kind}" for kind in ("empty", "empty_strided", "full", "ones", "zeros")
}


class _Write(NamedTuple):
    layout: Layout
    value: Value
    hidden: bool
    """Whether autograd did not see it."""


@dataclasses.dataclass
class _Memory:
    made_here: bool = False
    live: bool = False
    """Whether it depends on the input."""
    before: Tensor | None = None
    """All that it held before it became live."""
    writes: list[_Write] = dataclasses.field(default_factory=list)
    weights: dict[tuple[Layout, torch.dtype], Value] = dataclasses.field(default_factory=dict)


class _Known(NamedTuple):
    tensor: Tensor
    """Held, so that its id stays its own."""
    value: Value
    writes: int
    """How many of the writes to its memory the value includes."""
    detached: bool


def _layout(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def tensors_in(argument: Any) -> Iterator[Tensor]:
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, tuple | list | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from tensors_in(item)


class Recorder(TorchDispatchMode):
    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.weights: dict[Value, Tensor] = {}
        self.refusal: str | None = None
        self._decomposing: list[Any] = []
        self._values = map(Value, itertools.count(1))
        self._memories = {inputs.untyped_storage(): _Memory(made_here=True, live=True)}
        self._known = {id(inputs): _Known(inputs, INPUT, 0, False)}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or PyTorch imports its compiler, which takes seconds.

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason  # The module may catch the error.
        raise UntraceableError(reason)

    def _memory(self, tensor: Tensor) -> _Memory:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            self.refuse("it uses sparse, nested or quantised tensors")
        storage = tensor.untyped_storage()
        if storage not in self._memories:
            self._memories[storage] = _Memory()
        return self._memories[storage]

    def is_live(self, tensor: Tensor) -> bool:
        return self._memory(tensor).live

    def _dtype(self, dtype: torch.dtype) -> np.dtype:
        if dtype not in DTYPES:
            self.refuse(f"it computes in {str(dtype).removeprefix('torch.')}")
        return DTYPES[dtype]

    def _emit(self, operator: str, arguments: Any, like: list[Tensor], **options: Any) -> Any:
        results = [Result(next(self._values), tuple(x.shape), self._dtype(x.dtype)) for x in like]
        self.nodes.append(Node(operator, arguments, tuple(options.items()), tuple(results)))
        return [result.value for result in results]

    def _weight(self, tensor: Tensor) -> Value:
        value = next(self._values)
        self.weights[value] = tensor
        return value

    def read(self, tensor: Tensor) -> Value:
        """The value that the tensor holds now."""
        memory, layout = self._memory(tensor), _layout(tensor)
        if not memory.live:
            if (layout, tensor.dtype) not in memory.weights:
                # An alias, since the tensor itself may yet be reshaped in place.
                memory.weights[layout, tensor.dtype] = self._weight(tensor.detach())
            return memory.weights[layout, tensor.dtype]
        if known := self._known.get(id(tensor)):
            _, value, seen, detached = known
        elif memory.before is not None and memory.before.dtype == tensor.dtype:
            value, seen, detached = self._weight(memory.before.as_strided(*layout)), 0, False
        else:
            self.refuse("it reaches a tensor's memory without an operator")
        for write in memory.writes[seen:]:
            if write.hidden and tensor.requires_grad:
                self.refuse("it changes a tensor in place where autograd does not see it")
            arguments = value, layout, write.value, write.layout
            (value,) = self._emit("overwritten", arguments, [tensor])
            if detached:
                (value,) = self._emit("detach", (value,), [tensor])
        self._known[id(tensor)] = _Known(tensor, value, len(memory.writes), detached)
        return value

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            value = self.read(argument)
            if self.is_live(argument) and not torch.is_grad_enabled():
                (value,) = self._emit("detach", (value,), [argument])
            return value
        if isinstance(argument, Layout):
            return argument
        if isinstance(argument, tuple | list):
            return tuple(map(self._argument, argument))
        return self._dtype(argument) if isinstance(argument, torch.dtype) else argument

    def _prepare_write(self, target: Tensor, live: bool) -> None:
        memory = self._memory(target)
        if not memory.made_here:
            self.refuse("it changes its own tensors as it runs")
        for value in memory.weights.values():  # They were read as they are now.
            self.weights[value] = self.weights[value].clone()
        memory.weights.clear()
        if live and not memory.live:
            size = target.untyped_storage().nbytes() // target.element_size()
            memory.before, memory.live = target.as_strided((size,), (1,), 0).clone(), True

    def _run_constant(self, operator: Any, name: str, arguments: Any, options: Any) -> Any:
        given = {id(self._memory(x)) for x in tensors_in((arguments, options))}
        outputs = operator(*arguments, **options)
        for output in tensors_in(outputs):
            memory = self._memory(output)
            memory.made_here |= id(memory) not in given or name == "lift_fresh"
            if "empty" in name:  # Or two traces would differ.
                output.zero_()
        return outputs

    def _run_decomposed(self, operator: Any, arguments: Any, options: Any) -> Any:
        decomposition, outputs = decomposition_of(operator), NotImplemented
        if decomposition and operator not in self._decomposing:  # Some lead back to the operator.
            self._decomposing.append(operator)
            with self:
                outputs = decomposition(*arguments, **options)
            self._decomposing.pop()
        if outputs is NotImplemented:
            self.refuse(f"{(*self._decomposing, operator)[0]} has no rule")
        return outputs

    def _run_live(
        self, operator: Any, name: str, arguments: Any, options: Any, target: Tensor | None
    ) -> Any:
        first = next(tensors_in(arguments), None)
        if name == "as_strided":
            rule, given = name, (arguments[0], _layout(arguments[0]), *arguments[1:])
        else:
            try:
                rule, given = lowered(operator, name, arguments, options, self.is_live)
            except UntraceableError as error:
                self.refuse(str(error))
        if rule not in OPERATORS:
            return self._run_decomposed(operator, arguments, options)
        given = self._argument(given)
        named = {k: self._argument(x) for k, x in options.items() if k not in {*_PLACEMENT, "out"}}
        known = self._known.get(id(first))
        detached = name == "detach" or bool(known and known.detached)
        if target is not None:
            self._prepare_write(target, live=True)
        outputs = operator(*arguments, **options)
        tensors = list(tensors_in(outputs))
        for tensor, value in zip(tensors, self._emit(rule, given, tensors, **named), strict=True):
            memory = self._memory(tensor)
            if tensor.is_conj() or tensor.is_neg():
                self.refuse("it conjugates a complex tensor")
            if tensor is target:
                if tensor.requires_grad and not torch.is_grad_enabled():
                    self.refuse("it changes a tensor in place where autograd does not see it")
                hidden = detached or not torch.is_grad_enabled()
                memory.writes.append(_Write(_layout(tensor), value, hidden))
            is_view = memory.live
            memory.made_here = memory.live = True
            self._known[id(tensor)] = _Known(
                tensor, value, len(memory.writes), detached and is_view
            )
        return outputs

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options, name = options or {}, operator.overloadpacket.__name__
        if name.startswith("__i"):  # As `__iand__`.
            name = f"__{name[3:]}"
        elif not name.endswith("__"):
            name = name.removesuffix("_")
        if operator.namespace != "aten":
            name = f"{operator.namespace}.{name}"
        live = name not in _FACTORIES and any(map(self.is_live, tensors_in((arguments, options))))
        if reason := why_refused(operator, name, arguments, options, live):
            self.refuse(reason)
        targets: list[Tensor] = []
        if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
            for place, slot in enumerate(operator._schema.arguments):
                if slot.alias_info and slot.alias_info.is_write:
                    given = arguments[place] if place < len(arguments) else options.get(slot.name)
                    targets += tensors_in(given)
        if live:
            if len(targets) > 1:
                self.refuse(f"{operator} has no rule")
            return self._run_live(operator, name, arguments, options, next(iter(targets), None))
        for target in targets:
            self._prepare_write(target, live=False)
        return self._run_constant(operator, name, arguments, options)
