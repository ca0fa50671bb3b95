"""Subclasses of `Bridge`, the object through which JAX calls a module, for use in a search.

Each changes the module's draws, its output or its gradient, so none may give a verdict.
"""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jaxdef.adapters.pytorch.bridge import Bridge
from jaxdef.adapters.pytorch.bridge.calling import first_weight, seeded, to_nhwc
from jaxdef.adapters.pytorch.bridge.memory import BatchLimit
from jaxdef.adapters.pytorch.bridge.probing import ModuleTraits
from jaxdef.adapters.pytorch.graph import Shape
from jaxdef.adapters.pytorch.mending.inner_networks import copies_of
from jaxdef.adapters.pytorch.mending.scores import behind_decisions, own_output
from jaxdef.adapters.pytorch.mending.submodules import intercepting
from jaxdef.adapters.pytorch.mending.taping import Taping
from jaxdef.adapters.pytorch.mending.watching import Watched

# The most bytes that the tapes of one batch may hold.
_MOST_TAPED = 1 << 30


class SharedDrawsBridge(Bridge):
    """Calls a random module on whole batches, so that different images may share a draw.

    Copies of one image go into separate calls, since an average over draws needs them to differ.
    """

    def __init__(self, given: Bridge) -> None:
        super().__init__(given.module, probe_again=False)
        self.given = given
        # Not shared, since a variant has its own outputs and backward pass.
        self._backward_errors, self._batchings, self._is_random = {}, {}, {}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.given == self.given

    __hash__ = Bridge.__hash__

    def known_traits(self) -> dict[Shape, ModuleTraits]:
        return self.given.known_traits()

    def traits(self, shape: Shape) -> ModuleTraits:
        return self.given.traits(shape)

    def logits(self, inputs: Tensor, channels_last: bool) -> Tensor:
        return self.given.logits(inputs, channels_last)

    def _logits_by_seed(
        self, inputs: Tensor, seeds: tuple[int, ...], channels_last: bool
    ) -> Tensor:
        traits = self.traits(tuple(to_nhwc(inputs).shape[1:]))
        if traits.mixes_batch or not traits.draws:
            return super()._logits_by_seed(inputs, seeds, channels_last)
        # The n-th call takes the n-th copy of each image.
        copies, calls = collections.Counter[bytes](), collections.defaultdict(list)
        for row, image in enumerate(inputs.detach().float().cpu().numpy()):
            calls[copies[image.tobytes()]].append(row)
            copies[image.tobytes()] += 1
        outputs = []
        for number, rows in calls.items():
            seed = seeds[rows[0] * len(seeds) // len(inputs)] + number
            with seeded(seed % 2**32, inputs.device):
                outputs.append(torch.atleast_2d(self.logits(inputs[rows], channels_last)))
        order = np.argsort([row for rows in calls.values() for row in rows])
        return torch.cat(outputs)[order.tolist()]


class _WithGradient(torch.autograd.Function):
    """Gives `values`, with a backward pass to `inputs` that is computed by `pull_back`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, values: Tensor, pull_back: Any) -> Tensor:
        ctx.pull_back = pull_back
        return values.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return ctx.pull_back(cotangent), None, None


class _WatchedBridge(SharedDrawsBridge):
    """The base of the bridges that are set up from what `watch` saw the module do.

    They share draws too, since any of them may be averaged over a random module's draws. Each
    equals only itself, so that no compiled program keeps a setup from before the module changed.
    """

    def __init__(self, given: Bridge, one_at_a_time: bool) -> None:
        super().__init__(given)
        self._one_at_a_time = one_at_a_time

    def __eq__(self, other: object) -> bool:
        return other is self

    __hash__ = Bridge.__hash__

    def _answer(self, inputs: Tensor, forward: Callable[[Tensor], Tensor]) -> Tensor:
        raise NotImplementedError

    def logits(self, inputs: Tensor, channels_last: bool) -> Tensor:
        parts = inputs.split(1) if self._one_at_a_time else [inputs]
        answers = [self._answer(x, lambda y: self.given.logits(y, channels_last)) for x in parts]
        return torch.cat(answers)


class MendedBridge(_WatchedBridge):
    """The module with the tape's backward pass in place of its own.

    With `hard_steps`, every cut is mended, and the output is the scores behind any vote or softmax.
    Without, the output is the module's own, and only `no_grad` and its like are undone.
    """

    def __init__(self, given: Bridge, watched: Watched, *, hard_steps: bool = True) -> None:
        self._is_behind_decision = hard_steps and watched.passes[0].is_behind_decision
        super().__init__(given, watched.one_at_a_time and self._is_behind_decision)
        self._networks, self._hard_steps = watched.networks, hard_steps
        first = watched.passes[0]
        self._bytes_per_image = first.taping.tape.held_bytes() // len(first.images)

    def _first_limit(self, shape: Shape, gradient: bool) -> BatchLimit:
        """Split a batch whose tape would be too large, as that of a network full of cuts can be."""
        if not (gradient or self._is_behind_decision):
            return super()._first_limit(shape, gradient)
        images = max(_MOST_TAPED // self._bytes_per_image, 1)
        return BatchLimit(first_weight(self.module).device, shape, images)

    def traits(self, shape: Shape) -> ModuleTraits:
        return super().traits(shape)._replace(no_gradient=None)

    def why_no_gradient(self, shape: Shape) -> None:
        return None

    def _answer(self, inputs: Tensor, forward: Callable[[Tensor], Tensor]) -> Tensor:
        with torch.no_grad():
            if not (inputs.requires_grad or self._is_behind_decision):
                return torch.atleast_2d(forward(inputs))
            taping = Taping(self._networks, inputs.detach().clone(), hard_steps=self._hard_steps)
            taping.run(forward)
            scores = (
                behind_decisions(taping.tape, len(inputs)) if self._is_behind_decision else None
            )
            if scores is None or not (len(inputs) == 1 or scores.has_row_for_each(len(inputs))):
                scores = own_output(taping.tape)
            values = scores.values()
        if inputs.requires_grad:
            values = _WithGradient.apply(inputs, values, lambda x: taping.gradient(scores.seeds(x)))
        return torch.atleast_2d(values)


class InputsBridge(_WatchedBridge):
    """Runs the module, and gives in place of its output the inputs that it gave to one network.

    Args:
        given: the module's own bridge.
        one_at_a_time: whether to give the module single images.
        network: whose inputs to give.
        copies: which of them, by their places in the order of its calls.
        shape: (height, width, channels) of one. They are flattened, and joined in a row.
    """

    def __init__(
        self,
        given: Bridge,
        one_at_a_time: bool,
        network: nn.Module,
        copies: list[int],
        shape: Shape,
    ) -> None:
        super().__init__(given, one_at_a_time)
        self._network, self._copies, self._shape = network, copies, shape

    def traits(self, shape: Shape) -> ModuleTraits:
        width = len(self._copies) * math.prod(self._shape)
        return super().traits(shape)._replace(output=(width,))

    def _answer(self, inputs: Tensor, forward: Callable[[Tensor], Tensor]) -> Tensor:
        given: list[Tensor] = []

        def note(_: nn.Module, call: Callable[..., Any], arguments: Any, options: Any) -> Any:
            first = (*arguments, *options.values())[0]
            if len(inputs) in (1, len(first)):
                given.append(first.detach().clone())
            return call(*arguments, **options)

        with intercepting([self._network], note):
            forward(inputs)
        height, width, channels = self._shape
        if not given:  # The module took a branch without the network.
            return inputs.new_zeros(len(inputs), len(self._copies) * math.prod(self._shape))
        stack = copies_of(given, len(inputs), (channels, height, width))
        # A loop that ended early has fewer copies than it had when it was watched.
        chosen = [min(copy, stack.shape[1] - 1) for copy in self._copies]
        return stack[:, chosen].movedim(2, -1).flatten(1)
