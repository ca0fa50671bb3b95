"""Records a module, and checks that the recording can stand for every call of it.

Each check raises `UntraceableError` with a reason for the user. Together they rule out a module
that branches on the image, takes it out of PyTorch, draws random numbers, changes its own state,
has its own backward pass, or computes in anything but float32.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jaxdef.adapters.outputs import logits_in
from jaxdef.adapters.pytorch.bridge import Bridge
from jaxdef.adapters.pytorch.bridge.calling import (
    evaluating,
    on_worker_thread,
    submodules,
    to_torch,
)
from jaxdef.adapters.pytorch.graph import Graph, UntraceableError, Value, needed_for
from jaxdef.adapters.pytorch.python_state import python_state
from jaxdef.adapters.pytorch.recording.recorder import DTYPES, Recorder, tensors_in
from jaxdef.adapters.pytorch.recording.skipping import Layouts
from jaxdef.core.errors import cause_of

T = TypeVar("T")

# Functions that use a tensor without running an ATen operator, and why each prevents a recording.
_ESCAPES = {
    **dict.fromkeys(
        ("numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "__reduce_ex__"),
        "it takes the image out of PyTorch, as .numpy() and .tolist() do",
    ),
    **dict.fromkeys(("backward", "grad"), "it takes gradients in its forward pass"),
    "register_hook": "it has a backward hook",
}


class Trace(NamedTuple):
    """A graph, and the values of its weights."""

    graph: Graph
    weights: list[Any]


class _EscapeGuard(TorchFunctionMode):
    """Refuses calls through which a live tensor would be used without the recorder seeing it."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        reason, watched = _ESCAPES.get(name), arguments
        if name == "__set__" and function.__self__ is torch._C.TensorBase.data:
            reason = "it assigns to a tensor's .data"
        elif name in ("tensor", "as_tensor", "new_tensor"):
            reason = "it turns the image into a Python number or condition"
            watched = [x for x in arguments if isinstance(x, list | tuple)]
        if reason and any(map(self.recorder.is_live, tensors_in(watched))):
            self.recorder.refuse(reason)
        return function(*arguments, **(options or {}))


def _check_submodules(module: torch.nn.Module, like: Tensor) -> None:
    """Refuse what can be seen without running the module."""
    if like.dtype != torch.float32:
        raise UntraceableError(f"it computes in {str(like.dtype).removeprefix('torch.')}")
    for part in submodules(module):
        if isinstance(part, torch.jit.ScriptModule):
            raise UntraceableError("it holds TorchScript")
        if isinstance(part, torch.nn.DataParallel) and len(part.device_ids) > 1:
            raise UntraceableError("it is split over devices by DataParallel")
        if part._backward_hooks or part._backward_pre_hooks:
            raise UntraceableError("it has a backward hook")


@contextlib.contextmanager
def _without_scattering(module: torch.nn.Module) -> Iterator[None]:
    """Make each `DataParallel` call its module directly, as it does on a machine with no GPU.

    With one GPU it would pass the batch through a `torch.autograd.Function`, which is refused.
    """
    devices = {x: x.device_ids for x in submodules(module) if isinstance(x, torch.nn.DataParallel)}
    try:
        for wrapper in devices:
            wrapper.device_ids = []
        yield
    finally:
        for wrapper, numbers in devices.items():
            wrapper.device_ids = numbers


def _upstream(start: Any) -> set[Any]:
    """The nodes of autograd's graph that lead to `start`, including itself."""
    found, waiting = set(), [start]
    while waiting:
        step = waiting.pop()
        if step is not None and step not in found:
            found.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return found


def _check_backward(output: Tensor, first_step: Any) -> None:
    """Refuse a `torch.autograd.Function` between the input and the output.

    Its backward pass might differ from the true derivative on images that verification does not
    try.
    """
    for step in _upstream(output.grad_fn):
        custom = isinstance(step, torch.autograd.function.BackwardCFunction)
        if custom and first_step in _upstream(step):
            name = type(step).__name__.removesuffix("Backward")
            raise UntraceableError(f"{name} has a backward pass of its own")


@contextlib.contextmanager
def _recording_layer_outputs(
    module: torch.nn.Module, recorder: Recorder
) -> Iterator[dict[str, Value]]:
    """Yield a dictionary that fills with each submodule's output, by the submodule's path."""
    names = {id(part): name for name, part in module.named_modules() if name}
    layers, thread = dict[str, Value](), threading.get_ident()

    def note(part: torch.nn.Module, _: Any, output: Any) -> None:
        if id(part) in names and threading.get_ident() == thread:
            for tensor in filter(recorder.is_live, tensors_in(logits_in(output))):
                layers.pop(names[id(part)], None)
                layers[names[id(part)]] = recorder.read(tensor)
                return

    # Use a global hook, so that the module itself is not modified.
    with torch.nn.modules.module.register_module_forward_hook(note):
        yield layers


