"""A `Plan` describes how one kernel runs one layer, and makes the call to it."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdef.compiler.kernels.epilogue import Epilogue, generate_epilogue
from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.runtime import Access, Header, generate_handler, register
from jaxdef.compiler.kernels.tiles import ceil_div

# Waking a thread costs about as much as this many vector operations.
_WORTH_A_THREAD = 60_000
# The settings and the index tables are int32.
LARGEST_OFFSET = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Partial:
    """Like `functools.partial`, but compared by value, so that it can be part of a cache key."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __call__(self, *more: Any) -> Any:
        return self.function(*self.arguments, *more)


# For kernels that need no index table.
NO_TABLE = Partial(np.zeros, (1, np.int32))


class Plan(NamedTuple):
    """What a kernel's `plan` function returns for one layer's shape."""

    driver: Partial
    """Generates the function that does one task."""
    table: Partial
    """Builds the index table, of int32."""
    pack: Partial | None
    """Rearranges HWIO weights as the driver reads them. None if the layer has no weights."""
    tasks: np.ndarray
    """A row of integers for each task, whose meaning is up to the driver."""
    scratch: int
    """How many floats of scratch memory each thread needs."""
    zeros: int
    """How many zeros the driver may read in place of a pixel outside the image."""
    work: float
    """About how many vector operations the whole layer takes."""
    prefetch_distance: int = 0
    """How many elements ahead the epilogue prefetches its maps, or 0 for no prefetching."""
    may_round: tuple[int, ...] = ()
    """The sources that may be stored in bfloat16. `driver` takes those that are as an argument."""
    must_round: tuple[int, ...] = ()
    """The sources that the driver reads only in bfloat16."""

    def reading_rounded(self, sources: tuple[int, ...]) -> "Plan":
        """The plan for when these of `may_round` are stored in bfloat16."""
        if not sources:
            return self
        return self._replace(
            driver=Partial(self.driver.function, (*self.driver.arguments, sources))
        )

    def threads(self, machine: Machine) -> int:
        """How many threads the work is worth."""
        return max(1, min(machine.threads, len(self.tasks), int(self.work / _WORTH_A_THREAD)))

    def _scratch(self) -> int:
        """The scratch floats for each thread, rounded up so that threads share no cache line."""
        return ceil_div(self.scratch, 16) * 16

    def settings(
        self,
        machine: Machine,
        accesses: Sequence[Access],
        sources: int,
        channels: int,
        prefetched_operand: int = 0,
        first_output: int = 0,
    ) -> np.ndarray:
        """The kernel's first buffer: a `Header`, the `accesses`, the tasks, and a run of zeros.

        `accesses` describes the sources and then the epilogue's operands. The arguments after it
        are fields of the header. Raises `OverflowError` if any number does not fit in 32 bits.
        """
        task_start = len(Header._fields) + 2 * len(accesses)
        header = Header(
            threads=self.threads(machine),
            scratch=self._scratch(),
            task_count=len(self.tasks),
            task_start=task_start,
            task_size=self.tasks.shape[1],
            zeros=task_start + self.tasks.size,
            sources=sources,
            channels=channels,
            prefetched_operand=prefetched_operand,
            first_output=first_output,
        )
        parts = header, np.ravel(accesses), self.tasks.ravel(), np.zeros(self.zeros, int)
        numbers = np.concatenate(parts)
        largest = np.abs(numbers).max()
        if largest > LARGEST_OFFSET:
            raise OverflowError(f"a kernel's offset of {largest:,.0f} does not fit in 32 bits")
        return numbers.astype(np.int32)

    def handler(self, machine: Machine, epilogue: Epilogue) -> Function:
        """The function that XLA calls. Its name depends only on the kernel's code."""
        last = generate_epilogue(machine.width, epilogue, self.prefetch_distance, machine.brief)
        return generate_handler(self.driver(), last)

    def run(
        self,
        machine: Machine,
        epilogue: Epilogue,
        results: Sequence[Any],
        *buffers: Any,
        overwrites: dict[int, int] | None = None,
    ) -> Sequence[jax.Array]:
        """Emit the kernel's call into the JAX program that is being traced.

        `results` holds each output's shape and type. `buffers` are the settings, the index table,
        the sources and the operands. `overwrites` maps a buffer's index to that of an output which
        takes over its memory. The scratch memory is returned after the outputs.
        """
        handler = self.handler(machine, epilogue)
        register([handler])
        scratch = (self.threads(machine) * self._scratch(),), np.float32
        shapes = [jax.ShapeDtypeStruct(*x) for x in (*results, scratch)]
        return jax.ffi.ffi_call(handler.name, shapes, input_output_aliases=overwrites)(*buffers)


def split(count: int, parts: int) -> list[tuple[int, int]]:
    """Cut `range(count)` into at most `parts` nearly equal runs, as (start, length)."""
    edges = [count * i // min(parts, count) for i in range(min(parts, count) + 1)]
    return [(a, b - a) for a, b in itertools.pairwise(edges)]


def divide_work(
    machine: Machine, tiles: int, panels: int, most_tiles: int, least_tiles: int
) -> list[tuple[int, int, int, int]]:
    """Cut a grid of `tiles` by `panels` into tasks, about equally many for each thread.

    A task is (first tile, tiles, first panel, panels), with at most `most_tiles` tiles. Each task
    has to load its panels' weights, so where threads would get fewer than `least_tiles` tiles each,
    the panels are divided among them too.
    """
    threads = machine.threads
    tile_groups = ceil_div(tiles, most_tiles)
    if tiles >= threads * least_tiles or panels == 1 or tile_groups >= threads:
        tile_groups, panel_groups = ceil_div(tile_groups, threads) * threads, 1
    else:
        panel_groups = min(panels, threads // tile_groups)
        tile_groups = threads // panel_groups
    return [
        (*rows, *columns)
        for rows in split(tiles, tile_groups)
        for columns in split(panels, panel_groups)
    ]
