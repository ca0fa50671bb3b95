"""The PyTorch side of the bridge: runs a module's forward and backward passes on NHWC batches."""

import contextlib
import dataclasses
import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from jaxdef.adapters.hosted import Host, ModelMemoryError
from jaxdef.adapters.outputs import logits_in
from jaxdef.adapters.pytorch.bridge.batched_draws import Batching, NotBatchableError, find_batching
from jaxdef.adapters.pytorch.bridge.calling import (
    Batch,
    as_tensor,
    evaluating,
    first_weight,
    on_worker_thread,
    seeded,
    to_nhwc,
    to_torch,
)
from jaxdef.adapters.pytorch.bridge.memory import BatchLimit, is_out_of_memory, out_of_memory_error
from jaxdef.adapters.pytorch.bridge.probing import (
    REPEAT_GAP,
    ModuleTraits,
    known_batch,
    probe,
    relative_gap,
)
from jaxdef.adapters.pytorch.graph import Shape
from jaxdef.adapters.pytorch.per_module import PerModule
from jaxdef.core.errors import InputError, cause_of
from jaxdef.storage.fingerprints.contents import ChoosesFingerprint

T = TypeVar("T")
Seeds = tuple[int, ...]
# With fewer images than this, the trial of a batching would cost more than it saves.
_WORTH_BATCHING = 8


@dataclasses.dataclass
class _Shared:
    """What all the bridges to one module share. The dictionaries are by the shape of one input.

    A compiled program goes on calling the bridge that it was traced with, so that bridge must see
    what a later, equal one has found.
    """

    traits: dict[Shape, ModuleTraits] = dataclasses.field(default_factory=dict)
    is_random: dict[Shape, bool] = dataclasses.field(default_factory=dict)
    backward_errors: dict[Shape, str | None] = dataclasses.field(default_factory=dict)
    batchings: dict[Shape, Batching | None] = dataclasses.field(default_factory=dict)
    host: Host = dataclasses.field(default_factory=Host)


_shared = PerModule(_Shared)


class _ForwardPass(NamedTuple):
    """The latest forward pass, whose autograd graph the backward pass reuses."""

    seeds: Seeds
    batch: Tensor
    inputs: Tensor
    outputs: Tensor


def _seeds(key_data: np.ndarray) -> Seeds:
    """A seed from each lane's key."""
    return tuple(zlib.crc32(key.tobytes()) for key in key_data.reshape(-1, key_data.shape[-1]))


def _noise(shape: Shape) -> np.ndarray:
    return np.random.default_rng(0).random((2, *shape), np.float32)


