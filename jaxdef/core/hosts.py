"""Sharing work among the processes of `jax.distributed`. Every process makes the same calls."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxdef.core.errors import InputError
from jaxdef.core.pytree import digest_of_leaves

_MOST_BYTES_AT_ONCE = 1 << 26


def is_first() -> bool:
    return jax.process_index() == 0


def gather(arrays: Sequence[Any]) -> list[list[np.ndarray]]:
    """Each process's arrays, which may differ in number and shape."""
    if jax.process_count() == 1:
        return [[np.asarray(array) for array in arrays]]
    packed = io.BytesIO()
    np.savez(packed, *arrays, allow_pickle=False)
    own = np.frombuffer(packed.getbuffer(), np.uint8)
    # A length goes as bytes, since JAX would cut it to 32 bits.
    sizes = process_allgather(np.array([len(own)], np.int64).view(np.uint8)).view(np.int64)[:, 0]
    piece = min(_MOST_BYTES_AT_ONCE, 1 << int(sizes.max()).bit_length())
    padded = np.pad(own, (0, -(-sizes.max() // piece) * piece - len(own))).reshape(-1, piece)
    everyone = np.hstack([process_allgather(part) for part in padded])
    files = (io.BytesIO(row[:size].tobytes()) for row, size in zip(everyone, sizes, strict=True))
    return [list(np.load(file).values()) for file in files]


def share_work(inputs: Any) -> bool:
    """Whether there are other processes, and all were given these very inputs."""
    if jax.process_count() == 1:
        return False
    return len({str(digest) for (digest,) in gather([digest_of_leaves(inputs)])}) == 1


def own_share(numbers: np.ndarray) -> np.ndarray:
    return numbers[jax.process_index() :: jax.process_count()]


def from_first(make: Callable[[], Sequence[Any]]) -> list[np.ndarray]:
    """Call `make` in the first process alone, and give its arrays or its refusal to all."""
    if jax.process_count() == 1:
        return [np.asarray(array) for array in make()]
    message: list[Any] = []
    if is_first():
        try:
            message = ["", *make()]
        except (InputError, OSError) as error:
            message = [str(error)]
    refusal, *arrays = gather(message)[0]
    if str(refusal):
        raise InputError(str(refusal))
    return arrays


def on_first(act: Callable[[], object]) -> None:
    """Call `act` in the first process alone. The others wait, and share its refusal."""

    def make() -> list[Any]:
        act()
        return []

    from_first(make)
