"""Passes arrays between JAX and a module on the same GPU, with no copy through the host."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import torch
from jax import Array


def _wait_for(device: torch.device) -> None:
    """Wait for all of the device's streams, since JAX and PyTorch each have their own."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def dlpack_callback(
    call: Callable[..., Any], result: Any, *arguments: Array, vmap_method: str
) -> Array:
    """Like `jax.pure_callback`, but `call` gets the key's data in NumPy and the rest as tensors."""
    from jax.experimental.buffer_callback import buffer_callback

    def fill(_: Any, output: Any, *inputs: Any) -> None:
        target, key_data, *tensors = (torch.from_dlpack(x.__dlpack__()) for x in (output, *inputs))
        _wait_for(target.device)  # JAX may call back before its inputs have been written.
        # Pass clones, since JAX will reuse its buffers.
        found = call(key_data.cpu().numpy(), *(x.clone() for x in tensors))
        target.copy_(torch.as_tensor(found))
        _wait_for(target.device)

    return buffer_callback(fill, result, vmap_method=vmap_method)(*arguments)


def _round_trip(device: torch.device) -> bool:
    """Whether a trial callback gets its arrays on this device, and with the right values."""
    key_data, values = np.array([3, 2**31 + 1], np.uint32), np.arange(4096, dtype=np.float32)

    def negate(key: np.ndarray, x: torch.Tensor) -> torch.Tensor:
        return -x if x.device == device and np.array_equal(key, key_data) else x

    def program(key: Array, x: Array) -> Array:
        return dlpack_callback(negate, x, key, x + 1, vmap_method="sequential") + 1

    return np.array_equal(jax.jit(program)(key_data, values), -values)


@functools.cache
def passes_trial(device: torch.device) -> bool:
    """Whether JAX computes on this device, and the installed versions can share its buffers."""
    # Work on another thread, which is outside any JAX trace that the caller is in.
    with ThreadPoolExecutor(1) as thread:
        trial = thread.submit(_round_trip, device)
    return trial.exception() is None and trial.result()


def shares_memory(device: torch.device) -> bool:
    """Whether to use `dlpack_callback` for a module on this device."""
    return device.type == "cuda" and jax.default_backend() == "gpu" and passes_trial(device)
