"""What the planner of each kind of kernel hands over."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdef.compiler.kernels.epilogue import Epilogue, compile_epilogue
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.runtime import Access, Header, register

# Waking a thread costs about as much as this many vector operations.
_WORTH_A_THREAD = 60_000
# Settings and tables are int32.
LARGEST_OFFSET = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Call:
    """A function and its leading arguments, which can be compared and so cached."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __call__(self, *more: Any) -> Any:
        return self.function(*self.arguments, *more)

    def name(self) -> str:
        return f"{self.function.__module__}{self.arguments}"


class Layer(NamedTuple):
    driver: Call
    """Compiles the function that does one task."""
    table: Call
    """Makes the table of pixels."""
    pack: Call | None
    """Lays out the HWIO weights."""
    tasks: np.ndarray
    scratch: int
    zeros: int
    work: float
    """About how many vector operations it all takes."""
    ahead: int = 0
    """For the epilogue's `Operands`."""

    def threads(self, machine: Machine) -> int:
        return max(1, min(machine.threads, len(self.tasks), int(self.work / _WORTH_A_THREAD)))

    def _scratch(self) -> int:
        return -(-self.scratch // 16) * 16  # Threads share no cache line.

    def settings(
        self,
        machine: Machine,
        accesses: Sequence[Access],
        sources: int,
        channels: int,
        fetched: Sequence[int] = (0, 0),
    ) -> np.ndarray:
        start = len(Header._fields) + 2 * len(accesses)
        tasks = len(self.tasks), start, self.tasks.shape[1], start + self.tasks.size
        header = Header(self.threads(machine), self._scratch(), *tasks, sources, channels, *fetched)
        parts = header, np.ravel(accesses), self.tasks.ravel(), np.zeros(self.zeros)
        numbers = np.concatenate(parts)
        if (largest := np.abs(numbers).max()) > LARGEST_OFFSET:
            raise OverflowError(f"a kernel's offset of {largest:,.0f} does not fit in 32 bits")
        return numbers.astype(np.int32)

    def run(
        self,
        machine: Machine,
        epilogue: Epilogue,
        results: Sequence[Any],
        *buffers: Any,
        overwrites: dict[int, int] | None = None,
    ) -> Sequence[jax.Array]:
        """Call the kernel. `results` are the outputs' shapes and types."""
        name = (
            "jaxdef_" + hashlib.sha256(f"{self.driver.name()}{epilogue}".encode()).hexdigest()[:24]
        )
        register(name, self.driver(), compile_epilogue(machine.width, epilogue, self.ahead))
        scratch = (self.threads(machine) * self._scratch(),), np.float32
        shapes = [jax.ShapeDtypeStruct(*x) for x in (*results, scratch)]
        return jax.ffi.ffi_call(name, shapes, input_output_aliases=overwrites)(*buffers)


def split(count: int, parts: int) -> list[tuple[int, int]]:
    """The starts and lengths of nearly equal parts."""
    edges = [count * i // min(parts, count) for i in range(min(parts, count) + 1)]
    return [(a, b - a) for a, b in itertools.pairwise(edges)]


def share_out(
    machine: Machine, tiles: int, panels: int, most_tiles: int, least_tiles: int
) -> list[tuple[int, int, int, int]]:
    """Tasks of a first tile, tiles, a first panel and panels, equally many for each thread.

    A task reads each of its panels once, so it takes `least_tiles` before rows are split further.
    """
    threads = machine.threads
    blocks = -(-tiles // most_tiles)
    if tiles >= threads * least_tiles or panels == 1 or blocks >= threads:
        blocks, sides = -(-blocks // threads) * threads, 1
    else:
        sides = min(panels, threads // blocks)
        blocks = threads // sides
    return [(*rows, *columns) for rows in split(tiles, blocks) for columns in split(panels, sides)]
