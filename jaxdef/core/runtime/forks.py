"""Refusing to compute in a process that was forked after JAX had started.

A fork copies none of XLA's threads, so the child would wait for them for ever. This module does
not import JAX, since it has to be loaded before the fork, by `import jaxdef`.
"""

import os
import sys
import traceback
from pathlib import Path

from jaxdef.core.errors import InputError

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_THREADS = Path("/proc/self/task")

_lost_threads = False


def check_not_forked() -> None:
    """Raise an `InputError` if JAX would hang in this process."""
    if _lost_threads:
        raise InputError(
            "this process was forked after JAX had started, and JAX would hang in it; start "
            "workers with multiprocessing.get_context('spawn'), or fork before JAX is first used"
        )


def _refuse_our_compilations(event: str, *_: object, **__: object) -> None:
    """Stops any jaxdef function that reaches XLA without having called `check_not_forked`."""
    if event == _COMPILE_EVENT:
        callers = traceback.walk_stack(sys._getframe(1))
        if any(frame.f_globals.get("__name__", "").startswith("jaxdef.") for frame, _ in callers):
            check_not_forked()


def _note_fork() -> None:
    """In a forked child, record whether JAX had already started in the parent."""
    global _lost_threads
    # JAX has no public way to ask whether it has started without starting it. Its private
    # function for that takes a lock, which another thread may have held at the fork.
    bridge = sys.modules.get("jax._src.xla_bridge")
    if getattr(bridge, "_backends", None) and not _lost_threads:
        _lost_threads = True
        sys.modules["jax"].monitoring.register_scalar_listener(_refuse_our_compilations)


def watch_for_forks() -> None:
    """Arrange to notice later forks, and check for one that has already happened."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)
    # If JAX has started and yet this process has only one thread, it is a forked child.
    if _THREADS.is_dir() and len([*_THREADS.iterdir()]) == 1:
        _note_fork()