class Bridge(ChoosesFingerprint):
    """Runs one module for JAX's callbacks. Throughout, `shape` is that of one input.

    Bridges to the same module are equal, and so share compiled programs, which hold no weights.
    """

    def __init__(self, module: torch.nn.Module, *, probe_again: bool = True) -> None:
        self.module = module
        shared = _shared[module]
        self._traits = shared.traits
        self._is_random = shared.is_random
        self._backward_errors = shared.backward_errors
        self._batchings = shared.batchings
        self._shapes_seen: set[Shape] = set()
        self._answers: dict[Shape, np.ndarray | None] = {}
        self.mended: dict[tuple[Shape, bool], Any] = {}
        """The variants that `mending` has made of this bridge."""
        self._latest: _ForwardPass | None = None
        # By the shape, and by whether gradients are on.
        self._limits: dict[tuple[Shape, bool], BatchLimit] = {}
        if probe_again:
            self.forget()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.module is self.module

    def __hash__(self) -> int:
        return id(self.module)

    def __repr__(self) -> str:
        """Equal bridges have the same text, by which `make_room_for` knows a model again."""
        return f"{type(self).__name__}({type(self.module).__name__} at {id(self.module):#x})"

    def _fingerprinted(self) -> dict[str, Any]:
        """A bridge is identified by its module. Its caches do not count."""
        return {"module": self.module}

    @property
    def host(self) -> Host:
        return _shared[self.module].host

    @on_worker_thread
    def forget(self) -> None:
        """Probe the module again before its next use, since it may have changed."""
        shared = self._traits, self._is_random, self._backward_errors, self._batchings
        for findings in (self._shapes_seen, self.mended, self._answers, *shared):
            findings.clear()

    @on_worker_thread
    def traits(self, shape: Shape) -> ModuleTraits:
        """How the module behaves on such inputs. It is probed on first use."""
        if shape not in self._traits:
            try:
                self._traits[shape], self._answers[shape] = probe(self.module, self.call, shape)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise out_of_memory_error(first_weight(self.module).device, 2) from error
                raise
        self._shapes_seen.add(shape)
        return self._traits[shape]

    def ask_known_batch(self, shape: Shape, seed: int) -> np.ndarray:
        """The outputs for `known_batch`, as the judge would get them."""
        return self.outputs(shape, np.full(2, seed, np.uint32), known_batch(shape))

    def first_answers(self, shape: Shape) -> np.ndarray:
        """The same under the probe's seed, and from the probe if that has just asked for them."""
        answers = self._answers.pop(shape, None)
        return self.ask_known_batch(shape, seed=0) if answers is None else answers

    def assume(self, shape: Shape, traits: ModuleTraits) -> None:
        """Skip the probe and the trial backward pass, for a module that is known to pass both."""
        self._traits[shape], self._backward_errors[shape] = traits, None

    def note_draws(self, shape: Shape) -> None:
        """Give each image its own seed from now on, although the probe's images drew nothing."""
        self._traits[shape] = self.traits(shape)._replace(draws=True)

    def known_traits(self) -> dict[Shape, ModuleTraits]:
        """The traits for each shape of input that this bridge has been given."""
        return {shape: self.traits(shape) for shape in sorted(self._shapes_seen)}

    @on_worker_thread
    def why_no_gradient(self, shape: Shape) -> str | None:
        """Why the module cannot be differentiated, or None if a trial backward pass works."""
        if shape not in self._backward_errors:
            traits = self.traits(shape)
            self._backward_errors[shape] = traits.no_gradient or self._try_backward(shape, traits)
        return self._backward_errors[shape]

    def _try_backward(self, shape: Shape, traits: ModuleTraits) -> str | None:
        cotangents = np.ones((2, math.prod(traits.output)), np.float32)
        try:
            self.gradient(shape, np.zeros(2, np.uint32), _noise(shape), cotangents)
        except ModelMemoryError:
            raise  # That says nothing about its gradients, and must not be cached.
        except Exception as error:
            return f"its backward pass fails with {cause_of(error)}"
        return None

    @on_worker_thread
    def is_random(self, shape: Shape) -> bool:
        """Whether the seed changes the module's output."""
        if shape not in self._is_random:
            one, other = (self._run((seed,), _noise(shape), gradient=False)[1] for seed in (0, 1))
            self._is_random[shape] = relative_gap(one, other) > REPEAT_GAP
        return self._is_random[shape]

    def logits(self, inputs: Tensor, channels_last: bool) -> Tensor:
        """The one place where the module is called. The variants of the bridge override it."""
        layout = torch.channels_last if channels_last else torch.contiguous_format
        # Pass a clone, since the module may normalise in place.
        outputs = logits_in(self.module(inputs.clone(memory_format=layout)))
        if not isinstance(outputs, Tensor):
            raise InputError(
                f"the module returned {type(outputs).__name__}; return logits alone, of shape "
                "(images, classes), or an output with a `logits` field"
            )
        return outputs

    def call(
        self,
        batch: Batch,
        seeds: Seeds = (0,),
        *,
        gradient: bool = False,
        channels_last: bool = False,
        watcher: Any = contextlib.nullcontext(),
    ) -> tuple[Tensor, Tensor]:
        """A forward pass, inside the context manager `watcher`. Call it on the worker thread.

        The batch is split evenly among the seeds, and each part gets its seed's draws. Returns
        the input tensor, for which a gradient can be taken, and the output.
        """
        with evaluating(self.module, seeds[0]) as like, torch.set_grad_enabled(gradient), watcher:
            inputs = to_torch(batch, like).requires_grad_(gradient)
            if len(seeds) == 1:
                return inputs, self.logits(inputs, channels_last)
            return inputs, self._logits_by_seed(inputs, seeds, channels_last)

    def _logits_by_seed(self, inputs: Tensor, seeds: Seeds, channels_last: bool) -> Tensor:
        """The module's output for each part of the batch, under that part's seed."""
        shape = tuple(to_nhwc(inputs).shape[1:])
        if len(seeds) == len(inputs) >= _WORTH_BATCHING and self.traits(shape).draws:
            forward = partial(self.logits, channels_last=channels_last)
            if shape not in self._batchings:
                self._batchings[shape] = find_batching(forward, inputs)
            if batching := self._batchings[shape]:
                try:
                    return batching.call(forward, inputs, seeds)
                except NotBatchableError:  # On a branch that the trial did not take.
                    self._batchings[shape] = None
        outputs = []
        for seed, part in zip(seeds, inputs.tensor_split(len(seeds)), strict=True):
            with seeded(seed, inputs.device):
                outputs.append(self.logits(part, channels_last))
        return torch.cat([torch.atleast_2d(x) for x in outputs])

    def _run(self, seeds: Seeds, batch: Batch, gradient: bool) -> tuple[Tensor, Tensor]:
        """`call`, in the fastest way that the module's traits allow."""
        shape = tuple(batch.shape[1:])
        traits = self.traits(shape)
        seeds = seeds if traits.one_at_a_time else seeds[:1]
        if traits.channels_last:
            try:
                return self.call(batch, seeds, gradient=gradient, channels_last=True)
            except RuntimeError as error:  # A `view` on a branch that the probe did not take.
                if is_out_of_memory(error):
                    raise
                self._traits[shape] = traits._replace(channels_last=False)
        return self.call(batch, seeds, gradient=gradient)

    def _first_limit(self, shape: Shape, gradient: bool) -> BatchLimit:
        return BatchLimit(first_weight(self.module).device, shape)

    def _in_parts(
        self, seeds: Seeds, batch: Tensor, gradient: bool, work: Callable[[Seeds, slice], T]
    ) -> list[T]:
        """Call `work(seeds, rows)` on runs of the batch's rows that fit the module's device."""
        shape = tuple(batch.shape[1:])
        one_at_a_time = self.traits(shape).one_at_a_time
        # Never split the images of one seed, since a random module's draws depend on their number.
        unit = len(batch) // len(seeds) if one_at_a_time else 1

        def part(start: int, end: int) -> T:
            own_seeds = seeds[start:end] if one_at_a_time else seeds[:1]
            return work(own_seeds, slice(start * unit, end * unit))

        if (shape, gradient) not in self._limits:
            self._limits[shape, gradient] = self._first_limit(shape, gradient)
        return self._limits[shape, gradient].map(part, len(batch) // unit, unit)

    @on_worker_thread
    def outputs(
        self, shape: Shape, key_data: np.ndarray, images: Any, keep_graph: bool = False
    ) -> Any:
        """The module's outputs, with any leading axes of `images` flattened into one.

        `images` is a NumPy array or a tensor that we own, and the result is of the same kind. With
        `keep_graph`, a call of `gradient` that follows needs no forward pass of its own.
        """
        self._latest = None
        batch, seeds = as_tensor(images).reshape(-1, *shape), _seeds(key_data)

        def work(own_seeds: Seeds, rows: slice) -> Tensor:
            # If the batch had to be split, the graphs of all its parts would not fit either.
            keeps_graph = keep_graph and rows == slice(0, len(batch))
            inputs, outputs = self._run(own_seeds, batch[rows], keeps_graph)
            if keeps_graph:
                self._latest = _ForwardPass(seeds, batch, inputs, outputs)
            return to_nhwc(outputs).to(batch.device)

        found = torch.cat(self._in_parts(seeds, batch, keep_graph, work))
        return found if isinstance(images, Tensor) else found.numpy()

    def _pull_back(self, seed: int, inputs: Tensor, outputs: Tensor, cotangents: Tensor) -> Tensor:
        """One backward pass for each of the `cotangents`, stacked."""
        found: list[Tensor] = []
        with evaluating(self.module, seed), torch.enable_grad():
            for done, cotangent in enumerate(cotangents, 1):
                # Differentiate a weighted sum: given `grad_outputs`, PyTorch would import SymPy.
                total = (outputs * to_torch(cotangent, outputs).reshape(outputs.shape)).sum()
                found += torch.autograd.grad(
                    total, inputs, retain_graph=done < len(cotangents), materialize_grads=True
                )
        return torch.stack([to_nhwc(x) for x in found])

    def _is_latest(self, seeds: Seeds, batch: Tensor) -> bool:
        """Whether the saved forward pass was made with these seeds and images."""
        latest = self._latest
        return latest is not None and latest.seeds == seeds and torch.equal(latest.batch, batch)

    @on_worker_thread
    def gradient(self, shape: Shape, key_data: np.ndarray, images: Any, cotangents: Any) -> Any:
        """The vector-Jacobian product for the images, of the same kind as they are.

        `cotangents` has one flat row for each image. All three arrays may have leading axes from
        `vmap`, which broadcast together. Axes on which only the cotangents vary, as in a Jacobian,
        share one forward pass, with a backward pass for each entry.
        """
        batch_shape = tuple(images.shape[-len(shape) - 1 :])
        forward_axes = np.broadcast_shapes(key_data.shape[:-1], images.shape[: -len(batch_shape)])
        all_axes = np.broadcast_shapes(forward_axes, cotangents.shape[:-2])
        seeds = _seeds(np.broadcast_to(key_data, (*forward_axes, key_data.shape[-1])))
        batch = as_tensor(images).expand(*forward_axes, *batch_shape).reshape(-1, *shape)
        if not self._is_latest(seeds, batch):
            self._latest = None

        # Move the Jacobian's axes to the front, and flatten them into a list of backward passes.
        jacobian_axes = tuple(i for i, size in enumerate(forward_axes) if size != all_axes[i])
        front = tuple(range(len(jacobian_axes)))
        expanded = as_tensor(cotangents).expand(*all_axes, *cotangents.shape[-2:])
        expanded = expanded.movedim(jacobian_axes, front)
        passes = expanded.reshape(-1, len(batch), *self.traits(shape).output)

        def work(own_seeds: Seeds, rows: slice) -> Tensor:
            latest, self._latest = self._latest, None
            if latest and rows == slice(0, len(batch)):
                inputs, outputs = latest.inputs, latest.outputs
            else:
                del latest  # Free its graph before building another.
                inputs, outputs = self._run(own_seeds, batch[rows], gradient=True)
            if not outputs.requires_grad:
                return batch.new_zeros(len(passes), *batch[rows].shape)
            return self._pull_back(own_seeds[0], inputs, outputs, passes[:, rows]).to(batch.device)

        found = torch.cat(self._in_parts(seeds, batch, True, work), 1)
        found = found.reshape(*expanded.shape[:-2], *batch_shape).movedim(front, jacobian_axes)
        return found if isinstance(images, Tensor) else found.numpy()
