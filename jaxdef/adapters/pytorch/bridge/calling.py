"""Calls a module safely: on one thread, in evaluation mode, and leaving it as it was found."""

import contextlib
import itertools
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import Any, TypeVar

import numpy as np
import torch

from jaxdef.adapters.pytorch.bridge.flags import exact_arithmetic

T = TypeVar("T")
Batch = np.ndarray | torch.Tensor

_THREAD = "jaxdef-pytorch"
# One thread calls PyTorch, because its seed and flags are global, and because each of JAX's threads
# would otherwise start an OpenMP team of its own.
_WORKER = ThreadPoolExecutor(1, _THREAD)
# Allocate and free a large block. That raises glibc's mmap threshold, so that the activations'
# memory is reused between steps instead of being mapped and faulted in each time.
np.empty(31 << 20, np.uint8)


def on_worker_thread(function: Callable[..., T]) -> Callable[..., T]:
    """A decorator that runs the function on the one thread that makes all calls to PyTorch."""

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> T:
        if threading.current_thread().name.startswith(_THREAD):
            return function(*arguments, **options)
        return _WORKER.submit(function, *arguments, **options).result()

    return call


def submodules(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The module and all inside it, parents first. Much faster than `modules()`."""
    parts, seen = [module], {id(module)}
    for part in parts:
        for child in part._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                parts.append(child)
    return parts


def _set_mode(module: torch.nn.Module, training: bool) -> None:
    try:
        if training:
            module.train()
        else:
            module.eval()
    except NotImplementedError:  # An exported module refuses both.
        for part in submodules(module):
            part.training = training


@contextlib.contextmanager
def _in_evaluation_mode(module: torch.nn.Module) -> Iterator[None]:
    """Put the module in evaluation mode, and afterwards restore each submodule's own mode.

    This calls the module's `eval` and `train`, since some layers override them to cache tensors.
    """
    # A frozen TorchScript module has no mode.
    modes = [(part, part.training) for part in submodules(module) if hasattr(part, "training")]
    if not any(training for _, training in modes):
        yield
        return
    try:
        _set_mode(module, False)
        yield
    finally:
        for part, training in modes:
            if part.training != training:
                _set_mode(part, training)
        for part, training in modes:
            part.training = training


def default_generators(device: torch.device) -> list[torch.Generator]:
    """PyTorch's global generators for the CPU and for `device`."""
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch, and restore them afterwards."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        # Each gets another seed, since the three would otherwise run through the same numbers.
        random.seed(seed + (1 << 32))
        np.random.seed([seed, 2])
        for generator in default_generators(device):
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield


def _frozen_tensors(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """The weights of frozen TorchScript modules, which have become constants of their code.

    Scalars are skipped, since they may lie on any device.
    """
    for part in submodules(module):
        graph = getattr(part, "graph", None) if isinstance(part, torch.jit.ScriptModule) else None
        if not graph:
            continue
        for node in graph.findAllNodes("prim::Constant"):
            value = node.output().toIValue()
            if isinstance(value, torch.Tensor) and value.ndim:
                yield value


def first_weight(module: torch.nn.Module) -> torch.Tensor:
    """The module's first floating-point tensor, whose device and dtype its inputs must have."""
    kinds = module.parameters(), module.buffers(), _frozen_tensors(module), [torch.zeros(())]
    usable = (x for x in itertools.chain(*kinds) if x.is_floating_point() and not x.is_mkldnn)
    return next(usable)


@contextlib.contextmanager
def evaluating(module: torch.nn.Module, seed: int) -> Iterator[torch.Tensor]:
    """Set the mode, the seed and the precision for a call, and yield the `first_weight`."""
    like = first_weight(module)
    with exact_arithmetic(), seeded(seed, like.device), _in_evaluation_mode(module):
        yield like


def as_tensor(batch: Batch) -> torch.Tensor:
    """The batch as a float32 tensor, sharing its memory if possible."""
    if isinstance(batch, torch.Tensor):
        return batch
    return torch.from_numpy(np.require(batch, np.float32, ("C", "W")))


def to_torch(batch: Batch, like: torch.Tensor) -> torch.Tensor:
    """The batch with the device and dtype of `like`, and with maps in NCHW.

    It may share the array's memory, so give the module only a clone.
    """
    tensor = as_tensor(batch).to(like.device, like.dtype)
    return tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor


def to_nhwc(batch: torch.Tensor) -> torch.Tensor:
    """A detached float32 tensor, with maps in NHWC."""
    batch = batch.detach()
    return (batch.permute(0, 2, 3, 1) if batch.ndim == 4 else batch).float()


def to_numpy(batch: torch.Tensor) -> np.ndarray:
    return to_nhwc(batch).cpu().numpy()
