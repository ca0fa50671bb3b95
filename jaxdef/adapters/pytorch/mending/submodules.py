"""Intercepts the calls of a module's submodules, and differentiates a call by running it again."""

import contextlib
import dataclasses
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from jaxdef.adapters.pytorch.bridge.calling import submodules
from jaxdef.adapters.pytorch.mending.derivatives import as_leaf, gradients_of
from jaxdef.adapters.pytorch.mending.tape import Gradients, Operand, Work
from jaxdef.adapters.pytorch.python_state import modules_of
from jaxdef.adapters.pytorch.recording.recorder import tensors_in

Handler = Callable[[nn.Module, Callable[..., Any], Any, dict[str, Any]], Any]
# The most values that a call may compute in one backward pass. That is about 1 GB of activations.
MOST_VALUES = 1 << 28


def networks_in(module: nn.Module) -> list[nn.Module]:
    """Each other module with weights or children that this one can reach."""
    reached = modules_of(module)
    # DataParallel would copy an intercepted `forward` to its replicas, bound to the wrong device.
    replicated = {
        id(part)
        for x in reached
        if isinstance(x, nn.DataParallel) and len(x.device_ids) > 1
        for part in submodules(x.module)
    }
    return [
        x
        for x in reached
        if x is not module and id(x) not in replicated and isinstance(x, Hashable)
        if x._modules or x._parameters or isinstance(x, torch.jit.ScriptModule)
    ]


@contextlib.contextmanager
def intercepting(modules: Iterable[nn.Module], handle: Handler) -> Iterator[None]:
    """Send this thread's calls of the modules to `handle(module, forward, arguments, options)`.

    Each module's `forward` is shadowed until the block ends. A hook would not do, since it misses a
    direct call of `forward`.
    """
    thread: int | None = threading.get_ident()

    def shadow(module: nn.Module) -> types.MethodType:
        original = module.forward

        def forward(self: nn.Module, *arguments: Any, **options: Any) -> Any:
            if self is not module:  # The module has been copied, with this method.
                return type(self).forward(self, *arguments, **options)
            if threading.get_ident() != thread:
                return original(*arguments, **options)
            return handle(module, original, arguments, options)

        return types.MethodType(forward, module)

    with contextlib.ExitStack() as stack:
        for module in modules:
            if not hasattr(module, "forward"):  # Such as a scripted list of layers.
                continue
            method, attributes = shadow(module), vars(module)
            if "forward" in attributes:
                stack.callback(attributes.__setitem__, "forward", attributes["forward"])
            else:
                stack.callback(attributes.pop, "forward")
            attributes["forward"] = method
        try:
            yield
        finally:
            thread = None


def output_tensors(output: Any) -> list[Tensor]:
    """The tensors in what a module returns, which may be a dataclass."""
    if dataclasses.is_dataclass(output):
        output = vars(output)
    return list(tensors_in(output))


class FixedCall(nn.Module):
    """A network as a function of its first argument alone, which gives one of its outputs."""

    def __init__(self, network: nn.Module, arguments: Any, options: Any, position: int) -> None:
        super().__init__()
        self.network, self._position = network, position
        self._keyword = None if arguments else next(iter(options))
        self._arguments = arguments[1:]
        self._options = {name: x for name, x in options.items() if name != self._keyword}
        self.training = getattr(network, "training", False)

    def forward(self, x: Tensor) -> Tensor:
        if self._keyword:
            output = self.network(**{self._keyword: x}, **self._options)
        else:
            output = self.network(x, *self._arguments, **self._options)
        return output_tensors(output)[self._position]

    def _get_name(self) -> str:
        return self.network._get_name()


def pull_back_call(
    forward: Callable[..., Any],
    given: tuple[Any, dict[str, Any]],
    operands: Sequence[Operand],
    work: Work,
    cotangents: Gradients,
) -> Gradients:
    """Run a call again under autograd, a few rows at a time if it is large.

    `given` holds its arguments and options, with the `operands` in place of live tensors.
    """
    rows = len(operands[0].value) if operands[0].value.ndim else 1
    batched = [*(x.value for x in operands), *(x for x in cotangents if x is not None)]
    can_split = all(x.shape[:1] == (rows,) for x in batched)
    size = max(int(rows * MOST_VALUES / (work.values + 1)), 1) if can_split else rows

    def run(part: slice) -> Gradients:
        def cut(x: Tensor) -> Tensor:
            return x[part] if size < rows and x.shape[:1] == (rows,) else x

        leaves = {id(x): as_leaf(cut(x.value)) for x in operands if x.value.is_floating_point()}

        def prepared(item: Any) -> Any:
            if isinstance(item, Operand):
                return leaves.get(id(item), cut(item.value)).clone()
            return cut(item).clone() if isinstance(item, Tensor) else item

        arguments, options = tree_map(prepared, given, is_leaf=lambda x: isinstance(x, Operand))
        outputs = output_tensors(forward(*arguments, **options))
        own = [None if x is None else cut(x) for x in cotangents]
        return gradients_of(outputs, own, [leaves.get(id(x)) for x in operands])

    parts = [run(slice(start, start + size)) for start in range(0, rows, size)]
    if len(parts) == 1:
        return parts[0]
    return [None if x[0] is None else torch.cat(x) for x in zip(*parts, strict=True)]
