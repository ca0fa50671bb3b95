"""The module as given, called from JAX programs through host callbacks, with gradients."""

import contextlib
import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor

from jaxdef.adapters.hosted import Host, ModelMemoryError, NoGradientError, on_host
from jaxdef.adapters.outputs import logits_in
from jaxdef.adapters.pytorch.calling import (
    Batch,
    as_tensor,
    evaluating,
    first_weight,
    from_module,
    in_worker,
    seeded,
    to_numpy,
    to_torch,
)
from jaxdef.adapters.pytorch.dlpack import by_dlpack, shares_memory
from jaxdef.adapters.pytorch.draws import Draws
from jaxdef.adapters.pytorch.memory import Limit, is_out_of_memory, no_room
from jaxdef.adapters.pytorch.notes import Shape, notes_on
from jaxdef.core.errors import InputError, cause_of

T = TypeVar("T")
_ROUNDING_GAP, _CLEAR_GAP = 1e-4, 0.01


class Form(NamedTuple):
    """What a module does with inputs of one shape."""

    output: Shape
    """For one image, with maps in NHWC."""
    channels_last: bool
    no_gradient: str | None
    draws: bool = False
    """Whether it draws random numbers, which it may then share among a batch's images."""
    drops_out: bool = False
    batch_gap: float = 0.0
    """How far the other images of a batch move an image's output, as a share of its size."""
    mixes_batch: bool = False
    """Whether they clearly move it, other than by adding one number to all its logits."""

    @property
    def one_at_a_time(self) -> bool:
        """Whether a batch's images could affect one another, through draws or statistics."""
        return self.draws or self.batch_gap > _ROUNDING_GAP


Seeds = tuple[int, ...]


def _seeds(key_data: np.ndarray) -> Seeds:
    """One for each lane."""
    return tuple(zlib.crc32(key.tobytes()) for key in key_data.reshape(-1, key_data.shape[-1]))


def _gap(found: Tensor, expected: Tensor, row: int = 0) -> float:
    """How far the answer in `row` lies from the first expected one, as a share of its size."""
    ours, theirs = to_numpy(found)[row], to_numpy(expected)[0]
    return float(np.abs(ours - theirs).max() / (np.abs(theirs).max() + 1e-30))


def _centred(outputs: Tensor) -> Tensor:
    are_logits = outputs.ndim == 2 and outputs.shape[1] > 1
    return outputs.float() - outputs.float().mean(1, keepdim=True) if are_logits else outputs


def _trial_images(shape: Shape) -> np.ndarray:
    """An image, and two companions that give a batch different means, minima and maxima."""
    image, wide, narrow = np.random.default_rng(0).random((3, *shape), np.float32)
    return np.stack([0.25 + 0.5 * image, wide, 0.3 + 0.1 * narrow])


