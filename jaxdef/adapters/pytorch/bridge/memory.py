"""Splits a batch that was sized for JAX's device, so that it fits the module's device."""

import math
import sys
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch

from jaxdef.adapters.hosted import ModelMemoryError
from jaxdef.adapters.pytorch.graph import Shape
from jaxdef.core.runtime.backend import on_cpu

T = TypeVar("T")

# CUDA's libraries, the CPU's allocator and TorchScript raise a plain RuntimeError that says so.
_SIGNS = "out of memory", "alloc_failed", "can't allocate memory"
# The most images and input values for a module on the CPU, while JAX runs on an accelerator.
_CPU_IMAGES, _CPU_VALUES = 32, 1 << 21
# Weights that autograd saves this often are in a loop, which may keep this many bytes at most.
_LOOP_LENGTH, _MOST_SAVED = 4, 2 << 30


def is_out_of_memory(error: Exception) -> bool:
    text, kinds = str(error).lower(), (torch.OutOfMemoryError, MemoryError)
    return isinstance(error, kinds) or any(sign in text for sign in _SIGNS)


def out_of_memory_error(device: torch.device, images: int) -> ModelMemoryError:
    advice = "free some there, or move the module"
    if device.type == "cuda":
        advice = "set XLA_PYTHON_CLIENT_PREALLOCATE=false, or JAX takes most of it at the start"
    count = "one image" if images == 1 else f"{images} images"
    return ModelMemoryError(f"the module runs out of memory on {device} with {count}; {advice}")


def refusing_long_loops() -> torch.autograd.graph.saved_tensors_hooks:
    """A context that raises an error once a loop has made autograd keep gigabytes on the CPU.

    Running out of memory there would kill the process. A loop shows in weights that are saved many
    times, so a large network that runs once is not refused.
    """
    saves: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

    def save(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested:
            storage = tensor.untyped_storage()
            saves[storage] = saves.get(storage, 0) + 1
            is_weight_in_loop = tensor.is_leaf and saves[storage] >= _LOOP_LENGTH
            if is_weight_in_loop and sum(x.nbytes() for x in saves) > _MOST_SAVED:
                raise RuntimeError("autograd would keep gigabytes for each image")
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor)


class BatchLimit:
    """The most images that a module is given at once. It is halved whenever they do not fit."""

    def __init__(self, device: torch.device, shape: Shape, images: int = sys.maxsize) -> None:
        self._device, self._images = device, images
        # Start small on a CPU, where running out of memory kills the process instead of raising.
        if device.type == "cpu" and not on_cpu():
            self._images = min(images, _CPU_IMAGES, _CPU_VALUES // math.prod(shape))

    def map(self, work: Callable[[int, int], T], count: int, unit: int) -> list[T]:
        """Call `work(start, end)` on runs of `count` groups, and list the results.

        A group has `unit` images, and is never split.
        """
        results, start = list[T](), 0
        while start < count:
            size = min(count - start, max(self._images // unit, 1))
            try:
                results.append(work(start, start + size))
                start += size
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise out_of_memory_error(self._device, unit) from error
                # Retry only after leaving this block, since the traceback holds the activations.
                self._images = (size + 1) // 2 * unit
        return results
