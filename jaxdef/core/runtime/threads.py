"""Independent work on several threads, where that cannot change its results."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

_MOST_THREADS = 8


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_threads(tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    """Run the tasks on several threads, and return their results in order.

    Under a thread-local setting such as `with jax.enable_x64()`, which other threads would not see,
    they run in turn on this one.
    """
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        if len(tasks) < 2 or pool.submit(lambda: jax.config.values).result() != jax.config.values:
            return [task() for task in tasks]
        others = [pool.submit(task) for task in tasks[1:]]
        return [tasks[0](), *(other.result() for other in others)]
