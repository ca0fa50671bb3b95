"""Sharing work among the processes of `jax.distributed`.

Every process runs the same program and must make the same calls here, in the same order. With one
process, each function does the obvious local thing and communicates nothing.
"""

import contextlib
import dataclasses
import inspect
import io
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxdef.core.errors import InputError
from jaxdef.core.pytree import digest_of_leaves

_MOST_BYTES_AT_ONCE = 1 << 26


@dataclasses.dataclass
class _Block:
    """An open `sharing` block. `shares` turns False once the processes' inputs have differed."""

    shares: bool


_block: ContextVar[_Block | None] = ContextVar("block", default=None)
# True while the first process runs alone inside `from_first`.
_others_wait: ContextVar[bool] = ContextVar("others_wait", default=False)


def is_first() -> bool:
    """Whether this is process 0, which writes the files."""
    return jax.process_index() == 0


def are_several() -> bool:
    """Whether other processes run this code too, as they do not inside `from_first`."""
    return jax.process_count() > 1 and not _others_wait.get()


def _caller() -> str:
    """The name of the nearest function on the stack outside this module."""
    frame = inspect.currentframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}" if frame else ""


def gather(arrays: Sequence[Any], about: str = "") -> list[list[np.ndarray]]:
    """Exchange arrays, and return a list of each process's. They may differ in number and shape.

    All must call it from the same function and with the same `about`. If they do not, all raise an
    error, since they would otherwise take one message for another or wait for ever.
    """
    if not are_several():
        return [[np.asarray(array) for array in arrays]]
    packed, place = io.BytesIO(), f"{_caller()} {about}".strip()
    np.savez(packed, *arrays, allow_pickle=False)
    own = np.frombuffer(packed.getbuffer(), np.uint8)
    # First exchange each message's size and a checksum of its caller. They go as bytes, since JAX
    # would cut 64-bit integers to 32 bits.
    header = np.array([len(own), zlib.crc32(place.encode())], np.int64).view(np.uint8)
    sizes, places = process_allgather(header).view(np.int64).T
    if len(set(places)) > 1:
        raise InputError(
            f"the processes have taken different paths, and this one is at {place}; give each "
            "the same command, data, model and versions"
        )
    # Then pad the messages to one length, and exchange them in pieces. A piece's size is a power of
    # two, so that few programs are compiled.
    piece = min(_MOST_BYTES_AT_ONCE, 1 << int(sizes.max()).bit_length())
    padded = np.pad(own, (0, -(-sizes.max() // piece) * piece - len(own))).reshape(-1, piece)
    everyone = np.hstack([process_allgather(part) for part in padded])
    files = (io.BytesIO(row[:size].tobytes()) for row, size in zip(everyone, sizes, strict=True))
    return [list(np.load(file).values()) for file in files]


def agree(describe: Callable[[], str], about: str = "") -> bool:
    """Whether `describe` gives the same text in every process. A lone process skips the call."""
    return not are_several() or len({str(x) for (x,) in gather([describe()], about)}) == 1


def in_all(holds: bool) -> bool:
    """Whether `holds` is true in every process."""
    return all(x for (x,) in gather([holds]))


@contextlib.contextmanager
def sharing(allowed: bool) -> Iterator[None]:
    """A block within which `share_work` stays False once it has been False.

    After the processes' inputs have differed, their results differ, and so may the number of calls
    that they make. Each must then work alone. If not `allowed`, they do so from the start.
    """
    outer = _block.get()
    token = _block.set(_Block(allowed and (outer is None or outer.shares)))
    try:
        yield
    finally:
        _block.reset(token)


def share_work(inputs: Any) -> bool:
    """Whether to split this work: there are other processes, and all have the same inputs."""
    block = _block.get() or _Block(True)
    if not (are_several() and block.shares):
        return False
    block.shares = agree(lambda: digest_of_leaves(inputs))
    return block.shares


def own_share(numbers: np.ndarray) -> np.ndarray:
    """This process's part of the numbers, which are dealt out in turn."""
    return numbers[jax.process_index() :: jax.process_count()]


def from_first(make: Callable[[], Sequence[Any]]) -> list[np.ndarray]:
    """Call `make` in the first process alone, and give its arrays or its failure to all."""
    if not are_several():
        return [np.asarray(array) for array in make()]
    message: list[Any] = []  # The error's text, empty if there was none, and then the arrays.
    failure = None
    if is_first():
        token = _others_wait.set(True)
        try:
            message = ["", *make()]
        except Exception as error:
            failure, message = error, [str(error) or type(error).__name__]
        finally:
            _others_wait.reset(token)
    error_text, *arrays = gather(message)[0]
    if failure and not isinstance(failure, OSError):
        raise failure
    if str(error_text):
        raise InputError(str(error_text)) from failure
    return arrays


def on_first(act: Callable[[], object]) -> None:
    """Call `act` in the first process alone. The others wait, and share its failure."""

    def make() -> list[Any]:
        act()
        return []

    from_first(make)
