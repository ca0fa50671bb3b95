"""Independent work on several threads, where that cannot change its results."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import jax

T = TypeVar("T")

_MOST_THREADS = 8
_REHEARSING_THREAD = "jaxdef-compiler"


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _shares_settings() -> bool:
    """Whether other threads see this one's settings of JAX, unlike in `with jax.enable_x64()`."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: jax.config.values).result() == jax.config.values


def run_in_threads(tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    """Run the tasks on several threads, and return their results in order.

    Under a thread-local setting, which other threads would not see, they run in turn on this one.
    """
    if len(tasks) < 2 or not _shares_settings():
        return [task() for task in tasks]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        others = [pool.submit(task) for task in tasks[1:]]
        return [tasks[0](), *(other.result() for other in others)]


def side_by_side(iterators: Sequence[Iterator[T]]) -> Iterator[T]:
    """The items of all the iterators, as they come. Each iterator runs on a thread of its own.

    The very first item is made alone, so that the others find compiled whatever it needed. No item
    may be None.
    """
    if len(iterators) < 2 or not _shares_settings():
        for iterator in iterators:
            yield from iterator
        return
    if (first := next(iterators[0], None)) is not None:
        yield first
    with ThreadPoolExecutor(len(iterators)) as pool:
        running = {pool.submit(next, x, None): x for x in iterators}
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                iterator, item = running.pop(future), future.result()
                if item is not None:
                    running[pool.submit(next, iterator, None)] = iterator
                    yield item


def rehearse(work: Callable[[], object]) -> None:
    """Begin `work` on another thread, only so that its programs are ready when they are needed.

    It shows no progress and saves no journal, since a new thread has no context variables. Its
    errors are dropped, as the real work will meet them too.
    """

    def quietly() -> None:
        with contextlib.suppress(Exception):
            work()

    if _shares_settings():
        threading.Thread(target=quietly, name=_REHEARSING_THREAD).start()


def is_rehearsing() -> bool:
    """Whether any work that was given to `rehearse` is still under way."""
    return any(x.name == _REHEARSING_THREAD for x in threading.enumerate())
