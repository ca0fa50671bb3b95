"""The list of a forward pass's steps that depend on the image, with a backward pass of its own.

Dependence and gradients are kept by storage, and not by tensor. So views, `detach`, `.data` and
writes in place need no rules: they all read or write a region of the same memory.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from jaxdef.adapters.pytorch.mending.results import Finding

Gradients = Sequence[Tensor | None]
# A constant with more values than this is not copied, on the view that it will not be overwritten.
_MOST_COPIED = 1 << 20


def storage_of(tensor: Tensor) -> Any:
    """The tensor's storage, or None if it has none, as a sparse tensor does not."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return None


class Region(NamedTuple):
    """The part of a storage that a tensor shows."""

    storage: Any
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(tensor.untyped_storage(), *layout, tensor.dtype)

    def zeros(self) -> Tensor:
        """A flat buffer of floats for the gradient of the whole storage."""
        length = self.storage.nbytes() // self.dtype.itemsize * (2 if self.dtype.is_complex else 1)
        return torch.zeros(length, dtype=torch.float32, device=self.storage.device)

    def view(self, flat: Tensor) -> Tensor:
        """This region of a buffer that is laid out like the storage."""
        if self.dtype.is_complex:
            flat = torch.view_as_complex(flat.view(-1, 2))
        return flat.as_strided(self.shape, self.stride, self.offset)

    def overlaps_itself(self) -> bool:
        """Whether two elements may share an address, as after `expand` or `unfold`."""
        extent = 0
        for stride, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size > 1 and stride <= extent:
                return True
            extent += stride * (size - 1)
        return False

    def add(self, flat: Tensor, gradient: Tensor) -> None:
        """Add a gradient to this region of the buffer `flat`."""
        if self.dtype.is_complex or not self.overlaps_itself():
            self.view(flat).add_(gradient.to(flat.device))
        else:
            addresses = self.view(torch.arange(len(flat), device=flat.device))
            flat.index_add_(0, addresses.reshape(-1), gradient.to(flat).reshape(-1))


class Operand(NamedTuple):
    """A tensor that depends on the image, as a step read it."""

    value: Tensor
    """A copy, since the tensor may be overwritten later. Quantised values are dequantised."""
    region: Region
    sources: tuple["Step", ...]
    """The steps that had written to its storage."""

    @property
    def size(self) -> int:
        return max(self.value.numel(), 1)


class Work(NamedTuple):
    """Rough measures of a step's memory and time."""

    values: float = 0
    flops: float = 0

    def times(self, factor: float) -> "Work":
        return Work(self.values * factor, self.flops * factor)


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    """An operator, a call of a submodule, or a trip outside PyTorch."""

    name: str
    inputs: list[Operand]
    results: list[Region]
    pull_back: Callable[[Gradients], Gradients] | None = None
    """From a gradient for each result to one for each input. None if no gradient passes."""
    constants: Sequence[Tensor] = ()
    """The tensors that it read and that do not depend on the image."""
    findings: list[Finding] = dataclasses.field(default_factory=list)
    """What to report if the scores depend on this step."""
    place: str = ""
    """Where in the user's code it ran, if that was asked for."""
    module: torch.nn.Module | None = None
    """The submodule whose output this step gives, if it gives one."""
    work: Work = Work()
    is_warped: bool = False
    """Whether its derivative goes through a warp, which is slow to fit."""


def total_work(steps: Sequence[Step]) -> Work:
    return Work(sum(x.work.values for x in steps), sum(x.work.flops for x in steps))


def upstream(starts: Iterable[Step], stop: Callable[[Step], bool] = lambda _: False) -> set[Step]:
    """The steps that lead to `starts`, and those themselves. It looks no further than a `stop`."""
    found, waiting = set(), list(starts)
    while waiting:
        step = waiting.pop()
        if step not in found:
            found.add(step)
            if not stop(step):
                waiting += [source for operand in step.inputs for source in operand.sources]
    return found


class Tape:
    """The steps that depend on `images`, in the order in which they ran."""

    def __init__(self, images: Tensor) -> None:
        self.steps: list[Step] = []
        self._writers: dict[Any, tuple[Step, ...]] = {}
        self.start = self.append(Step("image", [], [Region.of(images)]))

    def is_live(self, tensor: Tensor) -> bool:
        """Whether the tensor depends on the image."""
        return storage_of(tensor) in self._writers

    def writers(self, tensor: Tensor) -> tuple[Step, ...]:
        return self._writers.get(storage_of(tensor), ())

    def read(self, tensor: Tensor) -> Operand:
        value = tensor.dequantize() if tensor.is_quantized else tensor.detach().clone()
        return Operand(value, Region.of(tensor), self.writers(tensor))

    def saved(self, item: Any) -> Any:
        """An argument of a step, as the backward pass needs it."""
        if not isinstance(item, Tensor):
            return item
        if self.is_live(item):
            return self.read(item)
        is_fixed = isinstance(item, torch.nn.Parameter) or item.numel() > _MOST_COPIED
        return item.detach() if is_fixed else item.detach().clone()

    def append(self, step: Step) -> Step:
        self.steps.append(step)
        for region in step.results:
            self._writers[region.storage] = *self._writers.get(region.storage, ()), step
        return step

    def held_bytes(self) -> int:
        """Roughly, the memory that the steps' inputs and results take."""
        operands = sum(x.value.nbytes for step in self.steps for x in step.inputs)
        return operands + sum(storage.nbytes() for storage in self._writers)

    def truncate(self, length: int) -> None:
        """Drop all but the first `length` steps, and free the tensors that the others held."""
        dropped = set(self.steps[length:])
        del self.steps[length:]
        for storage in {region.storage for step in dropped for region in step.results}:
            kept = tuple(step for step in self._writers.pop(storage) if step not in dropped)
            if kept:
                self._writers[storage] = kept

    def backward(
        self, seeds: dict[Step, Gradients], until: Callable[[Step], bool] = lambda _: False
    ) -> dict[Step, Gradients]:
        """Pull gradients back through the steps.

        Args:
            seeds: gradients for the inputs of some steps, from which to start.
            until: whether to stop at a step, and keep the gradients of its results.

        Returns:
            The gradients of the results of `self.start` and of each such step, if any reach it.
        """
        buffers: dict[Any, Tensor] = {}

        def take(region: Region) -> Tensor | None:
            """The region's gradient, which is then cleared, as earlier values were overwritten."""
            if region.storage not in buffers:
                return None
            view = region.view(buffers[region.storage])
            gradient = view.clone()
            view.zero_()
            return gradient if gradient.any() else None

        found: dict[Step, Gradients] = {}
        for step in reversed(self.steps):
            cotangents, gradients = [take(region) for region in step.results], seeds.get(step)
            if gradients is None and any(x is not None for x in cotangents):
                if step is self.start or until(step):
                    found[step] = cotangents
                elif step.pull_back:
                    gradients = step.pull_back(cotangents)
            for operand, gradient in zip(step.inputs, gradients or (), strict=False):
                if gradient is not None:
                    region = operand.region
                    if region.storage not in buffers:
                        buffers[region.storage] = region.zeros()
                    region.add(buffers[region.storage], gradient.nan_to_num(0, 0, 0))
        return found
