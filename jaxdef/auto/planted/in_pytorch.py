"""Reads and replaces the last `nn.Linear` of a PyTorch module, through forward hooks.

A defense may call its network many times. If the last call alone decides the answer, only that call
is changed, so a purifier goes on working with the real classes. Otherwise, as in a vote or an
ensemble, every call is. The hooks are removed afterwards, and no weight is touched.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from jaxdef.adapters.hosted import with_hosted_replaced
from jaxdef.adapters.outputs import logits_in
from jaxdef.adapters.pytorch import wrap_module
from jaxdef.auto.planted.readout import LayerValues, Readout
from jaxdef.core.defense import Defense
from jaxdef.search.predict import Stream, map_images, stream_key
from jaxdef.search.settings import Settings

# A logit this small decides the answer only if no other call has a say.
_FAINT_LOGIT = 0.01

Change = Callable[[nn.Linear, LayerValues], Tensor]
"""Given a layer and its values in one call, returns the logits to go on with."""


class _Calls(NamedTuple):
    """Which calls of which layers give a module's answer."""

    layers: tuple[nn.Linear, ...]
    skipped: int = 0
    """How many calls come before them in one forward pass."""
    one_by_one: bool = False
    """Whether the module must get one image at a time, since it loops over them or copies them."""


class _Hooked(nn.Module):
    """Calls a module. Inside `hooks`, the chosen calls of its layers go through `change`."""

    def __init__(self, module: nn.Module, calls: _Calls, change: Change) -> None:
        super().__init__()
        self.module, self.calls, self.change = module, calls, change
        self.training = getattr(module, "training", False)
        # It is 0 between forward passes, so a search on the network alone gets the change.
        self.to_skip = 0

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        def hook(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if self.to_skip:
                self.to_skip -= 1
                return output
            return self.change(layer, LayerValues(inputs[0], output))

        with contextlib.ExitStack() as stack:
            for layer in self.calls.layers:
                stack.enter_context(layer.register_forward_hook(hook))
            yield

    def _one_pass(self, images: Tensor) -> Tensor:
        self.to_skip = self.calls.skipped
        try:
            return logits_in(self.module(images.clone()))
        finally:
            self.to_skip = 0

    def forward(self, images: Tensor) -> Tensor:
        if self.calls.one_by_one:
            return torch.cat([self._one_pass(image) for image in images.split(1)])
        return self._one_pass(images)


def _run(module: nn.Module, calls: _Calls, change: Change, images: Tensor) -> Tensor:
    hooked = _Hooked(module, calls, change)
    with hooked.hooks():
        return hooked(images)


def _record(module: nn.Module, calls: _Calls, images: Tensor) -> list[tuple[Any, LayerValues]]:
    """The layer and its values for each chosen call, as matrices."""
    found = []

    def record(layer: nn.Linear, values: LayerValues) -> Tensor:
        matrices = (x.detach().reshape(-1, x.shape[-1]).float().clone() for x in values)
        found.append((layer, LayerValues(*matrices)))
        return values.logits

    _run(module, calls, record, images)
    return found


def _decides(module: nn.Module, calls: _Calls, image: Tensor, label: int) -> bool:
    """Whether the module answers `label` if these calls faintly favour it."""

    def favour(_: nn.Linear, values: LayerValues) -> Tensor:
        logits = 0 * values.logits
        logits[..., label] += _FAINT_LOGIT
        return logits

    return int(_run(module, calls, favour, image).argmax()) == label


def _find_calls(module: nn.Module, candidates: tuple[nn.Linear, ...], image: Tensor) -> _Calls:
    """Watch the module classify one image. There are no layers if it calls no candidate."""
    called = [layer for layer, _ in _record(module, _Calls(candidates), image)]
    calls = _Calls(tuple(dict.fromkeys(called)))
    if not called:
        return calls
    on_two = _record(module, calls, torch.cat([image, image]))
    is_batched = len(on_two) == len(called) and all(len(x.logits) == 2 for _, x in on_two)
    last_only = _Calls((called[-1],), skipped=called.count(called[-1]) - 1)
    if len(called) > 1 and all(_decides(module, last_only, image, label) for label in (0, 1)):
        calls = last_only
    return calls._replace(one_by_one=not is_batched)


class _Reader(nn.Module):
    """Returns each layer's features and logits side by side, averaged over the chosen calls."""

    def __init__(self, module: nn.Module, candidates: tuple[nn.Linear, ...]) -> None:
        super().__init__()
        self.module, self.candidates = module, candidates
        self.training = getattr(module, "training", False)
        # Found in the first pass, so that the bridge sets the module's mode, device and seed.
        self.calls: _Calls | None = None

    def _read(self, calls: _Calls, images: Tensor) -> Tensor:
        recorded, columns = _record(self.module, calls, images), []
        for layer in calls.layers:
            rows = [torch.cat(values, 1) for called, values in recorded if called is layer]
            columns.append(torch.cat(rows).unflatten(0, (-1, len(images))).mean(0))
        return torch.cat(columns, 1)

    def forward(self, images: Tensor) -> Tensor:
        images = images.detach()
        if self.calls is None:
            self.calls = _find_calls(self.module, self.candidates, images[:1])
        if not self.calls.layers:
            return images.new_zeros(len(images), 2)
        batches = images.split(1) if self.calls.one_by_one else [images]
        return torch.cat([self._read(self.calls, batch) for batch in batches])


class PyTorchLayers:
    """The `LastLayers` of a defense that holds one wrapped module, and no other hosted part."""

    def __init__(
        self, defense: Defense, module: nn.Module, classes: int, settings: Settings
    ) -> None:
        self._defense, self._settings = defense, settings
        linear = (layer for layer in module.modules() if isinstance(layer, nn.Linear))
        self._reader = _Reader(module, tuple(x for x in linear if x.out_features == classes))

    def _with_module(self, module: nn.Module) -> Defense:
        defense = with_hosted_replaced(self._defense, lambda _: wrap_module(module))
        assert defense is not None
        return defense

    def read(self, points: np.ndarray) -> Sequence[LayerValues]:
        """The list is empty if the module calls no `nn.Linear` with an output for each class."""
        if not self._reader.candidates:
            return []
        key, reader = (
            stream_key(self._settings.seed, Stream.REPEAT),
            self._with_module(self._reader),
        )
        columns = map_images(reader, points, key, self._settings.batch_size).scores
        assert self._reader.calls is not None
        found = []
        for layer in self._reader.calls.layers:
            ends = np.cumsum([layer.in_features, layer.out_features])
            features, logits, columns = np.split(columns, ends, 1)
            found.append(LayerValues(features, logits))
        return found

    @contextlib.contextmanager
    def replaced(self, readouts: Sequence[Readout]) -> Iterator[Defense]:
        calls = self._reader.calls
        assert calls is not None
        by_layer = {
            layer: Readout(*(torch.tensor(x, device=layer.weight.device) for x in readout))
            for layer, readout in zip(calls.layers, readouts, strict=True)
        }

        def replace(layer: nn.Linear, values: LayerValues) -> Tensor:
            logits = by_layer[layer].logits(values.features.float(), torch.amax)
            return logits.to(values.logits.dtype)

        planted = _Hooked(self._reader.module, calls, replace)
        with planted.hooks():
            yield self._with_module(planted)
