"""The module as given, as a defense."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters.hosted import Host, Hosted
from jaxdef.adapters.pytorch.bridge import Bridge, across
from jaxdef.adapters.pytorch.compiled import CompiledModule
from jaxdef.adapters.pytorch.compiler import compile_module
from jaxdef.adapters.pytorch.detached import ReattachedBridge, can_be_reattached
from jaxdef.adapters.pytorch.graph import UntraceableError
from jaxdef.adapters.pytorch.softmax import behind_softmax
from jaxdef.adapters.pytorch.verification import trial_inputs
from jaxdef.core.defense import Verdict
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import static


class TorchModel(Hosted):
    """The module sees NCHW images in [0, 1], on its own device, and always in evaluation mode.

    `model(key, images)` is a verdict. `model(images)` is the module's own output, with maps in
    NHWC; a random module needs a key for that, as `model(key, images, raw=True)`.
    """

    _bridge: Bridge = static()

    @classmethod
    def of(cls, module: Any) -> Self:
        return cls(Bridge(module))

    @property
    def name(self) -> str:
        return self._bridge.module._get_name()

    @property
    def _host(self) -> Host:
        return self._bridge.host

    def _diagnostics(self) -> list[Diagnostic]:
        forms, found = self._bridge.known_forms().values(), []
        if any(form.mixes_batch for form in forms):
            found.append(Diagnostic("mixed-batch"))
        if any(form.drops_out for form in forms):
            found.append(Diagnostic("dropout", {}, {"module": self.name}))
        return found

    def _without_softmax(self) -> "TorchModel | None":
        for shape, form in self._bridge.known_forms().items():
            if len(form.output) != 1:
                continue
            if bridge := behind_softmax(self._bridge, trial_inputs(shape), form.output[0]):
                return TorchModel(bridge)
        return None

    def _reattached(self) -> "TorchModel | None":
        for shape in self._bridge.known_forms():
            if can_be_reattached(self._bridge, trial_inputs(shape)):
                return TorchModel(ReattachedBridge(self._bridge))
        return None

    def _normalisation(self) -> Any:
        return getattr(self._bridge.module, "normalisation", None)

    def _is_published(self) -> bool:
        return type(self._bridge.module).__module__.startswith("jaxdef.adapters.named")

    def twin(self, image_shape: tuple[int, ...]) -> CompiledModule:
        return self.compiled(image_shape)

    def compiled(self, image_shape: tuple[int, ...]) -> CompiledModule:
        """The module as it is now, compiled and checked. It may be called during a JAX trace."""
        try:
            return compile_module(self._bridge, [tuple(image_shape)])
        except UntraceableError as error:
            raise InputError(
                f"{self.name} cannot be compiled to JAX: {error}; rewrite that step with plain "
                "tensor operations, or use only the module's output"
            ) from error

    def __call__(self, key: Array, images: Array | None = None, *, raw: bool = False) -> Any:
        if images is None:
            key, images, raw = jax.random.key(0), key, True
            # Under a fixed seed it would pass for a model that is not random.
            if self._bridge.is_random(images.shape[1:]):
                raise InputError(
                    f"{self.name} draws random numbers, so it needs a key; call it as "
                    "self.module(key, images, raw=True)"
                )
        output = across(self._bridge, jax.random.key_data(key), jnp.asarray(images, jnp.float32))
        return output if raw else Verdict.from_logits(output)


class Watcher:
    """Equal only to itself, so that no cached trace hides a call from it."""

    def __init__(self) -> None:
        self.shapes: set[tuple[int, ...]] = set()


class Watched(TorchModel):
    """Notes the shapes of the inputs that a trace gives the module."""

    _watcher: Watcher = static()

    def compiled(self, image_shape: tuple[int, ...]) -> CompiledModule:
        self._watcher.shapes.add(tuple(image_shape))
        return super().compiled(image_shape)

    def __call__(self, key: Array, images: Array | None = None, *, raw: bool = False) -> Any:
        self._watcher.shapes.add((key if images is None else images).shape[1:])
        return super().__call__(key, images, raw=raw)
