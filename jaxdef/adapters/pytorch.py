"""A `torch.nn.Module` as a defense, with gradients. Only this file imports PyTorch."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from typing import Any, Self, TypeVar

import jax
import numpy as np
import torch
from jax import Array

from jaxdef.adapters.hosted import Hosted, NoGradientError, on_host
from jaxdef.core.defense import Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import static

T = TypeVar("T")

# PyTorch's seed and flags are global, and each of JAX's threads would start its own OpenMP team.
_WORKER = ThreadPoolExecutor(1, "jaxdef-pytorch")
# Once a block this large has been freed, glibc keeps the activations' pages between steps.
np.empty(31 << 20, np.uint8)


def _in_worker(function: Callable[..., T]) -> Callable[..., T]:
    return wraps(function)(lambda *a, **options: _WORKER.submit(function, *a, **options).result())


def _seed(key_data: np.ndarray) -> int:
    return zlib.crc32(key_data.tobytes())


class _Bridge:
    """Runs the module on NHWC arrays. JAX's backward pass reuses the last forward pass's graph."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self._classes = module, dict[tuple[int, ...], int]()
        self._last: tuple[int, np.ndarray, torch.Tensor, torch.Tensor] | None = None

    # Equal bridges share a compiled program, which holds no weights.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bridge) and other.module is self.module

    def __hash__(self) -> int:
        return id(self.module)

    @contextlib.contextmanager
    def _evaluating(self, seed: int) -> Iterator[dict[str, Any]]:
        """Yield how to make an input. The module's mode and PyTorch's seed are put back after."""
        tensors = (*self.module.parameters(), *self.module.buffers(), torch.zeros(()))
        like = next(x for x in tensors if x.is_floating_point())
        training = [part for part in self.module.modules() if part.training]
        cudnn = torch.backends.cudnn
        with (
            torch.random.fork_rng([like.device] if like.is_cuda else []),
            cudnn.flags(enabled=cudnn.enabled, benchmark=cudnn.benchmark, allow_tf32=False),
        ):
            torch.default_generator.manual_seed(seed)
            if like.is_cuda:
                torch.cuda.default_generators[like.device.index].manual_seed(seed)
            try:
                for part in training:
                    part.training = False
                yield {"device": like.device, "dtype": like.dtype}
            finally:
                for part in training:
                    part.training = True

    def _run(self, seed: int, images: np.ndarray, gradient: bool) -> tuple[Any, Any]:
        planes = np.moveaxis(images.reshape(-1, *images.shape[-3:]), -1, 1)
        with self._evaluating(seed) as options, torch.set_grad_enabled(gradient):
            inputs = torch.tensor(np.ascontiguousarray(planes), **options, requires_grad=gradient)
            return inputs, self.module(inputs.clone())  # It may normalise in place.

    def _check_batches(self, images: np.ndarray, logits: torch.Tensor) -> None:
        def first_changes(batch: np.ndarray) -> bool:
            again = self._run(0, batch, gradient=False)[1]
            return bool((again[0] - logits[0]).abs().max() > 0.01 * logits[0].abs().max())

        # A module may draw from a generator that the seed does not reach.
        if first_changes(np.stack([images[0], images[1] / 2])) and not first_changes(images):
            raise InputError(
                "the module's answer for an image depends on the rest of its batch; if it was "
                "traced in training mode, call .eval() and trace it again"
            )

    @_in_worker
    def count_classes(self, shape: tuple[int, ...]) -> int:
        if shape not in self._classes:
            images = np.random.default_rng(0).random((2, *shape), np.float32)
            logits = self._run(0, images, gradient=False)[1]
            if not isinstance(logits, torch.Tensor) or logits.ndim != 2:
                found = tuple(logits.shape) if hasattr(logits, "shape") else type(logits).__name__
                raise InputError(
                    f"the module returned {found}; return logits alone, of shape (images, classes)"
                )
            self._check_batches(images, logits)
            self._classes[shape] = logits.shape[1]
        return self._classes[shape]

    @_in_worker
    def check_gradient(self, shape: tuple[int, ...]) -> None:
        try:
            self._run(0, np.zeros((2, *shape), np.float32), gradient=True)
        except RuntimeError as error:  # As when it turns its input into a NumPy array.
            cause = str(error).partition("\n")[0]
            raise NoGradientError(
                f"the module gives no gradients ({cause}); use auto or a query attack"
            ) from error

    @_in_worker
    def logits(self, key_data: np.ndarray, images: np.ndarray, keep: bool = False) -> np.ndarray:
        self._last = None
        inputs, logits = self._run(_seed(key_data), images, keep)
        if keep:
            self._last = _seed(key_data), images.flatten(), inputs, logits
        return logits.detach().float().cpu().numpy()

    @_in_worker
    def gradient(self, key_data: np.ndarray, images: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """A Jacobian gives `weights` axes that the images lack; each entry is a backward pass."""
        mapped = np.broadcast_shapes(key_data.shape[:-1], images.shape[:-4])
        whole = np.broadcast_shapes(mapped, weights.shape[:-2])
        seed = _seed(np.broadcast_to(key_data, (*mapped, key_data.shape[-1])))
        images = np.broadcast_to(images, (*mapped, *images.shape[-4:]))
        last, self._last = self._last, None
        reusable = last and last[0] == seed and np.array_equal(last[1], images.ravel())
        inputs, logits = last[2:] if last and reusable else self._run(seed, images, gradient=True)

        weights = np.broadcast_to(weights, (*whole, *weights.shape[-2:]))
        gradient = np.zeros((*whole, *images.shape[-4:]), np.float32)
        entries = list(np.ndindex(*(a // b for a, b in zip(whole, mapped, strict=True))))
        for entry in entries if logits.requires_grad else ():
            rows = tuple(slice(i, i + size) for i, size in zip(entry, mapped, strict=True))
            weight = torch.tensor(weights[rows].reshape(logits.shape)).to(logits)
            with self._evaluating(seed):
                (found,) = torch.autograd.grad(
                    logits, inputs, weight, entry != entries[-1], materialize_grads=True
                )
            gradient[rows] = found.permute(0, 2, 3, 1).float().cpu().numpy().reshape(images.shape)
        return gradient


def _forward(bridge: _Bridge, key_data: Array, images: Array, keep: bool) -> Array:
    shape = len(images), bridge.count_classes(images.shape[1:])
    if keep:
        bridge.check_gradient(images.shape[1:])
    return on_host(partial(bridge.logits, keep=keep), shape, key_data, images)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _logits(bridge: _Bridge, key_data: Array, images: Array) -> Array:
    return _forward(bridge, key_data, images, keep=False)


def _backward(bridge: _Bridge, inputs: tuple[Array, Array], weights: Array) -> tuple[None, Array]:
    shape = inputs[1].shape
    return None, on_host(bridge.gradient, shape, *inputs, weights, vmap_method="expand_dims")


_logits.defvjp(lambda bridge, key, x: (_forward(bridge, key, x, keep=True), (key, x)), _backward)


class TorchModel(Hosted):
    """The module sees NCHW images in [0, 1], on its own device, and always in evaluation mode."""

    _bridge: _Bridge = static()

    @classmethod
    def of(cls, module: Any) -> Self:
        return cls(_Bridge(module))

    def _identity(self) -> Any:
        module = self._bridge.module
        tensors = (*module.parameters(), *module.buffers())
        settings = [
            repr((name, x))
            for part in module.modules()
            for name, x in vars(part).items()
            if isinstance(x, str | int | float) and name != "training"
        ]
        return repr(module), settings, [x.detach().float().cpu().numpy() for x in tensors]

    def __call__(self, key: Array, images: Array) -> Verdict:
        return Verdict.from_logits(_logits(self._bridge, jax.random.key_data(key), images))