class Bridge:
    """Runs the module on NHWC arrays. JAX's backward pass reuses the last forward pass's graph."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, notes = module, notes_on(module)
        # Equal bridges share these, since a compiled program goes on calling an earlier one.
        self._forms: dict[Shape, Form] = notes.forms
        self._random, self._backward_faults = notes.is_random, notes.backward_faults
        self._last: tuple[Seeds, Tensor, Tensor, Tensor] | None = None
        self._limits: dict[tuple[Shape, bool], Limit] = {}
        self._shapes: set[Shape] = set()
        self.forget()

    @in_worker
    def forget(self) -> None:
        """Try the module again before its next use, since it may have changed."""
        for findings in (self._shapes, self._forms, self._random, self._backward_faults):
            findings.clear()

    # Equal bridges share a compiled program, which holds no weights.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.module is self.module

    def __hash__(self) -> int:
        return id(self.module)

    @property
    def host(self) -> Host:
        return notes_on(self.module).host

    def _logits(self, inputs: Tensor, channels_last: bool) -> Tensor:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        # A clone, since the module may normalise in place.
        outputs = logits_in(self.module(inputs.clone(memory_format=layout)))
        if not isinstance(outputs, Tensor):
            raise InputError(
                f"the module returned {type(outputs).__name__}; return logits alone, of shape "
                "(images, classes), or an output with a `logits` field"
            )
        return outputs

    def _call(
        self,
        seeds: Seeds,
        batch: Batch,
        gradient: bool,
        channels_last: bool,
        watch: Any = contextlib.nullcontext(),
    ) -> tuple[Tensor, Tensor]:
        """The batch is split evenly among the seeds, and the module called once for each."""
        with evaluating(self.module, seeds[0]) as like, torch.set_grad_enabled(gradient), watch:
            inputs = to_torch(batch, like).requires_grad_(gradient)
            if len(seeds) == 1:
                return inputs, self._logits(inputs, channels_last)
            outputs = []
            for seed, part in zip(seeds, inputs.tensor_split(len(seeds)), strict=True):
                with seeded(seed, like.device):
                    outputs.append(self._logits(part, channels_last))
            return inputs, torch.cat([torch.atleast_2d(x) for x in outputs])

    def _run(self, seeds: Seeds, batch: Batch, gradient: bool) -> tuple[Tensor, Tensor]:
        form = self.form(shape := tuple(batch.shape[1:]))
        seeds = seeds if form.one_at_a_time else seeds[:1]
        if form.channels_last:
            try:
                return self._call(seeds, batch, gradient, channels_last=True)
            except RuntimeError as error:  # A `view` on a branch that the trial did not take.
                if is_out_of_memory(error):
                    raise
                self._forms[shape] = form._replace(channels_last=False)
        return self._call(seeds, batch, gradient, channels_last=False)

    def _probe(self, shape: Shape) -> Form:
        """For most modules, two forward passes answer every question."""
        images, no_gradient = _trial_images(shape), None
        batch = images[:2]
        try:
            outputs = self._call((0,), batch, True, False, watch := Draws(self.module))[1].detach()
        except RuntimeError as error:  # As when it turns its input into a NumPy array.
            if is_out_of_memory(error):
                raise
            outputs = self._call((0,), batch, False, False, watch := Draws(self.module))[1]
            no_gradient = str(error).partition("\n")[0]
        if outputs.shape[:1] != (2,):
            raise InputError(
                f"the module returned {tuple(outputs.shape)} for 2 images; return a row for each "
                "image, such as logits of shape (images, classes)"
            )

        # The image comes second in the other batch, to show a dependence on earlier rows too. A
        # random draw, and the rounding of half precision, may depend on its place.
        is_exact = outputs.dtype in (torch.float32, torch.float64) and not watch.drew
        row = 1 if is_exact and first_weight(self.module).dtype == outputs.dtype else 0
        other_batch = np.roll(images[[0, 2]], row, 0)

        def gap(batch: np.ndarray, row: int, channels_last: bool = False) -> float:
            return _gap(self._call((0,), batch, False, channels_last)[1], outputs, row)

        try:
            channels_last = len(shape) == 3 and gap(other_batch, row, True) < _ROUNDING_GAP
        except (RuntimeError, AssertionError) as error:  # `view` needs contiguous maps.
            if is_out_of_memory(error):
                raise
            channels_last = False
        # A module may draw from a generator that the seed does not reach.
        unseeded = not channels_last and gap(batch, 0) > 1e-5
        batch_gap = centred_gap = 0.0
        if not (channels_last or unseeded or watch.unseeded):
            _, others = self._call((0,), other_batch, False, False)
            batch_gap = _gap(others, outputs, row)
            centred_gap = _gap(_centred(others), _centred(outputs), row)
        return Form(
            to_numpy(outputs).shape[1:],
            channels_last,
            no_gradient,
            draws=watch.drew or unseeded,
            drops_out=watch.dropped_out,
            batch_gap=batch_gap,
            mixes_batch=min(batch_gap, centred_gap) > _CLEAR_GAP,
        )

    def known_forms(self) -> dict[Shape, Form]:
        """For each shape of input that it has been given."""
        return {shape: self.form(shape) for shape in sorted(self._shapes)}

    @in_worker
    def why_no_gradient(self, shape: Shape) -> str | None:
        if shape not in self._backward_faults:
            self._backward_faults[shape] = (form := self.form(shape)).no_gradient
            batch = np.random.default_rng(0).random((2, *shape), np.float32)
            weights = np.ones((2, math.prod(form.output)), np.float32)
            try:
                if not form.no_gradient:
                    self.gradient(shape, np.zeros(2, np.uint32), batch, weights)
            except ModelMemoryError:
                del self._backward_faults[shape]
                raise
            except Exception as error:
                self._backward_faults[shape] = f"its backward pass fails with {cause_of(error)}"
        return self._backward_faults[shape]

    @in_worker
    def form(self, shape: Shape) -> Form:
        if shape not in self._forms:
            try:
                self._forms[shape] = self._probe(shape)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise no_room(first_weight(self.module).device, 2) from error
                raise
        self._shapes.add(shape)
        return self._forms[shape]

    @in_worker
    def is_random(self, shape: Shape) -> bool:
        """Whether PyTorch's seed changes the module's output."""
        if shape not in self._random:
            batch = np.random.default_rng(0).random((2, *shape), np.float32)
            one, other = (self._run((seed,), batch, gradient=False)[1] for seed in (0, 1))
            self._random[shape] = _gap(one, other) > 1e-5
        return self._random[shape]

    def _in_parts(
        self, seeds: Seeds, batch: Tensor, gradient: bool, work: Callable[[Seeds, slice], T]
    ) -> list[T]:
        """`work` for each run of the batch's rows that fits the module's device."""
        shape = tuple(batch.shape[1:])
        # A random module's draws for one seed depend on all the images that it gets with it.
        unit = len(batch) // len(seeds) if self.form(shape).one_at_a_time else 1

        def part(start: int, end: int) -> T:
            own = seeds[start:end] if self.form(shape).one_at_a_time else seeds[:1]
            return work(own, slice(start * unit, end * unit))

        if (shape, gradient) not in self._limits:
            self._limits[shape, gradient] = Limit(first_weight(self.module).device, shape)
        return self._limits[shape, gradient].map(part, len(batch) // unit, unit)

    @in_worker
    def outputs(self, shape: Shape, key_data: np.ndarray, images: Any, keep: bool = False) -> Any:
        """The images are an array, or a tensor of our own; the result is of the same kind."""
        self._last = None
        batch, seeds = as_tensor(images).reshape(-1, *shape), _seeds(key_data)

        def work(own: Seeds, rows: slice) -> Tensor:
            # The graphs of all the parts would not fit either.
            keeps = keep and rows == slice(0, len(batch))
            inputs, outputs = self._run(own, batch[rows], keeps)
            if keeps:
                self._last = seeds, batch, inputs, outputs
            return from_module(outputs).to(batch.device)

        found = torch.cat(self._in_parts(seeds, batch, keep, work))
        return found if isinstance(images, Tensor) else found.numpy()

    def _pull_back(self, seed: int, inputs: Tensor, outputs: Tensor, weights: Tensor) -> Tensor:
        """For each entry of `weights`, one backward pass."""
        found: list[Tensor] = []
        with evaluating(self.module, seed), torch.enable_grad():
            for done, weight in enumerate(weights, 1):
                # Given the weights as `grad_outputs`, PyTorch would import SymPy.
                total = (outputs * to_torch(weight, outputs).reshape(outputs.shape)).sum()
                found += torch.autograd.grad(
                    total, inputs, retain_graph=done < len(weights), materialize_grads=True
                )
        return torch.stack([from_module(x) for x in found])

    @in_worker
    def gradient(self, shape: Shape, key_data: np.ndarray, images: Any, weights: Any) -> Any:
        """A Jacobian gives `weights` axes that the images lack; each entry is a backward pass.

        `weights` holds one flat row an image.
        """
        own = tuple(images.shape[-len(shape) - 1 :])
        mapped = np.broadcast_shapes(key_data.shape[:-1], images.shape[: -len(own)])
        whole = np.broadcast_shapes(mapped, weights.shape[:-2])
        seeds = _seeds(np.broadcast_to(key_data, (*mapped, key_data.shape[-1])))
        batch = as_tensor(images).expand(*mapped, *own).reshape(-1, *shape)
        if self._last and not (self._last[0] == seeds and torch.equal(self._last[1], batch)):
            self._last = None

        extra = tuple(axis for axis, size in enumerate(mapped) if size != whole[axis])
        front = tuple(range(len(extra)))
        spread = as_tensor(weights).expand(*whole, *weights.shape[-2:]).movedim(extra, front)
        entries = spread.reshape(-1, len(batch), *self.form(shape).output)

        def work(own_seeds: Seeds, rows: slice) -> Tensor:
            last, self._last = self._last, None
            last = last if rows == slice(0, len(batch)) else None
            inputs, outputs = last[2:] if last else self._run(own_seeds, batch[rows], True)
            if not outputs.requires_grad:
                return batch.new_zeros(len(entries), *batch[rows].shape)
            return self._pull_back(own_seeds[0], inputs, outputs, entries[:, rows]).to(batch.device)

        found = torch.cat(self._in_parts(seeds, batch, True, work), 1)
        found = found.reshape(*spread.shape[:-2], *own).movedim(front, extra)
        return found if isinstance(images, Tensor) else found.numpy()

    def exchange(self) -> Callable[..., Array] | None:
        return by_dlpack if shares_memory(first_weight(self.module).device) else None


def _forward(bridge: Bridge, key_data: Array, images: Array, keep: bool) -> Array:
    form = bridge.form(images.shape[1:])
    if keep and (cause := bridge.why_no_gradient(images.shape[1:])):
        raise NoGradientError(
            f"the module gives no gradients ({cause}); use auto or a query attack"
        )
    run = partial(bridge.outputs, images.shape[1:], keep=keep)
    shape = len(images), *form.output
    return on_host(bridge.host, run, shape, key_data, images, exchange=bridge.exchange())


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def across(bridge: Bridge, key_data: Array, images: Array) -> Array:
    """The module's output. The key seeds PyTorch's generator."""
    return _forward(bridge, key_data, images, keep=False)


def _backward(bridge: Bridge, inputs: tuple[Array, Array], weights: Array) -> tuple[None, Array]:
    shape = inputs[1].shape
    rows = weights.reshape(shape[0], math.prod(weights.shape[1:]))
    run = partial(bridge.gradient, shape[1:])
    return None, on_host(
        bridge.host,
        run,
        shape,
        *inputs,
        rows,
        vmap_method="expand_dims",
        exchange=bridge.exchange(),
    )


across.defvjp(lambda bridge, key, x: (_forward(bridge, key, x, keep=True), (key, x)), _backward)
