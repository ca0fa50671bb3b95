"""Calls a random module on a whole batch, with each image drawing what it would draw alone.

Each of PyTorch's random operators is run once for every image, on that image's rows and with that
image's generator. All else is batched, which is several times faster than a call for each image and
gives the same answers. It suits a module whose every draw has rows for each image, as additive
noise does. A trial on three images shows whether a module is one of those.
"""

import random
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaxdef.adapters.pytorch.bridge.calling import default_generators, seeded
from jaxdef.adapters.pytorch.bridge.memory import is_out_of_memory
from jaxdef.adapters.pytorch.dispatch import DispatchMode
from jaxdef.adapters.pytorch.python_state import generator_state

_PRODUCTS = {"convolution", "conv2d", "addmm", "mm", "linear"}
# The most images in one call, and the most values in one draw. The second bounds the memory of a
# module that makes many noisy copies of each image.
_MOST_IMAGES, _MOST_VALUES = 64, 1 << 20


class NotBatchableError(RuntimeError):
    """A draw has no rows for each image."""


def draws_numbers(operator: Any, arguments: Sequence[Any]) -> bool:
    """Whether the call of an ATen operator draws. Some operators do so only in training mode."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    slots = zip(operator._schema.arguments, arguments, strict=False)
    switches = [x for slot, x in slots if slot.name in ("train", "training", "dropout_p")]
    return all(switches) and (bool(switches) or "attention" not in operator.__name__)


class _DrawsByImage(DispatchMode):
    """Splits each draw among the images.

    Args:
        seeds: one for each image.
        device: the module's.
        interleaved: whether copies are laid out as by `repeat`, and not `repeat_interleave`.
        is_trial: whether to compute `checksum`.
    """

    def __init__(
        self, seeds: Sequence[int], device: torch.device, interleaved: bool, is_trial: bool = False
    ) -> None:
        super().__init__()
        self._generators, self._interleaved = default_generators(device), interleaved
        self._states = [
            [x.manual_seed(seed).get_state() for x in self._generators] for seed in seeds
        ]
        self._is_trial = is_trial
        self.sizes: list[int] = []
        """The number of values in each draw, for one image."""
        self.checksum = 0.0
        """Of the layers' outputs. It shows noise on the wrong image, which a vote may hide."""

    def _rows(self, length: int, image: int) -> slice:
        count = len(self._states)
        if not length or length % count:
            raise NotBatchableError
        if self._interleaved:
            return slice(image, None, count)
        return slice(image * length // count, (image + 1) * length // count)

    def _draw(self, operator: Any, arguments: Any, options: Any, image: int) -> Any:
        own = list(arguments)
        for i, (slot, x) in enumerate(zip(operator._schema.arguments, arguments, strict=False)):
            if isinstance(x, Tensor) and x.ndim:
                own[i] = x[self._rows(len(x), image)].clone()
            elif slot.name == "size" and x:
                own[i] = [len(range(x[0])[self._rows(x[0], image)]), *x[1:]]
        if options.get("generator") or "out" in options or all(map(is_, own, arguments)):
            raise NotBatchableError
        for generator, state in zip(self._generators, self._states[image], strict=True):
            generator.set_state(state)
        drawn = operator(*own, **options)
        self._states[image] = [generator.get_state() for generator in self._generators]
        return drawn

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.stack([*parts], 1).flatten(0, 1) if self._interleaved else torch.cat([*parts])

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if not draws_numbers(operator, arguments):
            result = operator(*arguments, **options)
            if self._is_trial and operator.overloadpacket.__name__ in _PRODUCTS:
                self.checksum += float(result.abs().double().sum())
            return result
        parts = [self._draw(operator, arguments, options, i) for i in range(len(self._states))]
        if not isinstance(parts[0], Tensor):  # Dropout also gives its mask.
            return tuple(map(self._joined, zip(*parts, strict=True)))
        self.sizes.append(parts[0].numel())
        joined = self._joined(parts)
        return arguments[0].copy_(joined) if operator._schema.is_mutable else joined


class Batching(NamedTuple):
    """How a module's draws are split among the images."""

    interleaved: bool
    most_images: int

    def call(self, forward: Callable[[Tensor], Tensor], inputs: Tensor, seeds: Any) -> Tensor:
        """The output for each image under its own seed. Raises `NotBatchableError` if it cannot."""
        outputs = []
        for start in range(0, len(inputs), self.most_images):
            rows = slice(start, start + self.most_images)
            with _DrawsByImage(seeds[rows], inputs.device, self.interleaved):
                outputs.append(torch.atleast_2d(forward(inputs[rows])))
        return torch.cat(outputs)


def find_batching(forward: Callable[[Tensor], Tensor], like: Tensor) -> Batching | None:
    """A batching that gives the answers of single calls on inputs `like` these, if there is one."""
    noise = np.random.default_rng(0).random((3, *like.shape[1:]), np.float32)
    # Give the images different contrasts, so that statistics over the batch show.
    images = torch.from_numpy(np.stack([noise[0], noise[1] / 2, 0.7 + noise[2] / 4])).to(like)

    def run(rows: slice, interleaved: bool) -> tuple[Tensor, _DrawsByImage]:
        with seeded(0, like.device), torch.no_grad():
            before = random.getstate(), generator_state(np.random)
            with _DrawsByImage(range(3)[rows], like.device, interleaved, is_trial=True) as mode:
                outputs = torch.atleast_2d(forward(images[rows])).float()
            if before != (random.getstate(), generator_state(np.random)):
                raise NotBatchableError
        return outputs, mode

    try:
        singles, modes = zip(*(run(slice(i, i + 1), False) for i in range(3)), strict=True)
        expected, checksum = torch.cat(singles), sum(mode.checksum for mode in modes)
        for interleaved in (False, True):
            outputs, mode = run(slice(3), interleaved)
            is_same = (outputs - expected).abs().max() <= 1e-4 * expected.abs().max()
            has_same_draws = mode.sizes and all(mode.sizes == x.sizes for x in modes)
            if is_same and has_same_draws and abs(mode.checksum - checksum) <= 1e-6 * checksum:
                most = min(_MOST_IMAGES, max(_MOST_VALUES // max(mode.sizes), 1))
                return Batching(interleaved, most)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
    return None
