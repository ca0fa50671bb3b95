"""Finds out how a module has to be called, by trying it on a few images of noise."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaxdef.adapters.pytorch.bridge.calling import first_weight, to_numpy
from jaxdef.adapters.pytorch.bridge.memory import is_out_of_memory, refusing_long_loops
from jaxdef.adapters.pytorch.bridge.randomness import RandomnessWatcher
from jaxdef.adapters.pytorch.graph import Shape
from jaxdef.core.errors import InputError

# Relative differences between outputs. Two identical calls differ by less than the first, and calls
# with another batch or memory layout by less than the second. The third is clearly not rounding.
REPEAT_GAP = 1e-5
_ROUNDING_GAP = 1e-4
_CLEAR_GAP = 0.01


class ModuleTraits(NamedTuple):
    """How a module behaves on inputs of one shape."""

    output: Shape
    """The shape of its output for one image, with maps in NHWC."""
    channels_last: bool
    """Whether it gives the same answers in channels-last memory, which is faster."""
    no_gradient: str | None
    """The error that it raises when gradients are on, if it does."""
    draws: bool = False
    """Whether it draws random numbers, which it may then share among a batch's images."""
    drops_out: bool = False
    """Whether it applies dropout even in evaluation mode."""
    batch_gap: float = 0.0
    """How far the other images of a batch move an image's output, relative to its size."""
    mixes_batch: bool = False
    """Whether they clearly move it, other than by adding one number to all of its logits."""

    @property
    def one_at_a_time(self) -> bool:
        """Whether a batch's images could affect one another, through draws or statistics."""
        return self.draws or self.batch_gap > _ROUNDING_GAP


def relative_gap(found: Tensor, expected: Tensor, row: int = 0) -> float:
    """The largest difference between `found[row]` and `expected[0]`, relative to the latter."""
    ours, theirs = to_numpy(found)[row], to_numpy(expected)[0]
    return float(np.abs(ours - theirs).max() / (np.abs(theirs).max() + 1e-30))


def _centred(outputs: Tensor) -> Tensor:
    """Logits less their mean, which does not affect a prediction. Other outputs are unchanged."""
    are_logits = outputs.ndim == 2 and outputs.shape[1] > 1
    return outputs.float() - outputs.float().mean(1, keepdim=True) if are_logits else outputs


def _trial_images(shape: Shape) -> np.ndarray:
    """An image, and two companions that give a batch different means, minima and maxima."""
    image, wide, narrow = np.random.default_rng(0).random((3, *shape), np.float32)
    return np.stack([0.25 + 0.5 * image, wide, 0.3 + 0.1 * narrow])


def known_batch(shape: Shape) -> np.ndarray:
    """Two unlike images, by whose outputs a module is known again. `probe` mostly asks for them."""
    return _trial_images(shape)[[2, 0]]


def _call_with_gradient(
    call: Callable[..., tuple[Tensor, Tensor]], batch: np.ndarray, watcher: RandomnessWatcher
) -> Tensor:
    """The output with autograd on. Raises `RuntimeError` if the module does not allow that."""
    try:
        return call(batch, gradient=True, watcher=_together(refusing_long_loops(), watcher))[1]
    except RuntimeError as error:
        if "saved tensor hooks" not in str(error):  # `torch.func` refuses to run under those.
            raise
    return call(batch, gradient=True, watcher=watcher)[1]


@contextlib.contextmanager
def _together(outer: Any, inner: Any) -> Iterator[None]:
    with outer, inner:
        yield


def probe(
    module: torch.nn.Module, call: Callable[..., tuple[Tensor, Tensor]], shape: Shape
) -> tuple[ModuleTraits, np.ndarray | None]:
    """The module's traits for inputs of this shape. `call` is its bridge's `Bridge.call`.

    Most modules need only two forward passes. The second has another companion in the batch and is
    in channels-last memory, so if it agrees with the first, neither of those matters. Its
    outputs come with the traits if they are those of `known_batch`, as the judge would get them.
    """
    images = _trial_images(shape)
    batch, no_gradient = images[:2], None
    watcher = RandomnessWatcher(module)
    try:
        outputs = _call_with_gradient(call, batch, watcher).detach()
    except RuntimeError as error:  # For example, it turns its input into a NumPy array.
        if is_out_of_memory(error):
            raise
        watcher = RandomnessWatcher(module)
        _, outputs = call(batch, watcher=watcher)
        no_gradient = str(error).partition("\n")[0]
    if outputs.shape[:1] != (2,):
        raise InputError(
            f"the module returned {tuple(outputs.shape)} for 2 images; return a row for each "
            "image, such as logits of shape (images, classes)"
        )

    # Put the image second in the other batch, to reveal a dependence on earlier rows too. It stays
    # first if its position could matter anyway, through random draws or half-precision rounding.
    is_exact = outputs.dtype in (torch.float32, torch.float64) and not watcher.drew
    row = 1 if is_exact and first_weight(module).dtype == outputs.dtype else 0
    other_batch = np.roll(images[[0, 2]], row, 0)

    channels_last = False
    if len(shape) == 3:
        try:
            _, others = call(other_batch, channels_last=True)
            channels_last = relative_gap(others, outputs, row) < _ROUNDING_GAP
        except (RuntimeError, AssertionError) as error:  # `view` needs contiguous maps.
            if is_out_of_memory(error):
                raise
    # If a repeated call differs, it draws from a generator that the watcher could not find.
    unseeded = not channels_last and relative_gap(call(batch)[1], outputs) > REPEAT_GAP
    batch_gap = centred_gap = 0.0
    if not (channels_last or unseeded or watcher.unseeded):
        _, others = call(other_batch)
        batch_gap = relative_gap(others, outputs, row)
        centred_gap = relative_gap(_centred(others), _centred(outputs), row)
    traits = ModuleTraits(
        output=to_numpy(outputs).shape[1:],
        channels_last=channels_last,
        no_gradient=no_gradient,
        draws=watcher.drew or unseeded,
        drops_out=watcher.dropped_out,
        batch_gap=batch_gap,
        mixes_batch=min(batch_gap, centred_gap) > _CLEAR_GAP,
    )
    return traits, to_numpy(others).copy() if row and not traits.one_at_a_time else None
