"""`TorchModel`, the defense that calls a user's PyTorch module as it was given."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.adapters.hosted import Host, Hosted
from jaxdef.adapters.pytorch.bridge import Bridge
from jaxdef.adapters.pytorch.bridge.callback import call_module, exchange_for
from jaxdef.adapters.pytorch.bridge.logits import behind_softmax
from jaxdef.adapters.pytorch.conversion.compiled_module import CompiledModule
from jaxdef.adapters.pytorch.graph import UntraceableError
from jaxdef.adapters.pytorch.pipeline import compile_module
from jaxdef.adapters.pytorch.verification import trial_inputs
from jaxdef.core.defense import Verdict
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import static


class TorchModel(Hosted):
    """A PyTorch module as a defense.

    The module sees NCHW images in [0, 1], on its own device, and always in evaluation mode. It
    returns logits, or an output with a `logits` field or key. There are three ways to call the
    model:

    - `model(key, images)` gives a `Verdict`.
    - `model(images)` gives the module's own output, with maps in NHWC.
    - `model(key, images, raw=True)` does the same for a module that draws random numbers.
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
        all_traits = self._bridge.known_traits().values()
        found = []
        if any(traits.mixes_batch for traits in all_traits):
            found.append(Diagnostic("mixed-batch"))
        if any(traits.drops_out for traits in all_traits):
            found.append(Diagnostic("dropout", {}, {"module": self.name}))
        return found

    def _without_softmax(self) -> "TorchModel | None":
        for shape, traits in self._bridge.known_traits().items():
            if len(traits.output) != 1:
                continue
            if bridge := behind_softmax(self._bridge, trial_inputs(shape), traits.output[0]):
                return TorchModel(bridge)
        return None

    def _batch_function(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray] | None:
        if exchange_for(self._bridge):  # On a GPU, JAX and PyTorch share the batch.
            return None

        def logits_of(key_data: np.ndarray, images: np.ndarray) -> np.ndarray:
            shape = images.shape[1:]
            outputs = self._bridge.outputs(shape, key_data, images)
            # A module that ends in `squeeze()` drops the axis of a batch of one.
            return outputs.reshape(len(images), *self._bridge.traits(shape).output)

        return logits_of

    def _normalisation(self) -> Any:
        return getattr(self._bridge.module, "normalisation", None)

    def _is_published(self) -> bool:
        return type(self._bridge.module).__module__.startswith("jaxdef.adapters.named")

    def compiled(self, image_shape: tuple[int, ...]) -> CompiledModule:
        """The module as it is now, compiled to JAX and verified. It may be called in a trace."""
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
            # Refuse a random module, which under a fixed seed would look deterministic.
            if self._bridge.is_random(images.shape[1:]):
                raise InputError(
                    f"{self.name} draws random numbers, so it needs a key; call it as "
                    "self.module(key, images, raw=True)"
                )
        output = call_module(
            self._bridge, jax.random.key_data(key), jnp.asarray(images, jnp.float32)
        )
        return output if raw else Verdict.from_logits(output)


class ShapeLog:
    """A set of input shapes. It equals only itself, so no cached trace can hide a call from it."""

    def __init__(self) -> None:
        self.shapes: set[tuple[int, ...]] = set()


class ShapeRecordingModel(TorchModel):
    """A `TorchModel` that logs the shape of each input that it is given."""

    _log: ShapeLog = static()

    def compiled(self, image_shape: tuple[int, ...]) -> CompiledModule:
        self._log.shapes.add(tuple(image_shape))
        return super().compiled(image_shape)

    def __call__(self, key: Array, images: Array | None = None, *, raw: bool = False) -> Any:
        self._log.shapes.add((key if images is None else images).shape[1:])
        return super().__call__(key, images, raw=raw)