@contextlib.contextmanager
def eager_execution() -> Iterator[None]:
    """Turn off TorchScript's and `torch.compile`'s fused kernels, which the recorder cannot see."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextlib.contextmanager
def _refusing_entropy() -> Iterator[None]:
    """Refuse a block that calls `os.urandom`.

    That catches a generator that is made anew in each call, and so leaves no state to compare.
    """
    drawn, earlier = [], sys.getprofile()

    def watch(_: Any, event: str, function: Any) -> None:
        if function is os.urandom:
            drawn.append(event)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(earlier)
    if drawn:
        raise UntraceableError("it draws random numbers from the operating system")


def _as_array(weight: Tensor) -> np.ndarray:
    """A weight in one of the graph's types. It may share the tensor's memory."""
    weight = weight.detach().cpu().resolve_conj().resolve_neg()
    if weight.dtype not in DTYPES:
        weight = weight.to(torch.complex64 if weight.is_complex() else torch.float32)
    array = weight.numpy()
    narrow = array.astype(DTYPES[weight.dtype], copy=False)
    if narrow is not array and (narrow != array).any():
        raise UntraceableError("it needs integers of 64 bits")
    return narrow


def _record(
    bridge: Bridge,
    image: np.ndarray,
    like: Tensor,
    supported: Container[str],
    layouts: Layouts | None,
) -> Trace:
    """Record one forward pass, and prune the nodes that lead to no output."""
    module, output_shape = bridge.module, bridge.traits(image.shape).output
    inputs = to_torch(image[None], like).requires_grad_()
    inputs = inputs.clone(memory_format=torch.contiguous_format)
    recorder, first_step = Recorder(inputs, supported, layouts), inputs.grad_fn
    try:
        with (
            _without_scattering(module),
            _recording_layer_outputs(module, recorder) as layers,
            _EscapeGuard(recorder),
            recorder,
        ):
            output = logits_in(module(inputs))
            result = recorder.read(output)
    except Exception as error:
        if layouts and not recorder.refusal:  # The zeros may be at fault, as when 0/0 is an index.
            return _record(bridge, image, like, supported, None)
        cause = cause_of(error)
        raise UntraceableError(recorder.refusal or f"it fails on one image ({cause})") from error
    if recorder.refusal:
        raise UntraceableError(recorder.refusal)
    _check_backward(output, first_step)
    nodes, read = needed_for(recorder.nodes, [result, *layers.values()])
    weights = {value: x for value, x in recorder.weights.items() if value in read}
    graph = Graph(
        image.shape, output_shape, tuple(nodes), tuple(weights), result, tuple(layers.items())
    )
    return Trace(graph.renumbered(), [_as_array(x) for x in weights.values()])


def _same_array(one: np.ndarray, other: np.ndarray) -> bool:
    if one.__array_interface__ == other.__array_interface__:  # The same memory.
        return True
    return np.array_equal(one, other) or np.array_equal(one, other, equal_nan=True)


def are_equal(one: Trace, other: Trace) -> bool:
    """Whether two recordings have the same graph and the same weights. NaN equals NaN."""
    if one.graph != other.graph:
        return False
    pairs = zip(one.weights, other.weights, strict=True)
    return all(_same_array(np.asarray(ours), np.asarray(theirs)) for ours, theirs in pairs)


@on_worker_thread
def trace(
    bridge: Bridge,
    images: np.ndarray,
    supported: Container[str],
    layouts: Layouts,
    use: Callable[[Trace], T],
) -> T:
    """Record the module on each of one or two `images`, and return `use(trace)`.

    Two recordings must be equal. One is enough to recognise a module that has passed that test.
    `supported` names the operators that they may contain. The trace's weights share the module's
    memory, which may change when the module leaves evaluation mode. So `use` is called before that,
    and must copy whatever it keeps. `layouts` is read and extended, as `skipping` explains.
    """
    module = bridge.module
    with evaluating(module, 0) as like, eager_execution():
        _check_submodules(module, like)
        # The first call may fill caches, so state is compared around the last.
        earlier = [_record(bridge, image, like, supported, layouts) for image in images[:-1]]
        before = python_state(module)
        with _refusing_entropy():
            last = _record(bridge, images[-1], like, supported, layouts)
        after = python_state(module)
        changed = [name for name in before | after if before.get(name) != after.get(name)]
        if changed:
            raise UntraceableError(f"{changed[0]} changes as it runs")
        if not all(are_equal(x, last) for x in earlier):
            raise UntraceableError("what it computes changes from one call to the next")
        return use(last)
