"""Intercepts the ATen operators of a real forward pass, and records those that read the input.

A tensor is "live" if it depends on the input. Operators on live tensors become nodes of the graph.
All other work is left to PyTorch, and its results become weights: parameters, masks, position
tables and so on.

The graph has no mutation. A write in place is recorded as a new value, and each other view of the
same memory catches up with it, through an `overwritten` node, when it is next read.
"""

import dataclasses
import itertools
from collections.abc import Container, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from jaxdef.adapters.pytorch.dispatch import DispatchMode
from jaxdef.adapters.pytorch.graph import INPUT, Layout, Node, Result, UntraceableError, Value
from jaxdef.adapters.pytorch.recording.aten import decomposition_of, refusal_reason, restate
from jaxdef.adapters.pytorch.recording.skipping import Layouts, run_or_skip

# The supported types. JAX has no 64-bit integers by default, so those are narrowed.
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
# A longer graph would take minutes to compile, and its recording gigabytes to hold.
_MOST_NODES = 12_000
# Options that say only where or how a tensor is stored, and are not recorded.
_PLACEMENT = {"device", "layout", "memory_format", "non_blocking", "pin_memory"}
# These read only their tensor's shape and type, so their results are not live.
_FACTORIES = {"empty_like", "full_like", "ones_like", "zeros_like"} | {
    f"new_{kind}" for kind in ("empty", "empty_strided", "full", "ones", "zeros")
}


class _Write(NamedTuple):
    """A write in place to live memory: where it went, and the value that was written."""

    layout: Layout
    value: Value
    hidden: bool
    """Whether autograd did not see it, because it went through `detach` or `no_grad`."""


@dataclasses.dataclass
class _Memory:
    """What is known of one tensor storage, which several views may share."""

    made_here: bool = False
    """Whether this forward pass allocated it. Writing to any other would change the module."""
    live: bool = False
    """Whether it depends on the input."""
    before: Tensor | None = None
    """A copy of its contents from before a live value was first written into it."""
    writes: list[_Write] = dataclasses.field(default_factory=list)
    weights: dict[tuple[Layout, torch.dtype], Value] = dataclasses.field(default_factory=dict)
    """While it is not live: the weight that each of its views has been read as."""


class _Tracked(NamedTuple):
    """A live tensor, and the value in the graph that it last held."""

    tensor: Tensor
    """Kept alive, so that no other tensor gets its `id`."""
    value: Value
    writes: int
    """How many of the writes to its memory the value includes."""
    detached: bool
    """Whether it is a view that was taken through `detach`."""


def _layout(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def tensors_in(argument: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists and dictionaries."""
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, tuple | list | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from tensors_in(item)


def _functional_name(operator: Any) -> str:
    """The operator's name without its mark of working in place: `add` for `add_`."""
    name = operator.overloadpacket.__name__
    if name.startswith("__i"):  # `__iand__` becomes `__and__`.
        name = f"__{name[3:]}"
    elif not name.endswith("__"):
        name = name.removesuffix("_")
    return name if operator.namespace == "aten" else f"{operator.namespace}.{name}"


def _written_tensors(operator: Any, arguments: Any, options: dict[str, Any]) -> list[Tensor]:
    """The tensors whose elements the call overwrites. Reshaping one in place does not count."""
    if not operator._schema.is_mutable or torch.Tag.inplace_view in operator.tags:
        return []
    written: list[Tensor] = []
    for position, slot in enumerate(operator._schema.arguments):
        if slot.alias_info and slot.alias_info.is_write:
            given = arguments[position] if position < len(arguments) else options.get(slot.name)
            written += tensors_in(given)
    return written


class Recorder(DispatchMode):
    """Records the operators that run inside its `with` block.

    Args:
        inputs: the tensor that the module will be given.
        supported: the names of the operators that may be recorded. Any other is decomposed.
        layouts: the known forms of costly operators' results, which spare their arithmetic. With
            None, every operator is run.
    """

    def __init__(self, inputs: Tensor, supported: Container[str], layouts: Layouts | None) -> None:
        super().__init__()
        self._supported, self._layouts = supported, layouts
        self.nodes: list[Node] = []
        self.weights: dict[Value, Tensor] = {}
        self.refusal: str | None = None
        """Why the module cannot be recorded, if it cannot."""
        self._decomposing: list[Any] = []
        self._values = map(Value, itertools.count(1))
        self._memories = {inputs.untyped_storage(): _Memory(made_here=True, live=True)}
        self._tracked = {id(inputs): _Tracked(inputs, INPUT, 0, False)}

    def refuse(self, reason: str) -> NoReturn:
        """Stop with `UntraceableError`. The reason is also kept, as the module may catch it."""
        self.refusal = self.refusal or reason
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
        """Append a node with results shaped like the tensors in `like`, and return their values."""
        if len(self.nodes) >= _MOST_NODES:
            self.refuse(f"it runs more than {_MOST_NODES:,} operators, as a long loop does")
        results = [Result(next(self._values), tuple(x.shape), self._dtype(x.dtype)) for x in like]
        self.nodes.append(Node(operator, arguments, tuple(options.items()), tuple(results)))
        return [result.value for result in results]

    def _weight(self, tensor: Tensor) -> Value:
        value = next(self._values)
        self.weights[value] = tensor
        return value

    def read(self, tensor: Tensor) -> Value:
        """The value that the tensor holds now, after any writes through other views."""
        memory, layout = self._memory(tensor), _layout(tensor)
        if not memory.live:
            if (layout, tensor.dtype) not in memory.weights:
                # Keep an alias, since the tensor itself may later be reshaped in place.
                memory.weights[layout, tensor.dtype] = self._weight(tensor.detach())
            return memory.weights[layout, tensor.dtype]
        if tracked := self._tracked.get(id(tensor)):
            _, value, seen, detached = tracked
        elif memory.before is not None and memory.before.dtype == tensor.dtype:
            # An older view of memory that has since become live starts from its old contents.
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
        self._tracked[id(tensor)] = _Tracked(tensor, value, len(memory.writes), detached)
        return value

    def _argument(self, argument: Any) -> Any:
        """An argument as the graph holds it. Under `no_grad`, live tensors are detached."""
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
        """Save whatever the graph still needs of memory that is about to be overwritten."""
        memory = self._memory(target)
        if not memory.made_here:
            self.refuse("it changes its own tensors as it runs")
        for value in memory.weights.values():  # Earlier nodes read the old contents.
            self.weights[value] = self.weights[value].clone()
        memory.weights.clear()
        if live and not memory.live:
            size = target.untyped_storage().nbytes() // target.element_size()
            memory.before, memory.live = target.as_strided((size,), (1,), 0).clone(), True

    def _run_constant(self, operator: Any, name: str, arguments: Any, options: Any) -> Any:
        """Run an operator that reads no live tensor, and note which memory it allocates."""
        given = {id(self._memory(x)) for x in tensors_in((arguments, options))}
        outputs = operator(*arguments, **options)
        for output in tensors_in(outputs):
            memory = self._memory(output)
            memory.made_here |= id(memory) not in given or name == "lift_fresh"
            if "empty" in name:  # Uninitialised memory would make two recordings differ.
                output.zero_()
        return outputs

    def _run_decomposed(self, operator: Any, arguments: Any, options: Any) -> Any:
        """Run an unsupported operator through its decomposition, whose operators are recorded."""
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
        """Run and record an operator that reads a live tensor, and may write to `target`."""
        first = next(tensors_in(arguments), None)
        if name == "as_strided":
            rule, given = name, (arguments[0], _layout(arguments[0]), *arguments[1:])
        else:
            try:
                rule, given = restate(operator, name, arguments, options, self.is_live)
            except UntraceableError as error:
                self.refuse(str(error))
        if rule not in self._supported:
            return self._run_decomposed(operator, arguments, options)
        given = self._argument(given)
        named = {k: self._argument(x) for k, x in options.items() if k not in {*_PLACEMENT, "out"}}
        tracked = self._tracked.get(id(first))
        detached = name == "detach" or bool(tracked and tracked.detached)
        if target is not None:
            self._prepare_write(target, live=True)
        outputs = run_or_skip(self._layouts, operator, arguments, options)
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
            is_view = memory.live  # New memory is not yet marked.
            memory.made_here = memory.live = True
            self._tracked[id(tensor)] = _Tracked(
                tensor, value, len(memory.writes), detached and is_view
            )
        return outputs

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options, name = options or {}, _functional_name(operator)
        live = name not in _FACTORIES and any(map(self.is_live, tensors_in((arguments, options))))
        if reason := refusal_reason(operator, name, arguments, options, live):
            self.refuse(reason)
        targets = _written_tensors(operator, arguments, options)
        if live:
            if len(targets) > 1:
                self.refuse(f"{operator} has no rule")
            return self._run_live(operator, name, arguments, options, next(iter(targets), None))
        for target in targets:
            self._prepare_write(target, live=False)
        return self._run_constant(operator, name, arguments, options)
